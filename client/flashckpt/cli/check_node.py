"""`flashckpt check-node`, a health check: a product and a copy on each device, and free shm."""

import shutil

import torch

from flashckpt.cli import output
from flashckpt.cli.output import Exit
from flashckpt_proto import slot_files
from flashckpt_proto.runtime import shm_dir
from flashckpt_proto.sizes import show_size

_SIZE = 512


def report(min_shm: int) -> Exit:
    devices = [torch.device("cpu")]
    if accelerator := torch.accelerator.current_accelerator():
        # A build for an accelerator that finds none has lost them, so the first is tried all the same.
        devices += [
            torch.device(accelerator.type, n) for n in range(max(torch.accelerator.device_count(), 1))
        ]
    problems = {
        **{str(device): _device_problem(device) for device in devices},
        str(shm_dir()): _shm_problem(min_shm),
    }
    rows = [[name, "problem" if problem else "ok", problem or ""] for name, problem in problems.items()]
    output.show(*output.table(["CHECK", "STATE", "NOTE"], rows))
    return Exit.FAILED if any(problems.values()) else Exit.OK


def _device_problem(device: torch.device) -> str | None:
    """The numbers are small and whole, so that the product is exact in any order and under TF32."""
    left, right = torch.randint(-4, 5, (2, _SIZE, _SIZE), generator=torch.Generator().manual_seed(0))
    try:
        there = left.float().to(device, copy=True)
        if not torch.equal(there.cpu(), left.float()):
            return "a copy to it and back has changed"
        if not torch.equal((there @ right.float().to(device)).cpu().long(), left @ right):
            return "a matrix product is wrong"
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def _shm_problem(least: int) -> str | None:
    """Our own slots count as free, since a restarted job uses them again."""
    room = shutil.disk_usage(shm_dir()).free + sum(file.nbytes for file in slot_files.scan(shm_dir()))
    return f"it has room for {show_size(room)}, and {show_size(least)} is needed" if room < least else None
