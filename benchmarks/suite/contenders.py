"""The tools that are compared, each set up for its best speed, and the yardsticks."""

import mmap
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import flashckpt
from suite.workloads import Workload, digest


class Contender:
    needs = "torch"
    syncs = False  # those that do not are followed by an fsync of their files, which counts

    def __init__(self, work: Workload, folder: Path) -> None:
        self.work, self.folder = work, folder
        folder.mkdir(exist_ok=True)
        self.start()

    def start(self) -> None:
        pass

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def save(self, step: int) -> None:
        """Returns when training could change the state."""

    def finish(self, step: int) -> None:
        """Returns when the tool has written everything."""

    def restore(self, step: int) -> Any:
        raise NotImplementedError

    def timed_save(self, step: int) -> dict[str, float]:
        shutil.rmtree(self.path(step - 1), ignore_errors=True)
        os.sync()
        self.work.stamp(step)
        started = time.perf_counter()
        self.save(step)
        stall = time.perf_counter() - started
        self.finish(step)
        if not self.syncs:
            _each_file(self.path(step), os.fsync)
        durable = time.perf_counter() - started
        self.evict(step)
        return {"stall": stall, "durable": durable}

    def timed_restore(self, step: int) -> tuple[float, str]:
        self.work.erase()
        self.evict(step)
        started = time.perf_counter()
        tree = self.restore(step)
        return time.perf_counter() - started, digest(tree or self.work.plain())

    def evict(self, step: int) -> None:
        _each_file(self.path(step), lambda fd: os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED))


def _each_file(folder: Path, action: Any) -> None:
    for path in (*folder.rglob("*"), folder):
        fd = os.open(path, os.O_RDONLY)
        action(fd)
        os.close(fd)


class BareCopy:
    def __init__(self, work: Workload) -> None:
        self._sources = work.tensors
        self._targets = [torch.zeros_like(tensor) for tensor in work.tensors]

    def timed(self) -> float:
        started = time.perf_counter()
        torch._foreach_copy_(self._targets, self._sources)
        return time.perf_counter() - started


class Raw(Contender):
    """A bare copy, then as many bytes into one file as fast as we know how: four writers with direct I/O."""

    def start(self) -> None:
        self._copy = BareCopy(self.work)
        self._bytes = memoryview(mmap.mmap(-1, -(-self.work.nbytes // 4096) * 4096))
        torch.frombuffer(self._bytes, dtype=torch.uint8).fill_(7)

    def save(self, step: int) -> None:
        self._copy.timed()

    def finish(self, step: int) -> None:
        self.path(step).mkdir()
        fd, size = os.open(self.path(step) / "raw", os.O_WRONLY | os.O_CREAT | os.O_DIRECT), 16 << 20
        os.ftruncate(fd, len(self._bytes))
        with ThreadPoolExecutor(4) as pool:
            list(
                pool.map(
                    lambda at: os.pwrite(fd, self._bytes[at : at + size], at),
                    range(0, len(self._bytes), size),
                )
            )
        os.close(fd)


class Flashckpt(Contender):
    syncs = True

    def start(self) -> None:
        self._ckpt = flashckpt.Checkpointer(self.folder, rescue=False)

    def save(self, step: int) -> None:
        self._handle = self._ckpt.save_checkpoint(step, self.work.state)

    def finish(self, step: int) -> None:
        self._handle.wait()

    def evict(self, step: int) -> None:
        self._ckpt.wait()  # for the second slot, whose warming would be on the next contender's time
        super().evict(step)

    def restore(self, step: int) -> None:
        flashckpt.load(self.path(step), self.work.state)


class TorchSave(Contender):
    def save(self, step: int) -> None:
        self.path(step).mkdir()
        torch.save(self.work.plain(), self.path(step) / "state.pt")

    def restore(self, step: int) -> Any:
        return torch.load(self.path(step) / "state.pt")  # copying that into the model is not counted


class DcpSave(Contender):
    syncs = True

    def save(self, step: int) -> None:
        dcp.save(self.work.plain(), checkpoint_id=self.path(step), no_dist=True)

    def restore(self, step: int) -> None:
        dcp.load(self.work.plain(), checkpoint_id=self.path(step), no_dist=True)


class DcpAsyncSave(DcpSave):
    def start(self) -> None:
        self._stager = DefaultStager(StagingOptions(False, False, False, False))

    def save(self, step: int) -> None:
        self._future: Any = dcp.async_save(
            self.work.plain(), checkpoint_id=self.path(step), async_stager=self._stager, no_dist=True
        )

    def finish(self, step: int) -> None:
        self._future.result()


class TorchCheckpointing(Contender):
    needs = "torch_checkpointing"

    def start(self) -> None:
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        storage = LocalFileSystemStorageConfig(use_direct_io=False)
        self._manager = CheckpointManager(CheckpointManager.Config(storage_config=storage))

    def save(self, step: int) -> None:
        self._future = self._manager.save(str(self.path(step)), self.work.plain())
        self._manager._staging_future.result()  # what its lock around the optimizer's step waits for

    def finish(self, step: int) -> None:
        self._future.result()

    def restore(self, step: int) -> Any:
        return dict(self._manager.load(str(self.path(step)), into=self.work.plain()))


class Dlrover(Contender):
    """Its checkpointer alone. Its launcher would end other jobs' processes, and listen on every address."""

    needs = "dlrover"

    def start(self) -> None:
        os.environ["TORCHELASTIC_RUN_ID"] = f"{self.folder.parent.name}-{os.getpid()}"  # names its memory
        os.environ.pop("DLROVER_MASTER_ADDR", None)
        from dlrover.python.common import multi_process
        from dlrover.trainer.torch.flash_checkpoint import engine
        from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer

        os.chdir(self.folder)
        multi_process.SOCKET_TMP_DIR = "sockets"
        engine.CheckpointEngine.saver_proc = engine.start_saver_process()
        time.sleep(0.5)  # it hangs if its saver's socket is not yet listening
        self._ckpt = DdpCheckpointer(str(self.folder))

    def path(self, step: int) -> Path:
        return self.folder / str(step)

    def save(self, step: int) -> None:
        self._ckpt.save_checkpoint(step, self.work.plain())

    def finish(self, step: int) -> None:
        latest = self.folder / "dlrover_latest.txt"  # its own wait looks every three seconds
        while not (latest.exists() and latest.read_text() == str(step)):
            time.sleep(0.005)

    def restore(self, step: int) -> Any:
        return self._ckpt.load_checkpoint()


RAW, OURS, TORCH_SAVE = "bare copy, raw write", "flashckpt", "torch.save"
CONTENDERS: dict[str, type[Contender]] = {
    RAW: Raw,
    OURS: Flashckpt,
    "torch-checkpointing": TorchCheckpointing,
    "DLRover": Dlrover,
    "dcp.async_save": DcpAsyncSave,
    "dcp.save": DcpSave,
    TORCH_SAVE: TorchSave,
}
