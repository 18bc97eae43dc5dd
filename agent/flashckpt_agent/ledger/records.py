"""What the ledger knows of each slot and each save. Only `Ledger` writes these fields."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from flashckpt_proto.findings import Finding, Health, merge
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId


class Disk(enum.Enum):
    """How far this node's part of a save is on its way to disk."""

    NONE = enum.auto()
    WANTED = enum.auto()
    WRITING = enum.auto()
    WRITTEN = enum.auto()  # this node's part is there; the commit waits for the other nodes
    COMMITTED = enum.auto()
    FAILED = enum.auto()


class Peers(enum.Enum):
    """The verdict of all nodes on a save's replicas."""

    NONE = enum.auto()  # the save has no replicas
    PENDING = enum.auto()
    REPLICATED = enum.auto()
    GIVEN_UP = enum.auto()


@dataclass(eq=False)
class Slot:
    """A place in shared memory for one rank's part of one save. It is free, reserved or sealed."""

    rank: int
    replica: bool = False  # it came from another node, where the rank runs or a lost copy was fetched
    save: SaveId | None = None  # the save that it is reserved for or sealed with; None while it is free
    sealed: bool = False
    growing: bool = False  # its memory is being allocated
    fetching: bool = False  # it is reserved for a lost copy, which may be of an earlier attempt
    readers: frozenset[str] = frozenset()  # the tokens of the trainers that are restoring from it
    ticket: SaveId | None = None  # the save for which its trainer may take it at any moment, without a call

    @property
    def reserved(self) -> bool:
        """Whether a trainer or a peer may be writing to it."""
        return self.save is not None and not self.sealed


@dataclass(eq=False)
class Save:
    """One save as this node sees it. The record outlasts the save's slots."""

    id: SaveId
    seals: Mapping[int, pb.Seal] = field(default_factory=dict)  # of this node's ranks, by rank
    complete: bool = False  # every rank of the job has sealed it
    error: str = ""  # why it will never be complete

    requested: bool = False  # a trainer asked for it on disk; any other write is a rescue
    disk: Disk = Disk.NONE
    disk_error: str = ""
    disk_failed: bool = False  # some write of it has failed, even if a later one succeeded

    replicas: Mapping[int, pb.Seal] = field(default_factory=dict)  # of the parts from other nodes, by rank
    peers: Peers = Peers.NONE
    delivered: bool = False  # this node's part has reached all the peers that keep it
    peer_error: str = ""  # why this node votes to give up its replication, and then why all did
    kept: bool = False  # the job falls back to it if a node is lost

    findings: Mapping[int, Finding] = field(
        default_factory=dict
    )  # of the scanned parts and replicas, by rank
    verdict: Finding | None = None  # of all ranks' parts
    promoted: bool = False  # a verdict has sent it to disk
    replicas_written: bool = False  # since this node's own part was, for the ranks whose files were missing
    alarm: str = ""  # if it is worse than the save before it

    @property
    def awaits_verdict(self) -> bool:
        return self.verdict is None and not self.error and bool(self.seals) and self.seal.HasField("review")

    @property
    def health(self) -> int:
        return self.verdict.health if self.verdict else Health.FINITE

    @property
    def node_finding(self) -> Finding | None:
        """That of all parts on this node, once they are sealed and scanned."""
        scanned = [rank for rank, seal in self.seals.items() if seal.review.scan]
        is_known = self.node_sealed and all(rank in self.findings for rank in scanned)
        return merge(self.findings[rank] for rank in scanned) if is_known else None

    @property
    def is_chosen_for_disk(self) -> bool:
        return any(seal.review.to_disk for seal in self.seals.values())

    @property
    def seal(self) -> pb.Seal:
        """The seal of one of this node's ranks, or else of a replica, for the fields on which all agree."""
        return next(iter((self.seals or self.replicas).values()))

    @property
    def is_accepted_for_disk(self) -> bool:
        """Whether this node has taken a request for it on, though it may lack some of its own parts."""
        return self.requested and self.complete and self.disk is not Disk.NONE

    @property
    def step(self) -> int:
        return self.seal.step

    @property
    def node_sealed(self) -> bool:
        """Whether all of this node's ranks have sealed it."""
        return bool(self.seals) and len(self.seals) == len(self.seal.node_ranks)

    @property
    def missing_ranks(self) -> list[int]:
        """This node's ranks that have not sealed it. Empty until one has, because its seal names the rest."""
        return [rank for rank in self.seal.node_ranks if rank not in self.seals] if self.seals else []

    @property
    def needed_for_failover(self) -> bool:
        """Whether the job may have to restore from it after the loss of a node."""
        return not self.error and (self.kept or self.peers is Peers.PENDING)

    @property
    def needs_slots(self) -> bool:
        """Whether the disk still needs its slots.

        A requested save keeps them until its commit, so that an agent that adopts them knows to finish it.
        One that a verdict has sent to disk keeps them until its replicas have stood in.
        """
        is_owed = self.requested or (self.promoted and self.owes_replicas)
        return self.disk in (Disk.WANTED, Disk.WRITING) or (is_owed and self.disk is Disk.WRITTEN)

    @property
    def owes_replicas(self) -> bool:
        """Whether a replica here may yet have to be written in the place of a lost node's part."""
        return bool(self.replicas) and not self.replicas_written

    @property
    def awaits_replication(self) -> bool:
        """Whether sending it to the peers can still do any good."""
        return self.peers is Peers.PENDING and not (self.error or self.peer_error)
