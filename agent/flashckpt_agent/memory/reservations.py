"""These functions get a trainer its slot: they reuse one, allocate one, or wait for one.

`ledger/slot_choice.py` decides which of those applies. The caller holds the lock, and allocating and waiting
release it, so each loop here asks the ledger again afterwards.
"""

import time
from collections import Counter
from contextlib import suppress

from flashckpt_agent.ledger import SLOTS, Ledger, Slot, slot_choice
from flashckpt_agent.memory.slots import Slots
from flashckpt_proto.errors import DeadlineError, NoSpaceError
from flashckpt_proto.formats import slot as header
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SAME_SAVES, SaveId


def reserve(slots: Slots, trainer: pb.Trainer, request: pb.ReserveRequest) -> pb.SlotFile:
    """Returns the slot that the trainer is to fill. Whatever save it held is gone."""
    ledger, rank, save = slots.ledger, trainer.rank, SaveId(trainer.attempt, request.sequence)
    deadline = time.monotonic() + trainer.run.timeout
    extra_slot_refused, slots.needed_bytes[rank] = False, request.needed
    while True:
        ledger.begin_save(trainer, save)
        slots.publish()
        slot = slot_choice.choose_slot(ledger, rank, save)
        would_be_extra = len(ledger.slots_of_rank(rank)) >= SLOTS
        if slot and not slots.segments[slot].linked:
            slots.discard(slot)
        elif slot and _is_ready(slots, slot, request):
            if not _has_room_for_second_slots(slots, trainer):
                slots.changed.wait()
                continue
            ledger.reserve(slot, save)
            seal = pb.Seal(attempt=save.attempt, sequence=save.sequence, rank=rank)
            record = pb.SlotRecord(run=trainer.run, seal=seal)
            header.write(slots.segments[slot].view, header.State.RESERVED, record)
            return slots.segments[slot].file()
        elif slot and slots.segments[slot].capacity >= request.needed:
            slots.fill_holes(slot)
        elif slot:
            slots.allocate(slot, request.capacity, request.needed)
        elif slot_choice.may_add_slot(ledger, rank) and not (would_be_extra and extra_slot_refused):
            try:
                slots.allocate(
                    ledger.add(rank), request.capacity, request.needed, sparse=request.allow_sparse
                )
            except NoSpaceError:
                if not would_be_extra:
                    raise
                extra_slot_refused = True  # it would only have saved the wait
        elif not slots.scanner.scan_rank(rank):
            _wait_for_slot(slots, trainer, save, deadline)


def preallocate(slots: Slots, trainer: pb.Trainer, capacity: int) -> list[pb.SlotFile]:
    """Gives a rank two slots of `capacity` bytes as far as it can, and returns all of the rank's slots."""
    ledger, rank = slots.ledger, trainer.rank
    with suppress(NoSpaceError):  # the save that needs the slot will report it
        while True:
            own = ledger.slots_of_rank(rank)
            if any(slot.growing for slot in own):
                slots.changed.wait()
                continue
            slot = next((slot for slot in own if _should_grow(slots, slot, capacity)), None)
            if slot and slot.ticket:
                slots.tickets.revoke(slot)  # and look again, since the trainer may have claimed it
            elif slot or len(own) < SLOTS:
                slot = slot or ledger.add(rank)
                slots.allocate(slot, capacity, capacity)
                if slot not in slots.segments:
                    break  # it was discarded at once, because a newer job has no such rank here
            else:
                break
    return [slots.segments[slot].file() for slot in ledger.slots_of_rank(rank) if slot in slots.segments]


def _has_room_for_second_slots(slots: Slots, trainer: pb.Trainer) -> bool:
    """Raises at a rank's first save if its second would not fit, which may be hours of training later.

    Returns False if that cannot be told yet, because a slot is being allocated and may count twice.
    """
    allocated = Counter(slot.rank for slot in slots.segments if not slot.replica)
    if allocated[trainer.rank] != 1:
        return True
    needed = sum(slots.needed_bytes.get(rank, 0) for rank in trainer.node_ranks if allocated[rank] == 1)
    room = min(filter(None, (slots.budget.room(), slots.job_room())))
    if room.free >= needed:
        return True
    if any(slot.growing for rank in trainer.node_ranks for slot in slots.ledger.slots_of_rank(rank)):
        return False
    raise room.refusal(needed)


def _is_ready(slots: Slots, slot: Slot, request: pb.ReserveRequest) -> bool:
    """Returns whether a slot has the memory that the request needs."""
    segment = slots.segments[slot]
    return segment.capacity >= request.needed and (request.allow_sparse or not segment.sparse)


def _should_grow(slots: Slots, slot: Slot, capacity: int) -> bool:
    """Returns whether nothing needs a slot, and it is too small or lacks pages."""
    segment = slots.segments[slot]
    return (segment.capacity < capacity or segment.sparse) and not slot_choice.needed(slots.ledger, slot)


def _wait_for_slot(slots: Slots, trainer: pb.Trainer, save: SaveId, deadline: float) -> None:
    """Waits until asking again could give another answer, and raises at the deadline.

    It must not return at every wake-up: ranks that wait side by side wake each other as they ask again.
    """
    ledger, rank = slots.ledger, trainer.rank
    count_before, could_add = len(ledger.slots_of_rank(rank)), slot_choice.may_add_slot(ledger, rank)

    def worth_asking_again() -> bool:
        return (
            ledger.attempt != trainer.attempt  # it has been ousted, and must be told
            or slot_choice.choose_slot(ledger, rank, save) is not None
            or slot_choice.may_add_slot(ledger, rank) != could_add
            or len(ledger.slots_of_rank(rank)) != count_before
            or ledger.drop_replication(rank)
        )

    if not slots.changed.wait_for(worth_asking_again, deadline - time.monotonic()):
        cause = _why_no_slot_is_free(ledger, rank)
        raise DeadlineError(f"None of rank {rank}'s slots came free in {trainer.run.timeout:g} s: {cause}")


def _why_no_slot_is_free(ledger: Ledger, rank: int) -> str:
    saves = (ledger.save_in(slot) for slot in ledger.slots_of_rank(rank))
    if incomplete_steps := [save.step for save in saves if save and not save.complete]:
        return f"not every rank has saved step {max(incomplete_steps)}. {SAME_SAVES}"
    if unjudged_steps := [save.step for save in ledger.saves_in_own_slots() if save.awaits_verdict]:
        return f"not every node has voted on step {min(unjudged_steps)}. One may have ended."
    return "the disk or a reader still needs them. Save to disk less often, or raise `timeout`."
