"""Which slot a save gets, when a slot may be reused, and when one is added or discarded.

These functions only read the ledger. `memory/` carries out what they decide.
"""

from flashckpt_agent.ledger.records import Peers, Save, Slot
from flashckpt_agent.ledger.state import LedgerState
from flashckpt_proto.saves import NO_SAVE, SaveId

SLOTS = 2  # for each rank: one holds the newest complete save while the other is filled


def choose_slot(ledger: LedgerState, rank: int, save: SaveId) -> Slot | None:
    """Returns the slot that `rank` is to fill with `save`, or None if it needs a new one or has to wait."""
    own = ledger.slots_of_rank(rank)
    for slot in own:
        # A slot that the rank has reserved already: it is repeating the call, or it gave up its last copy.
        if slot.reserved and slot.save and slot.save.attempt == save.attempt and not slot.growing:
            return slot
    held = filter(None, map(ledger.save_in, own))
    ahead = [each for each in held if each.id.attempt == save.attempt and not (each.complete or each.error)]
    if sum(each.id > ledger.newest_complete for each in ahead) >= SLOTS:
        return None  # rule 5
    return next((slot for slot in own if reusable(ledger, slot)), None)


def may_add_slot(ledger: LedgerState, rank: int) -> bool:
    """Returns whether a rank that has no slot to reuse may get a new one, or must wait (rules 5 and 9)."""
    own = ledger.slots_of_rank(rank)
    if any(slot.growing for slot in own):
        return False
    if len(own) == SLOTS:
        return any(_held_back(ledger, slot) for slot in own)
    if len(own) == SLOTS + 1:
        return bool(kept_only_for_replication(ledger, rank)) or _only_an_ousted_job_could_free(ledger, own)
    return len(own) < SLOTS


def choose_replica_slot(ledger: LedgerState, rank: int) -> Slot | None:
    """Returns the slot that is to receive the next replica of another node's `rank`, if one can be reused."""
    return next((slot for slot in ledger.slots_of_rank(rank, replicas=True) if reusable(ledger, slot)), None)


def may_add_replica_slot(ledger: LedgerState, rank: int) -> bool:
    """Returns whether `rank` may get a new replica slot: past two, only if no verdict will free one."""
    slots = ledger.slots_of_rank(rank, replicas=True)
    saves = [ledger.save_in(slot) for slot in slots if not slot.fetching]
    verdict_is_coming = any(
        save is None or (save.peers is Peers.PENDING and not ledger.has_lost_own_part(save)) for save in saves
    )
    return len(slots) < SLOTS or (len(slots) < SLOTS + 2 and not verdict_is_coming)


def may_add_fetch_slot(ledger: LedgerState, rank: int) -> bool:
    """Returns whether a lost copy of `rank`'s part may get a new slot. One stays for the next replica."""
    return len(ledger.slots_of_rank(rank, replicas=True)) <= SLOTS


def reusable(ledger: LedgerState, slot: Slot) -> bool:
    """Returns whether a slot may be overwritten or discarded now (rules 1, 2, 7, 8 and 11)."""
    return not slot.ticket and not needed(ledger, slot)


def needed(ledger: LedgerState, slot: Slot) -> bool:
    """Returns whether a slot is being allocated, written or read, or holds a save that may yet be needed."""
    if slot.growing or slot.readers or slot.reserved:
        return True
    save = ledger.save_in(slot)
    if save is None:
        return False
    # A replica of an earlier attempt's save may be the only copy that a lost node has left.
    is_only_a_spare = slot.replica and save.id.attempt == ledger.attempt
    return (
        not _obsolete(ledger, slot)
        or save.needs_slots
        or save.needed_for_failover
        or (not is_only_a_spare and ledger.is_held_for_verdict(save))
    )


def slots_for_tickets(ledger: LedgerState) -> list[Slot]:
    """Returns, for each rank that wants a ticket and has none, the slot that a reservation would get."""
    chosen = (
        choose_slot(ledger, rank, save)
        for rank, save in ledger.tickets_wanted.items()
        if not any(slot.ticket for slot in ledger.slots_of_rank(rank))
    )
    return [slot for slot in chosen if slot and not slot.reserved]


def tickets_to_revoke(ledger: LedgerState) -> list[Slot]:
    """Returns the slots whose ticket would not be issued now, or whose failed save has to be erased."""
    ticketed = (slot for slot in ledger.slots if slot.ticket)
    return [
        slot
        for slot in ticketed
        if slot.ticket != ledger.tickets_wanted.get(slot.rank)
        or needed(ledger, slot)
        or _failed(ledger, slot)
    ]


def slots_to_erase(ledger: LedgerState) -> list[Slot]:
    """Returns the slots of failed saves that nothing needs, which a later agent must not take for sound."""
    return [slot for slot in ledger.slots if _failed(ledger, slot) and reusable(ledger, slot)]


def slots_to_discard(ledger: LedgerState) -> list[Slot]:
    """Returns the slots of ranks that have left the node, and those that an ousted trainer may write to."""
    return [
        slot
        for slot in ledger.slots
        if (_rank_has_left(ledger, slot) and reusable(ledger, slot))
        or _is_reserved_by_ousted_job(ledger, slot)
    ]


def orphaned_slots(ledger: LedgerState) -> list[Slot]:
    """Returns the adopted slots that are reserved for a trainer that has no lease.

    They are discarded and never reused, because the trainer may have lost only its lease, and still write.
    """
    present = {(trainer.attempt, trainer.rank) for trainer in ledger.trainers.values()}
    return [s for s in ledger.slots if s.reserved and s.save and (s.save.attempt, s.rank) not in present]


def slots_to_free(ledger: LedgerState) -> list[Slot]:
    """Returns all the slots of a run that has ended, or none while a trainer or the disk uses the run.

    The oldest save comes first, so that a kill on the way never leaves an old save to pass for the newest.
    """
    if ledger.trainers or ledger.disk_needs_slots() or any(slot.growing for slot in ledger.slots):
        return []
    return sorted(ledger.slots, key=lambda slot: slot.save or NO_SAVE)


def kept_only_for_replication(ledger: LedgerState, rank: int) -> list[Save]:
    """Returns the saves that stay in a rank's slots only for replication, oldest first.

    The list is empty while waiting can still free a slot: while a save is incomplete, or replication works.
    """
    own = ledger.slots_of_rank(rank)
    held = {slot: save for slot in own if (save := ledger.save_in(slot))}
    current = [save for save in held.values() if save.id.attempt == ledger.attempt and not save.error]
    if len(held) < len(own) or not all(save.complete for save in current):
        return []
    if not ledger.replication_problem and any(save.peers is Peers.PENDING for save in current):
        return []
    spare = (save for slot, save in held.items() if _obsolete(ledger, slot) and not slot.readers)
    return sorted((s for s in spare if s.needed_for_failover and not s.needs_slots), key=lambda save: save.id)


def _obsolete(ledger: LedgerState, slot: Slot) -> bool:
    """Returns whether a slot holds a save that the job would not restore while it has all its nodes."""
    save = ledger.save_in(slot)
    if save is None:
        return False
    if slot.replica:
        return True
    return ledger.is_torn(save) or save.id < ledger.newest_complete or bool(save.error)


def _held_back(ledger: LedgerState, slot: Slot) -> bool:
    """Returns whether something other than the pace of the other ranks keeps a slot from being reused."""
    if slot.save is None:
        return True
    if _unsettled_by_earlier_attempt(ledger, slot):
        return True
    save = ledger.save_in(slot)
    is_only_for_verdict = (
        save is not None
        and ledger.is_held_for_verdict(save)
        and not (slot.readers or save.needs_slots or save.needed_for_failover)
    )
    return _obsolete(ledger, slot) and not is_only_for_verdict


def _unsettled_by_earlier_attempt(ledger: LedgerState, slot: Slot) -> bool:
    return slot.save is not None and ledger.newest_complete < slot.save < SaveId(ledger.attempt, 0)


def _only_an_ousted_job_could_free(ledger: LedgerState, slots: list[Slot]) -> bool:
    """Returns whether a rank's slots wait for verdicts on saves that were made after its own job had joined.

    Any of them may be complete on all nodes, so they stay until the newer job has completed a save.
    """
    saves = [ledger.save_in(slot) for slot in slots]
    return all(
        save and save.id.attempt < ledger.attempt and not _obsolete(ledger, slot)
        for slot, save in zip(slots, saves)
    ) and any(_unsettled_by_earlier_attempt(ledger, slot) for slot in slots)


def _failed(ledger: LedgerState, slot: Slot) -> bool:
    save = ledger.save_in(slot)
    return save is not None and bool(save.error)


def _is_reserved_by_ousted_job(ledger: LedgerState, slot: Slot) -> bool:
    is_older = slot.save is not None and slot.save.attempt < ledger.attempt
    return slot.reserved and is_older and not (slot.growing or slot.fetching)


def _rank_has_left(ledger: LedgerState, slot: Slot) -> bool:
    if ledger.node_ranks is None:
        return False
    staying = ledger.replicated_ranks if slot.replica else ledger.node_ranks | ledger.expected_ranks
    return slot.rank not in staying
