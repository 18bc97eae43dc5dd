"""The checks that measure nothing: folders, limits and system settings."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from flashckpt.cli.doctor.finding import Finding
from flashckpt.session.agent_client import AgentClient
from flashckpt_proto import runtime
from flashckpt_proto.cgroups import cgroup_room
from flashckpt_proto.sizes import parse_size, show_size
from flashckpt_proto.storage import Folder
from flashckpt_proto.storage.local import LocalFolder
from flashckpt_proto.storage.mounts import rename_problem

_LITTLE = 1 << 30
_IN_MEMORY = ("tmpfs", "ramfs")
_LAST_SYSTEM_UID = 999


def existing(path: Path) -> Path:
    """Returns the path, or the folder in which it would be made. The doctor itself makes none."""
    return next(level for level in (path, *path.parents) if level.exists())


def mount_of(path: Path) -> Any:
    """Returns the mount that a path is on. Of two in one place, the later hides the earlier."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint))


def runtime_folder() -> Finding:
    folder = runtime.runtime_dir()
    if folder.exists():
        os.close(runtime.open_private(folder))
    elif cause := _unwritable(existing(folder)):
        return Finding("problem", cause, "Set FLASHCKPT_RUNTIME_DIR to a folder of your own.")
    return Finding("ok", str(folder))


def agent(state_bytes: int | None) -> Finding:
    """Checks the running agent, which has limits of its own, such as its container's."""
    reply = AgentClient().status()
    if reply is None:
        return Finding("ok", "none is running; a job starts one")
    if not os.path.isdir(reply.shm_dir):
        detail = f"the agent keeps its slots in {reply.shm_dir}, which is not there for this process"
        return Finding("problem", detail, "Mount that volume at the same path in both containers.")
    detail = f"pid {reply.pid} uses {show_size(reply.used)} of {show_size(reply.budget)} in {reply.shm_dir}"
    figures: dict[str, float] = {"used": reply.used, "budget": reply.budget}
    if state_bytes is None:
        return Finding("ok", detail, figures=figures)
    fix = "Start the agent with a higher --memory-limit, or give its container more memory or a larger tmpfs."
    return replace(_room(detail, reply.budget - reply.used, state_bytes, fix), figures=figures)


def shared_memory(state_bytes: int | None) -> Finding:
    folder = existing(runtime.shm_dir())
    if cause := _unwritable(folder):
        return Finding("problem", cause, "Set FLASHCKPT_SHM_DIR to a tmpfs that you can write to.")
    if (kind := mount_of(folder).fstype) not in _IN_MEMORY:
        detail = f"{folder} is on {kind}, so every save in memory is written to a disk too"
        return Finding("warning", detail, "Set FLASHCKPT_SHM_DIR to a tmpfs.")
    total, _, free = shutil.disk_usage(folder)
    if not total:
        return Finding("ok", f"{folder} has no size limit of its own")
    fix = "Enlarge it (docker run --shm-size, an emptyDir with medium: Memory), or set FLASHCKPT_SHM_DIR."
    return _room(f"{folder} has {show_size(free)} free of {show_size(total)}", free, state_bytes, fix)


def memory(state_bytes: int | None) -> Finding:
    """Checks the tightest of the limits that the agent heeds besides the size of the tmpfs."""
    system = psutil.virtual_memory()
    limits = [(system.available, "this machine", "Free some memory, or spread the job over more nodes.")]
    cgroup = cgroup_room(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    limits += [(free, "the cgroup", "Raise the container's limit, or Slurm's --mem.") for free in cgroup]
    if setting := os.environ.get("FLASHCKPT_MEMORY_LIMIT"):
        limits.append((parse_size(setting, "FLASHCKPT_MEMORY_LIMIT"), "FLASHCKPT_MEMORY_LIMIT", "Raise it."))
    free, where, fix = min(limits)
    unlimited = "; no cgroup limit is lower" if where == "this machine" else ""
    return _room(f"{where} leaves {show_size(max(free, 0))} for slots{unlimited}", free, state_bytes, fix)


def _room(detail: str, free: int, state_bytes: int | None, fix: str) -> Finding:
    figures: dict[str, float] = {"free": free}
    if state_bytes is None:
        if free < _LITTLE:
            return Finding(
                "warning", f"{detail}: enough for a state of {show_size(max(free, 0) // 2)}", fix, figures
            )
    elif free < 2 * state_bytes:
        return Finding("problem", f"{detail}, and two saves take {show_size(2 * state_bytes)}", fix, figures)
    elif free < 3 * state_bytes:
        return Finding("note", f"{detail}: with no third slot, a save may wait for the disk", fix, figures)
    return Finding("ok", detail, figures=figures)


def huge_pages(setting: Path = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")) -> Finding:
    if not setting.exists():
        return Finding(
            "note", "this kernel has no transparent huge pages, so new slots take longer to prepare"
        )
    mount, policy = mount_of(existing(runtime.shm_dir())), setting.read_text()
    if "[deny]" in policy:
        return Finding("note", "the kernel denies them to every tmpfs", f"Write `never` to {setting}.")
    if "[force]" in policy or {"huge=always", "huge=within_size"} & set(mount.opts.split(",")):
        return Finding("ok", f"{mount.mountpoint} uses huge pages")
    target = mount.mountpoint if mount.fstype == "tmpfs" else "/dev/shm"
    fix = f"mount -o remount,huge=within_size {target}"
    return Finding("note", "slots get small pages, which take longer to prepare before the first save", fix)


def remove_ipc(
    systemd: Path = Path("/run/systemd/system"), linger: Path = Path("/var/lib/systemd/linger")
) -> Finding:
    """Checks whether logind would delete the slots when the user's last session ends."""
    if not systemd.is_dir() or not runtime.shm_dir().is_relative_to(os.path.realpath("/dev/shm")):
        return Finding("ok", "no logind here watches over this folder")
    if os.getuid() <= _LAST_SYSTEM_UID:
        return Finding("ok", "logind leaves system users alone")
    user = psutil.Process().username()
    if (linger / user).exists():
        return Finding("ok", f"{user} lingers, so logind never cleans up")
    command = ["systemd-analyze", "cat-config", "systemd/logind.conf"]
    lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
    values = [
        value for key, _, value in (line.partition("=") for line in lines) if key.strip() == "RemoveIPC"
    ]
    if values and values[-1].strip().lower() in ("no", "n", "false", "f", "off", "0"):
        return Finding("ok", "RemoveIPC is off")
    fix = f"Run `loginctl enable-linger {user}`, or set RemoveIPC=no in /etc/systemd/logind.conf."
    return Finding("warning", "RemoveIPC is on: your last logout deletes the saves in memory", fix)


def checkpoint_folder(folder: Folder, state_bytes: int | None) -> Finding:
    if not isinstance(folder, LocalFolder):
        folder.list()
        return Finding("ok", f"{folder.location} can be listed")
    path = existing(Path(folder.location))
    if cause := _unwritable(path):
        return Finding("problem", cause, "Name a folder that this user can write to.")
    if problem := rename_problem(str(path)):
        return Finding("problem", problem, "Save to the bucket's s3:// URL, or to another file system.")
    kind, free = mount_of(path).fstype, shutil.disk_usage(path).free
    detail, figures = f"{folder.location} is on {kind}, with {show_size(free)} free", {"free": float(free)}
    if state_bytes and free < 2 * state_bytes:
        fix = "Make room: an old save is removed only after the new one is committed."
        return Finding("problem", f"{detail}, and two saves take {show_size(2 * state_bytes)}", fix, figures)
    if kind in (*_IN_MEMORY, "overlay"):
        fix = "Save to a disk or a volume that outlives it."
        return Finding("warning", f"{detail}; it ends with this machine or container", fix, figures)
    return Finding("ok", detail, figures=figures)


def _unwritable(path: Path) -> str | None:
    if not path.is_dir():
        return f"{path} is a file, not a folder"
    return None if os.access(path, os.W_OK | os.X_OK) else f"this user cannot write to {path}"
