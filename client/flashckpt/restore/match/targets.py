"""The tensors that a restore fills, and the reads that fill them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from flashckpt.restore.find.checkpoint_reader import CheckpointReader
from flashckpt.restore.find.rank_groups import SavedSubtrees, StoredPiece, StoredTensor, describe, tensor_at
from flashckpt.state import tensors
from flashckpt.state.sharding.boxes import Box
from flashckpt.state.sharding.shards import sharded
from flashckpt.state.values import dtype_name
from flashckpt_proto.errors import MismatchError, some_of
from flashckpt_proto.formats.schema import TensorType
from flashckpt_proto.formats.tree import KeyPath, dotted


class Read(NamedTuple):
    piece: StoredPiece
    box: Box  # of the whole tensor
    target: torch.Tensor  # has the box's sizes


class Targets:
    def __init__(self, saved: CheckpointReader) -> None:
        self.reads: list[Read] = []
        self.any_sharded = False
        self._saved = saved
        self._problems: list[str] = []
        self._new: dict[Any, Any] = {}
        self._by_address: dict[int, tuple[torch.Tensor, SavedSubtrees, KeyPath]] = {}
        self._own = saved.rank_groups[0] if saved.same_world else None

    def refuse(self, path: KeyPath, saved: str, live: str) -> None:
        self.reject(path, f"is {saved} in the checkpoint and {live} here")

    def reject(self, path: KeyPath, reason: str) -> None:
        self._problems.append(f"{dotted(path)} {reason}")

    def check(self) -> None:
        if self._problems:
            raise MismatchError(f"The checkpoint does not fit the state: {some_of(self._problems, '; ')}.")

    def mark_changed(self) -> None:
        """Writing to their memory has told autograd nothing."""
        torch.autograd.graph.increment_version([entry[0] for entry in self._by_address.values()])

    def new(self, subtrees: SavedSubtrees, path: KeyPath, device: torch.device | None) -> Any:
        stored = self._saved.tensor(subtrees, path)
        kind, identity = stored.type, (stored.identity, device)
        if identity not in self._new:
            # Covering comes first: a shape that no bytes back must not be allocated.
            box = Box.whole(kind.shape)
            pieces = self._saved.cover(stored, box, path) if box.volume else []
            tensor = self._new[identity] = torch.empty(
                kind.shape, dtype=dtype_of(kind), device=device or "cpu"
            )
            self.reads += [Read(piece, part, part.of(tensor)) for piece, part in pieces]
        tensor = self._new[identity]
        if kind.form == "parameter":
            return torch.nn.Parameter(tensor, tensor.is_floating_point() or tensor.is_complex())
        return tensor.numpy() if kind.form == "numpy" and tensor.is_cpu else tensor

    def fill(self, live: Any, subtrees: SavedSubtrees, path: KeyPath) -> Any:
        """`live`, or a new tensor if its elements share memory."""
        if type(live) in tensors.PLAIN and self._fill_whole(live, subtrees, path):
            return live
        try:
            found = None if type(live) in tensors.PLAIN else sharded(live)
        except ValueError as error:
            self.reject(path, f"cannot be filled, because {error}")
            return live
        parts = found.parts if found else [live]
        self.any_sharded |= found is not None
        for part in parts:
            if reason := tensors.obstacle(part):
                self.reject(path, f"cannot be filled, because {reason}")
                return live
        shape = found.cut.shape if found else tuple(live.shape)
        if not parts:  # a rank that needs no bytes must not ask for the other ranks' parts
            self._fits(subtrees, path, dtype_name(live.dtype), shape)
            return live
        if (stored := self.fitting(subtrees, path, dtype_name(live.dtype), shape)) is None:
            return live
        if (
            not found
            and not live.is_contiguous()
            and any(n > 1 and not s for n, s in zip(shape, live.stride()))
        ):
            return self.new(subtrees, path, live.device)
        for box, part in zip(found.cut.boxes if found else [Box.whole(shape)], parts):
            if box.volume and not self._is_tied(part, subtrees, path):
                for piece, taken in self._saved.cover(stored, box, path):
                    self.reads.append(
                        Read(piece, taken, part if taken is box else taken.within(box).of(part.detach()))
                    )
        return live

    def fill_array(
        self,
        live: "np.ndarray[Any, Any]",
        subtrees: SavedSubtrees,
        path: KeyPath,
        actions: list[Callable[[], object]],
    ) -> Any:
        if not self._fits(subtrees, path, live.dtype.name, live.shape):
            return live
        if live.dtype.isnative and tensors.shares_with_torch(live):
            tensor = torch.from_numpy(live)
            return live if self.fill(tensor, subtrees, path) is tensor else self.new(subtrees, path, None)
        value = np.asarray(self.new(subtrees, path, None))
        if live.flags.writeable:
            actions.append(partial(np.copyto, live, value))
        return live if live.flags.writeable else value

    def fitting(
        self, subtrees: SavedSubtrees, path: KeyPath, dtype: str, shape: tuple[int, ...]
    ) -> StoredTensor | None:
        return self._saved.tensor(subtrees, path) if self._fits(subtrees, path, dtype, shape) else None

    def _fill_whole(self, live: torch.Tensor, subtrees: SavedSubtrees, path: KeyPath) -> bool:
        """The usual case, made cheap: this rank's own tensor comes back to a dense one like it."""
        rank_group, node = subtrees[0]
        if (
            rank_group is not self._own
            or type(node) is not int
            or not (piece := rank_group.whole_pieces.get(node))
        ):
            return False
        try:
            alike = (
                live.shape == piece.box.sizes
                and dtype_name(live.dtype) == rank_group.schema.tensors[node].dtype
            )
            address = alike and live.is_contiguous() and live.data_ptr()
        except RuntimeError:  # it is sparse or nested
            return False
        # Only a view can have an address and no memory, and asking every tensor would cost too much.
        if not address or address in self._by_address or (live.storage_offset() and tensors.obstacle(live)):
            return False
        self._by_address[address] = (live, subtrees, path)
        self.reads.append(Read(piece, piece.box, live))
        return True

    def _fits(self, subtrees: SavedSubtrees, path: KeyPath, dtype: str, shape: tuple[int, ...]) -> bool:
        if (kind := tensor_at(subtrees)) and (kind.dtype, kind.shape) == (dtype, shape):
            return True
        self.refuse(path, describe(subtrees), f"{dtype} {list(shape)}")
        return False

    def _is_tied(self, part: torch.Tensor, subtrees: SavedSubtrees, path: KeyPath) -> bool:
        """Whether this memory is being filled already. Then both keys must have the same value."""
        other, its_subtrees, name = self._by_address.setdefault(part.data_ptr(), (part, subtrees, path))
        if name is path or (other.device, other.shape, other.stride()) != (
            part.device,
            part.shape,
            part.stride(),
        ):
            return False
        earlier, stored = self._saved.tensor(its_subtrees, name), self._saved.tensor(subtrees, path)
        if earlier.identity != stored.identity:
            self._saved.require_all_ranks()
            if earlier.fingerprint() != stored.fingerprint():
                self._problems.append(
                    f"{dotted(name)} and {dotted(path)} are tied here, and were saved apart"
                )
        return True


def dtype_of(kind: TensorType) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(kind.dtype), torch.dtype):
        raise MismatchError(f"The checkpoint holds {kind.dtype} tensors, which need a newer torch.")
    return dtype
