"""Which copies of a save a node fetches from its peers after some were lost (rule 10).

Each node answers for the parts of its own ranks and of the ranks whose replicas it keeps. So every part has
one node more than there are replicas to answer for it, and no node needs to tell another what to do.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from flashckpt_agent.ledger.records import Peers
from flashckpt_agent.ledger.state import LedgerState
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.rpc.peer_pb2 import HeldSave
from flashckpt_proto.saves import NO_SAVE, SaveId


class Fetch(NamedTuple):
    """One rank's part of a save, and the addresses of the nodes that have it."""

    save: SaveId
    rank: int
    sources: list[str]


def inventory(ledger: LedgerState) -> list[HeldSave]:
    """Returns the parts that this node can give to its peers."""
    held: dict[SaveId, HeldSave] = {}
    for slot in ledger.readable_slots():
        if (save := ledger.save_in(slot)) and not save.error:
            entry = HeldSave(
                save=save.id.message(),
                world_size=(save.replicas if slot.replica else save.seals)[slot.rank].world_size,
                replicated=save.kept and save.peers is Peers.REPLICATED,
                undecided=bool(save.seals) and save.peers is Peers.PENDING,
            )
            held.setdefault(save.id, entry).ranks.append(slot.rank)
    return list(held.values())


def holds_its_share(ledger: LedgerState, trainer: pb.Trainer) -> bool:
    """Returns whether this node has all that it answers for, of the newest save that it knows to be kept."""
    own = inventory(ledger)
    save = _save_to_protect(trainer, own)
    return any(
        SaveId.of(held.save) == save and set(_share(trainer, held.world_size)) <= set(held.ranks)
        for held in own
    )


def plan_fetches(
    ledger: LedgerState, trainer: pb.Trainer, peers: Mapping[str, Sequence[HeldSave]]
) -> list[Fetch]:
    """Returns the parts that this node answers for and lacks, and of which the job has too few copies.

    `peers` has the other nodes' inventories, by address.
    """
    everywhere = [*inventory(ledger), *(held for saves in peers.values() for held in saves)]
    save = _save_to_protect(trainer, everywhere)
    found = [held for held in everywhere if SaveId.of(held.save) == save]
    if not found or len({rank for held in found for rank in held.ranks}) < found[0].world_size:
        return []  # a save that has lost a part is of no use
    sources: dict[int, list[str]] = {rank: [] for rank in range(found[0].world_size)}
    for address, saves in peers.items():
        for rank in (rank for held in saves if SaveId.of(held.save) == save for rank in held.ranks):
            sources.setdefault(rank, []).append(address)
    return [
        Fetch(save, rank, sources[rank])
        for rank in _share(trainer, found[0].world_size)
        if not ledger.copy_of(rank, save) and len(sources[rank]) <= len(trainer.peering.holders)
    ]


def wants_copy(ledger: LedgerState, trainer: pb.Trainer, save_id: SaveId) -> bool:
    """Returns whether a lost copy of this save is still worth fetching for the trainer's job."""
    replicated, save = ledger.newest_replicated(), ledger.saves.get(save_id)
    is_superseded = replicated and replicated.id.attempt == trainer.attempt and replicated.id > save_id
    return may_fetch(ledger, trainer) and not is_superseded and not (save and save.error)


def may_fetch(ledger: LedgerState, trainer: pb.Trainer) -> bool:
    """Returns whether the trainer's job lives, has not been ousted, and is no guest of a job that saves."""
    is_guest = ledger.attempt != trainer.attempt and ledger.has_trainer(ledger.attempt)
    is_ousted = trainer.attempt < max(ledger.attempt, ledger.owner)
    return ledger.has_trainer(trainer.attempt) and not (is_guest or is_ousted)


def _save_to_protect(trainer: pb.Trainer, found: Sequence[HeldSave]) -> SaveId:
    """Returns the job's newest replicated save or, if it has none yet, the one that it could resume from."""
    replicated = (SaveId.of(held.save) for held in found if held.replicated)
    resumed = SaveId.of(trainer.newest_whole) if trainer.HasField("newest_whole") else NO_SAVE
    return max((save for save in replicated if save.attempt == trainer.attempt), default=resumed)


def _share(trainer: pb.Trainer, saved_world_size: int) -> list[int]:
    """Returns the parts that this node answers for. Those of a larger world are dealt out to the ranks."""
    ranks = {*trainer.node_ranks, *trainer.peering.wards}
    return [rank for rank in range(saved_world_size) if rank % trainer.peering.world_size in ranks]
