"""What the ledger knows of each slot and each save."""

import enum
from dataclasses import dataclass, field

from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId


class Disk(enum.Enum):
    NONE = enum.auto()
    WANTED = enum.auto()
    WRITING = enum.auto()
    WRITTEN = enum.auto()  # this node's part; the commit waits for the other nodes
    COMMITTED = enum.auto()
    FAILED = enum.auto()


class Peers(enum.Enum):
    NONE = enum.auto()
    PENDING = enum.auto()
    REPLICATED = enum.auto()
    GIVEN_UP = enum.auto()


@dataclass(eq=False)
class Slot:
    rank: int
    save: SaveId | None = None  # reserved for it, or sealed with it
    sealed: bool = False
    growing: bool = False
    readers: set[str] = field(default_factory=set)
    replica: bool = False  # of a rank on another node


@dataclass(eq=False)
class Save:
    id: SaveId
    seals: dict[int, pb.Seal] = field(default_factory=dict)
    complete: bool = False
    error: str = ""
    requested: bool = False  # a trainer asked for it on disk; any other write is a rescue
    disk: Disk = Disk.NONE
    disk_error: str = ""
    disk_failed: bool = False  # ever
    replicas: dict[int, pb.Seal] = field(default_factory=dict)
    peers: Peers = Peers.NONE
    delivered: bool = False  # this node's part has reached all its holders
    peer_error: str = ""  # why this node votes to give it up, and then why it was given up
    kept: bool = False

    @property
    def step(self) -> int:
        return next(iter((self.seals or self.replicas).values())).step

    @property
    def guarded(self) -> bool:
        """Whether the job may need it after the loss of a node."""
        return not self.error and (self.kept or self.peers is Peers.PENDING)

    @property
    def seal(self) -> pb.Seal:
        return next(iter(self.seals.values()))

    @property
    def node_sealed(self) -> bool:
        return bool(self.seals) and len(self.seals) == len(self.seal.node_ranks)

    @property
    def needs_slots(self) -> bool:
        # A requested save stays until its commit, so that an adopting agent knows to finish it.
        return self.disk in (Disk.WANTED, Disk.WRITING) or (self.requested and self.disk is Disk.WRITTEN)

    def lacks(self, rank: int) -> bool:
        return bool(self.seals) and rank in self.seal.node_ranks and rank not in self.seals
