"""One save, from the call to the seal: snapshot, layout, reserve, copy, seal."""

import threading
import time
import weakref
from contextlib import suppress
from typing import Any

import torch

from flashckpt.membership import Membership
from flashckpt.options import StorageType, copy_threads
from flashckpt.save import records
from flashckpt.save.copying import Copy, Engines
from flashckpt.save.layout import Layout, round_up
from flashckpt.save.mappings import Mapping, Mappings
from flashckpt.save.sharing import Seat
from flashckpt.save.snapshot import Snapshot
from flashckpt_proto.errors import CheckpointError, SlotLostError, UnsupportedValueError
from flashckpt_proto.formats import index
from flashckpt_proto.formats.slot import PAGE
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId

_TRIES = 3


class Capture:
    """Everything of one save but the tensors' bytes."""

    def __init__(self, snapshot: Snapshot, layout: Layout, seal: pb.Seal, *, allow_pickle: bool) -> None:
        self.snapshot, self.layout, self.seal = snapshot, layout, seal
        self._values, table = records.encode(snapshot, layout.values_offset, allow_pickle=allow_pickle)
        seal.origin, seal.values_offset = layout.origin, layout.values_offset
        seal.size = layout.values_offset + len(self._values)
        for line in layout.lines:
            seal.samples[line.topic] = line.sample(snapshot.sources, seal.sequence)
        self._draft, index_size = layout.packed.draft(seal, table)
        if index_size > index.MAX_BYTES:
            raise UnsupportedValueError(
                f"The state has too many entries: their index is over {index.MAX_BYTES} bytes."
            )
        self.needed = round_up(seal.origin + seal.size + index_size, PAGE)
        self.capacity = with_room(self.needed, len(self._values))

    def write_tail(self, slot: memoryview) -> None:
        end = self.seal.origin + self.seal.size
        slot[end - len(self._values) : end] = self._values
        slot[end : end + len(self._draft)] = self._draft


def with_room(needed: int, values: int) -> int:
    """Plain values grow a little from save to save, and a slot that grows is mapped and pinned again."""
    return round_up(needed + (256 << 10) + values // 2, PAGE)


class Saver:
    def __init__(self, member: Membership, replicated: str, allow_pickle: bool) -> None:
        self._member = member
        self._replicated, self._allow_pickle = replicated, allow_pickle
        self._seat = Seat(member.group.rank, member.group.members, member.node_of)
        self._engines = Engines(copy_threads(len(member.trainer.node_ranks)))
        self._mappings = Mappings()
        self._layout: Layout | None = None
        self._copies: weakref.WeakKeyDictionary[Mapping, Copy] = weakref.WeakKeyDictionary()
        self._warming: threading.Thread | None = None
        self._warmed: tuple[int, torch.device | None] = (0, None)
        self._closing = False

    @torch.no_grad()
    def capture(
        self, state: Any, sequence: int, step: int, storage: StorageType, folder: str = ""
    ) -> Capture:
        trainer = self._member.trainer
        snapshot = Snapshot(state, allow_pickle=self._allow_pickle)
        if self._layout is None or not self._layout.fits(snapshot):
            self._layout = Layout(snapshot, self._seat, self._replicated)
        seal = pb.Seal(
            run_id=trainer.run.id,
            attempt=trainer.attempt,
            sequence=sequence,
            step=step,
            storage=storage.name,
            rank=trainer.rank,
            world_size=self._member.group.size,
            node_ranks=trainer.node_ranks,
            time=time.time(),
            folder=folder,
        )
        return Capture(snapshot, self._layout, seal, allow_pickle=self._allow_pickle)

    def save(
        self, state: Any, sequence: int, step: int, storage: StorageType, folder: str = ""
    ) -> pb.Progress:
        sealing, started = False, time.monotonic()
        try:
            capture = self.capture(state, sequence, step, storage, folder)
            for tries_left in reversed(range(_TRIES)):
                try:
                    file = self._fill(capture)
                    sealing = True
                    request = pb.SealRequest(trainer=self._member.reference, slot=file, seal=capture.seal)
                    request.stall = time.monotonic() - started
                    progress: pb.Progress = self._member.call("Seal", request)
                    break
                except SlotLostError:
                    sealing = False
                    if not tries_left:
                        raise
        except Exception as error:
            if not sealing:  # a seal that got through may have completed the save, and that must stand
                self._abandon(SaveId(self._member.trainer.attempt, sequence), error)
            raise
        if capture.needed > self._warmed[0]:
            self.warm(capture.capacity, accelerator(capture.layout))
        return progress

    def warm(self, capacity: int, device: torch.device | None) -> threading.Thread:
        """Readies this rank's slots on another thread."""
        self._warmed, earlier = (capacity, device), self._warming

        def work() -> None:
            if earlier:
                earlier.join()
            with suppress(CheckpointError, OSError):  # the save that needs the slot will say so
                request = pb.WarmRequest(trainer=self._member.reference, capacity=capacity)
                for file in self._member.call("Warm", request).slots if not self._closing else ():
                    self._mappings.get(file).warm(device, lambda: self._closing)

        self._warming = threading.Thread(target=work, name="flashckpt-warm", daemon=True)
        self._warming.start()
        return self._warming

    def wait_until_warm(self) -> None:
        if self._warming:
            self._warming.join(self._member.timeout)

    def close(self) -> None:
        self._closing = True
        self.wait_until_warm()
        self._engines.pool.shutdown()
        self._copies.clear()
        self._mappings.close()
        self._layout = None

    def _fill(self, capture: Capture) -> pb.SlotFile:
        request = pb.ReserveRequest(
            trainer=self._member.reference,
            sequence=capture.seal.sequence,
            needed=capture.needed,
            capacity=capture.capacity,
        )
        file: pb.SlotFile = self._member.call("Reserve", request)
        mapping = self._mappings.get(file)
        copy = self._copies.get(mapping)
        if copy is None or copy.layout is not capture.layout:
            self._copies.pop(mapping, None)  # its frames are about to be overwritten
            mapping.warm(accelerator(capture.layout))
            copy = self._copies[mapping] = Copy(capture.layout, mapping, self._engines)
        capture.write_tail(mapping.view)
        copy.run(capture.snapshot)
        return file

    def _abandon(self, save: SaveId, error: Exception) -> None:
        """Tells the other ranks at once, so that they do not wait for this one."""
        reason = f"Rank {self._seat.rank} could not save: {error}".encode(errors="replace")[:2000]
        request = pb.ConfirmRequest(
            run_key=self._member.reference.run_key, save=save.message(), error=reason.decode(errors="ignore")
        )
        with suppress(CheckpointError):
            self._member.link.call("Confirm", request, 0)


def accelerator(layout: Layout) -> torch.device | None:
    return next((device for device in layout.devices if device.type != "cpu"), None)
