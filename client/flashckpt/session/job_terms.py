"""Collects what a job would pass on to an agent of its own, since another job may have started ours."""

import os
import re
from contextlib import suppress
from pathlib import Path

from flashckpt_proto import runtime
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.sizes import parse_size
from flashckpt_proto.storage import Folder


def add_umask(policy: pb.Run, folder: Folder) -> None:
    """Notes this process's umask, unless the folder has a default ACL, which the kernel applies instead."""
    with suppress(OSError):
        os.getxattr(folder.location, "system.posix_acl_default")
        return
    # `os.umask` would change it for an instant, also for the other threads.
    if found := re.search(
        r"^Umask:\s*([0-7]+)", Path("/proc/self/status").read_text("latin-1"), re.MULTILINE
    ):
        policy.umask = int(found[1], 8)


def add_resources(trainer: pb.Trainer) -> None:
    """Notes the job's memory limit and this rank's CPUs."""
    limit = os.environ.get("FLASHCKPT_MEMORY_LIMIT")
    trainer.run.memory_limit = max(parse_size(limit, "FLASHCKPT_MEMORY_LIMIT"), 1) if limit else 0
    trainer.cpus[:] = sorted(os.sched_getaffinity(os.getpid()))


def slurm_warning(policy: pb.Run) -> str:
    """Returns a warning if Slurm will kill the agent along with this process, or else ""."""
    is_task_of_srun = os.environ.get("SLURM_STEP_ID", "").isdigit()
    if not is_task_of_srun or policy.job or not policy.rescue:
        return ""
    with suppress(OSError):
        if (runtime.runtime_dir() / runtime.LOCK).read_bytes() != runtime.ON_DEMAND:
            return ""
    return (
        "When a step of srun ends, Slurm kills the agent that it has started, and with it the rescue of the "
        "newest save. Launch with `srun flashckpt run`, which waits for the rescue, or run `flashckpt agent` "
        "outside the step."
    )
