"""Computes the checksums of a sealed slot. The agent does this so that the trainer need not wait for it."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from xxhash import xxh3_64_intdigest

from flashckpt_agent.ledger import Slot
from flashckpt_proto.formats import slot as header
from flashckpt_proto.formats.index import Index
from flashckpt_proto.formats.slot import Flag
from flashckpt_proto.saves import SaveId

if TYPE_CHECKING:
    from flashckpt_agent.memory.slots import Slots

_BATCH = 32  # spans: a few milliseconds at most
_LONGEST_PAUSE = 5.0  # seconds that checksums wait for copies; a copy that was given up never ends


class Checksummer:
    """Finishes the indexes of one run's slots. It is called with the lock held, and releases it to hash.

    It never revokes a ticket, since a trainer that then found none would have to call the agent.
    """

    def __init__(self, slots: "Slots") -> None:
        self._slots = slots
        self._under_way: dict[tuple[Slot, SaveId | None], bool] = {}  # whether anyone waits for it
        self._held_back: WeakKeyDictionary[Slot, Index] = WeakKeyDictionary()  # see `install_index`

    def finish_index(self, slot: Slot, save: SaveId | None, *, urgent: bool = True) -> None:
        """Puts the checksums into a slot's index, unless they are there or the slot no longer holds `save`.

        Until it is `urgent` to someone, the work pauses while a trainer copies, to leave it the memory bus.
        """
        slots, work, pause_ends = self._slots, (slot, save), time.monotonic() + _LONGEST_PAUSE

        def may_go_on() -> bool:
            return self._under_way[work] or not (
                slots.ledger.trainer_is_copying() and slots.holds(slot, save)
            )

        def wanted() -> bool:
            with slots.changed:
                slots.tickets.notice_claims()
                slots.changed.wait_for(may_go_on, pause_ends - time.monotonic())
                return slots.holds(slot, save)

        while work in self._under_way:  # another thread is at it
            if urgent and not self._under_way[work]:
                self._under_way[work] = True
                slots.changed.notify_all()
            slots.changed.wait()
        if not slots.holds(slot, save) or self._is_finished(slot):
            return
        if finished := self._take_held_back(slot):
            return self.install_index(slot, finished)
        segment = slots.segments[slot]
        data = bytearray(segment.index(slots.seal_of(slot)))
        slots.tickets.notice_claims()  # a claim comes before any write, so without one the copy is sound
        if not slots.holds(slot, save):
            return
        draft = Index(str(segment.path), data, draft=True)
        self._under_way[work] = urgent
        try:
            with slots.unlocked():
                sums = checksums(segment.view, draft, wanted)
            if sums is not None:
                draft.finish(sums)
                self.install_index(slot, draft)
        finally:
            del self._under_way[work]
            slots.changed.notify_all()

    def install_index(self, slot: Slot, finished: Index) -> None:
        """Writes a finished index over the draft. An earlier one stays, because a reader may be using it.

        A slot with a ticket may be overwritten at any moment, so its index is held back. Whoever reads that
        slot revokes the ticket first, and then gets the index from `finish_index`.
        """
        if not self._slots.holds(slot, SaveId.of(finished.seal)) or self._is_finished(slot):
            return
        finished = self._take_held_back(slot) or finished
        if slot.ticket:
            self._held_back[slot] = finished
        else:
            segment = self._slots.segments[slot]
            segment.index(finished.seal)[:] = finished.data
            header.set_flags(segment.view, header.flags(segment.view) | Flag.HASHED)

    def _take_held_back(self, slot: Slot) -> Index | None:
        """Returns the index that was held back for the save that is now in the slot, if there is one."""
        index = self._held_back.pop(slot, None)
        return index if index and SaveId.of(index.seal) == slot.save else None

    def _is_finished(self, slot: Slot) -> bool:
        return Flag.HASHED in header.flags(self._slots.segments[slot].view)


def checksums(slot: memoryview, index: Index, wanted: Callable[[], bool] = lambda: True) -> list[int] | None:
    """Returns a checksum for each span of the index. It gives up with None once `wanted()` is false."""
    origin = index.seal.origin
    starts, ends = index.spans.starts + origin, index.spans.ends + origin
    sums: list[int] = []
    for first in range(0, len(starts), _BATCH):
        if not wanted():
            return None
        spans = zip(starts[first : first + _BATCH].tolist(), ends[first : first + _BATCH].tolist())
        sums += [xxh3_64_intdigest(slot[start:end]) for start, end in spans]
    return sums
