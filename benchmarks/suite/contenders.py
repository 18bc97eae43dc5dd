"""The tools that are compared, each set up for its best speed, and the yardsticks.

A contender is built in the process that it runs in, and only there imports its tool.
"""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from suite import names
from suite.workloads import LiveWorkload, Workload


class Contender:
    """One tool that saves one workload into `folder`.

    With `to_memory`, a tool that can keep a save in memory does that, and writes no file.
    """

    package = "torch"  # what must be installed
    syncs = False  # whether the tool syncs its files
    has_memory_saves = False

    def __init__(self, work: Workload, folder: Path, *, to_memory: bool = False) -> None:
        self.work, self.folder = work, folder
        self.to_memory = to_memory and self.has_memory_saves
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        folder.mkdir(exist_ok=True)
        self.start()

    def start(self) -> None:
        """Sets the tool up. This is not timed."""

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def save(self, step: int) -> None:
        """Returns when training could change the state."""

    def finish(self, step: int) -> None:
        """Returns when the tool has written everything."""

    def settle(self) -> None:
        """Returns when the tool has no background work left, which would be on the next contender's time."""

    def restore(self, step: int) -> dict[str, Any] | None:
        """Fills the workload's tensors in place, or returns a tree of new ones."""
        raise NotImplementedError


class BareCopy(Contender):
    """The yardstick of a stall: one fused copy of the rank's tensors into warm buffers."""

    has_memory_saves = True

    def start(self) -> None:
        self._buffers = [torch.zeros_like(tensor) for tensor in self.work.tensors]

    def save(self, step: int = 0) -> None:
        torch._foreach_copy_(self._buffers, self.work.tensors)


class RawWrite(BareCopy):
    """The yardstick of a durable save: a bare copy, then as many bytes to a file by four direct writers."""

    _CHUNK_BYTES = 16 << 20

    def start(self) -> None:
        super().start()
        self._bytes = memoryview(mmap.mmap(-1, -(-self.work.nbytes // 4096) * 4096))
        torch.frombuffer(self._bytes, dtype=torch.uint8).fill_(7)

    def finish(self, step: int) -> None:
        def write(offset: int) -> int:
            return os.pwrite(fd, self._bytes[offset : offset + self._CHUNK_BYTES], offset)

        self.path(step).mkdir()
        fd = os.open(self.path(step) / "raw", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        os.ftruncate(fd, len(self._bytes))
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write, range(0, len(self._bytes), self._CHUNK_BYTES)))
        os.close(fd)


class Flashckpt(Contender):
    """It uses the public interface alone, so that it also runs a baseline commit's source."""

    syncs = True
    has_memory_saves = True
    overlap = False

    def start(self) -> None:
        import flashckpt

        self._flashckpt = flashckpt
        self._ckpt = flashckpt.Checkpointer(self.folder, overlap=self.overlap, rescue=False)
        self._storage = flashckpt.MEMORY if self.to_memory else flashckpt.DISK
        self._state = dict(self.work.state)
        if isinstance(self.work, LiveWorkload):
            self._state["rng"] = flashckpt.RngState()

    def save(self, step: int) -> None:
        self._handle = self._ckpt.save_checkpoint(step, self._state, self._storage)

    def finish(self, step: int) -> None:
        self._handle.wait()

    def settle(self) -> None:
        self._ckpt.wait()  # for the preallocation of the second slot

    def restore(self, step: int) -> None:
        if self.to_memory:
            self._ckpt.restore(self._state, step)
        else:
            self._flashckpt.load(self.path(step), self._state)


class FlashckptWithOverlap(Flashckpt):
    overlap = True


class TorchSave(Contender):
    """Rank 0 writes a replicated state. Each rank writes its own part of a sharded one."""

    def save(self, step: int) -> None:
        if self.rank == 0 or self.work.sharded:
            self.path(step).mkdir(exist_ok=True)
            torch.save(self.work.plain(), self._file(step))

    def restore(self, step: int) -> Any:
        return torch.load(self._file(step), weights_only=not self.work.sharded)

    def _file(self, step: int) -> Path:
        return self.path(step) / f"rank-{self.rank if self.work.sharded else 0}.pt"


class DcpSave(Contender):
    syncs = True

    def save(self, step: int) -> None:
        dcp.save(self.work.plain(), checkpoint_id=self.path(step), no_dist=self.ranks == 1)

    def restore(self, step: int) -> None:
        dcp.load(self.work.plain(), checkpoint_id=self.path(step), no_dist=self.ranks == 1)


class DcpAsyncSave(DcpSave):
    def start(self) -> None:
        self._stager = DefaultStager(StagingOptions(False, False, False, False))

    def save(self, step: int) -> None:
        self._future: Any = dcp.async_save(
            self.work.plain(),
            checkpoint_id=self.path(step),
            async_stager=self._stager,
            no_dist=self.ranks == 1,
        )

    def finish(self, step: int) -> None:
        self._future.result()


class TorchCheckpointing(Contender):
    package = "torch_checkpointing"

    def start(self) -> None:
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        config = CheckpointManager.Config(storage_config=LocalFileSystemStorageConfig(use_direct_io=False))
        if self.ranks > 1:  # its barrier needs a TCP store, and is not part of the stall
            config.save.writer_config.barrier_config = None
            config.save.writer_config.write_to_temp_dir = False
        self._manager = CheckpointManager(config)

    def save(self, step: int) -> None:
        self._future = self._manager.save(str(self.path(step)), self.work.plain())
        self._manager._staging_future.result()  # what its lock around the optimizer's step waits for

    def finish(self, step: int) -> None:
        self._future.result()

    def restore(self, step: int) -> Any:
        return dict(self._manager.load(str(self.path(step)), into=self.work.plain()))


class Dlrover(Contender):
    """DLRover's checkpointer alone. Its launcher would end other jobs' processes, and listen everywhere."""

    package = "dlrover"
    has_memory_saves = True

    def start(self) -> None:
        os.environ["TORCHELASTIC_RUN_ID"] = f"{self.folder.parent.name}-dlrover"  # names its shared memory
        os.environ.update(LOCAL_RANK=str(self.rank), LOCAL_WORLD_SIZE=str(self.ranks))
        os.environ.pop("DLROVER_MASTER_ADDR", None)
        from dlrover.python.common import multi_process
        from dlrover.trainer.torch.flash_checkpoint import engine
        from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer, StorageType

        os.chdir(self.folder)
        multi_process.SOCKET_TMP_DIR = "sockets"
        engine.CheckpointEngine.saver_proc = engine.start_saver_process()
        time.sleep(0.5)  # it hangs if its saver's socket is not yet listening
        shards = self.ranks if self.work.sharded else 1
        self._ckpt = DdpCheckpointer(str(self.folder), local_shard_num=shards, global_shard_num=shards)
        self._storage = StorageType.MEMORY if self.to_memory else StorageType.DISK

    def path(self, step: int) -> Path:
        return self.folder / str(step)

    def save(self, step: int) -> None:
        state = self.work.plain()
        if self.work.sharded:  # it takes no DTensors
            state = tree_map_only(DTensor, DTensor.to_local, state)
        self._ckpt.save_checkpoint(step, state, storage_type=self._storage)

    def finish(self, step: int) -> None:
        latest = self.folder / "dlrover_latest.txt"  # its own wait looks only every three seconds
        while not (self.to_memory or (latest.exists() and latest.read_text() == str(step))):
            time.sleep(0.005)

    def restore(self, step: int) -> Any:
        return self._ckpt.load_checkpoint()


PEERS: dict[str, type[Contender]] = {
    names.TORCH_CHECKPOINTING: TorchCheckpointing,
    names.DLROVER: Dlrover,
    names.DCP_ASYNC_SAVE: DcpAsyncSave,
    names.DCP_SAVE: DcpSave,
    names.TORCH_SAVE: TorchSave,
}
