"""Decides which boxes of each tensor this rank saves, so that each byte of the job's state is saved once."""

import math
from itertools import repeat
from typing import Any

import torch

from flashckpt.adapters.base import refusal
from flashckpt.adapters.interfaces import TensorEntry
from flashckpt.save.planner.partitioner import RankTopology, ReplicatedBox, ReplicatedPartitioner, Share
from flashckpt.save.planner.snapshot import Snapshot
from flashckpt.state.sharding.boxes import Box
from flashckpt.state.sharding.shard_spec import Ranks
from flashckpt.state.values import dtype_name
from flashckpt_proto.formats import tree
from flashckpt_proto.formats.schema import NOBODY, SMALL_BYTES, Group, TensorType


class Ownership:
    """This rank's shares of one snapshot. `replicated` is the Checkpointer's argument of that name.

    Attributes:
        types: the type of each entry, as the schema stores it.
        aliases: for an entry that is tied to an earlier one, that one's number.
        ties: the pairs of the snapshot's tensors that are the same memory.
        boxes: for each of the snapshot's tensors, its entry's number, its box of that entry, and its dtype.
        shares: the boxes that this rank copies, in the order of their tensors.
        partitioners: one for each set of ranks that holds the same tensors.
        partners: the ranks of this node whose parts a restore of this rank will need.
    """

    def __init__(self, snapshot: Snapshot, topology: RankTopology, replicated: str) -> None:
        self.types: list[TensorType] = []
        self.aliases: dict[int, int] = {}
        self.ties: list[tuple[int, int]] = []
        self.boxes: dict[int, tuple[int, Box, torch.dtype]] = {}
        self.shares: list[Share] = []
        self.partners: set[int] = set()
        node = topology.node_of[topology.rank]
        self._node_ranks = {rank for rank, its in enumerate(topology.node_of) if its == node}
        self._snapshot, self._topology, self._replicated = snapshot, topology, replicated
        self._everyone = tuple(topology.members)
        self._rank_of = {member: rank for rank, member in enumerate(topology.members)}
        self._run_ranks: dict[int, tuple[Ranks, Ranks]] = {}
        self._replicated_boxes: dict[
            int, tuple[Ranks, list[ReplicatedBox]]
        ] = {}  # by the `id` of their ranks
        self._entry_by_memory: dict[Any, int] = {}
        self._first_tensors, self._omitted = snapshot.first_tensors(), set(snapshot.omitted)
        self._paths = {number: path for path, number in tree.leaves(snapshot.root)}
        for number, entry in enumerate(snapshot.entries):
            self._add(number, entry)
        by_ranks: dict[Ranks, list[ReplicatedBox]] = {}
        for ranks, boxes in self._replicated_boxes.values():
            by_ranks.setdefault(ranks, []).extend(boxes)
        # Under "all", a rank with nothing to share must say so, or its share would be lost in silence.
        if replicated == "all" and len(topology.members) > 1:
            by_ranks.setdefault(self._in_run(self._everyone), [])
        self.partitioners = [
            ReplicatedPartitioner(ranks, boxes, topology) for ranks, boxes in by_ranks.items()
        ]
        self.shares += [share for partitioner in self.partitioners for share in partitioner.shares()]
        self.shares.sort(key=lambda share: share.tensor_index)
        self.partners.update(rank for partitioner in self.partitioners for rank in partitioner.node_replicas)

    def _add(self, number: int, entry: TensorEntry) -> None:
        """Files one tensor's boxes as this rank's own, as replicated, or as an alias of an earlier tensor."""
        snapshot, indexes = self._snapshot, range(*self._first_tensors[number : number + 2])
        if entry.spec and entry.dtype:
            shape, dtype, boxes = entry.spec.shape, entry.dtype, entry.spec.boxes
        else:
            shape, dtype = tuple(snapshot.tensors[indexes[0]].shape), snapshot.tensors[indexes[0]].dtype
            boxes = (Box.whole(shape),) if math.prod(shape) else ()
        group, replicas = self._ranks_of(number, entry, math.prod(shape) * dtype.itemsize)
        elsewhere = entry.spec.stored_elsewhere if entry.spec else ()
        memory = (shape, dtype, boxes, elsewhere, *(memory_of(snapshot, index) for index in indexes))
        original = self._entry_by_memory.setdefault(memory, number) if boxes else number
        if original != number:
            self.aliases[number], group, boxes = original, self.types[original].group, ()
            self.ties += zip(indexes, range(*self._first_tensors[original : original + 2]))
        self.types.append(TensorType(dtype_name(dtype), shape, entry.form, group, entry.trained))
        if number in self._omitted:
            return
        for index, box, is_copy in zip(indexes, boxes, elsewhere or repeat(False)):
            self.boxes[index] = (number, box, dtype)
            if is_copy and entry.spec:
                self.partners |= self._node_ranks
                if self._keeps_copies(entry.spec.copy_ranks):
                    self.shares.append(Share(index, box, durable=False))
            elif len(replicas) > 1:
                replicated = ReplicatedBox(ascii(self._paths[number]), index, box, dtype, entry.is_frozen)
                self._replicated_boxes.setdefault(id(replicas), (replicas, []))[1].append(replicated)
            else:
                self.shares.append(Share(index, box, durable=True))

    def _keeps_copies(self, copy_ranks: Ranks) -> bool:
        """Returns whether this rank keeps boxes that another saves, so that its node can restore alone."""
        if len(self._node_ranks) == len(self._everyone):
            return False
        on_this_node = self._node_ranks.intersection(self._in_run(copy_ranks))
        return min(on_this_node, default=self._topology.rank) == self._topology.rank

    def _ranks_of(self, number: int, entry: TensorEntry, nbytes: int) -> tuple[Group | None, Ranks]:
        """Returns the group that saves one copy of a tensor, and those in it that hold this rank's boxes.

        The group is None if this rank saves the whole tensor for itself.
        """
        is_shared_out = self._replicated != "none" and nbytes >= SMALL_BYTES
        if spec := entry.spec:
            if not spec.all_ranks:
                return NOBODY, ()
            if len(self._in_run(spec.shard_ranks)) < len(spec.shard_ranks):
                raise refusal(
                    tree.dotted(self._paths[number]),
                    "it is sharded over ranks that are not in this Checkpointer's process group",
                )
            savers = self._in_run(spec.all_ranks if is_shared_out else spec.shard_ranks)
            replicas = self._in_run(spec.replica_ranks) if is_shared_out else ()
        else:
            known = entry.replicas or (self._everyone if self._replicated == "all" else ())
            savers = replicas = self._in_run(known) if is_shared_out else ()
        alone = not savers or savers == (self._topology.rank,)
        return None if alone else (savers[0], len(savers)), replicas

    def _in_run(self, world_ranks: Ranks) -> Ranks:
        """Returns those of the world's ranks that are in the run, by their numbers in the run.

        It is cached by identity, because hashing a thousand ranks for each tensor would be the largest cost.
        """
        if id(world_ranks) not in self._run_ranks:
            found = tuple(sorted(self._rank_of[rank] for rank in world_ranks if rank in self._rank_of))
            self._run_ranks[id(world_ranks)] = (world_ranks, found)
        return self._run_ranks[id(world_ranks)][1]


def memory_of(snapshot: Snapshot, index: int) -> tuple[Any, ...]:
    """Returns a value that is equal for two tensors of one shape and dtype only if they are tied."""
    tensor, device = snapshot.tensors[index], snapshot.properties.devices[index]
    return snapshot.addresses[index], device, tensor.stride(), tensor.is_conj(), tensor.is_neg()
