"""Collects the tensors that a restore fills, and the reads that fill them."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch

from flashckpt.restore.find.checkpoint_reader import CheckpointReader
from flashckpt.restore.find.rank_groups import (
    SavedSubtrees,
    StoredPiece,
    StoredTensor,
    describe,
    hint_at,
    tensor_at,
)
from flashckpt.restore.match.base_checks import BaseCheck
from flashckpt.restore.match.tensor_dicts import MIN_TENSORS, WholeReads, match_tensor_dict
from flashckpt.state import tensors
from flashckpt.state.optimizers import PARTIAL
from flashckpt.state.sharding.boxes import Box
from flashckpt.state.sharding.shard_spec import Sharded
from flashckpt.state.tensors import dtype_of
from flashckpt.state.values import dtype_name
from flashckpt.state.weight_hashes import Shard
from flashckpt_proto.errors import MismatchError, some_of
from flashckpt_proto.formats.schema import TensorHint
from flashckpt_proto.formats.tree import Branch, KeyPath, dotted


class Read(NamedTuple):
    """One box of a stored piece, and the memory that it goes to."""

    piece: StoredPiece
    box: Box  # of the whole tensor
    target: torch.Tensor  # has the box's sizes


def device_for(hint: TensorHint) -> torch.device | None:
    """Returns this rank's accelerator for a tensor that was on one, and else None."""
    is_wanted = hint.on_accelerator and torch.accelerator.is_available()
    return torch.accelerator.current_stream().device if is_wanted else None


class _TensorDict(NamedTuple):
    """A dict whose tensors are filled together."""

    keys: list[str]
    reads: WholeReads
    saved: Branch
    path: KeyPath


class Targets:
    """One plan's reads, and all that it has found not to fit."""

    def __init__(self, saved: CheckpointReader, *, cast: bool = False) -> None:
        self.casts: list[
            tuple[KeyPath, torch.Tensor, torch.Tensor]
        ] = []  # a live tensor, and the one that is read for it
        self._cast = cast
        self.reads: list[Read] = []
        self.base_checks: list[BaseCheck] = []
        self.any_sharded = False
        self._saved = saved
        self._problems: list[str] = []
        self._new: dict[Any, Any] = {}  # by the stored tensor and the device, so that ties come back
        self._by_address: dict[int, tuple[torch.Tensor, SavedSubtrees, KeyPath]] = {}  # the live ones
        self._tensor_dicts: list[_TensorDict] = []
        self._in_tensor_dicts: set[int] = set()  # the addresses of their tensors
        self._reserved: set[int] = set()  # the addresses of the live tensors that a module's loader writes
        self._own_group = saved.rank_groups[0] if saved.same_world else None

    @property
    def whole_reads(self) -> list[WholeReads]:
        """The reads of `fill_tensor_dict`, which are not among `reads`."""
        return [each.reads for each in self._tensor_dicts]

    def refuse(self, path: KeyPath, saved: str, live: str) -> None:
        self.reject(path, f"is {saved} in the checkpoint and {live} here")

    def reject(self, path: KeyPath, reason: str) -> None:
        self._problems.append(f"{dotted(path)} {reason}")

    def check(self) -> None:
        """Raises one error for everything that was refused or rejected."""
        if self._problems:
            raise MismatchError(f"The checkpoint does not fit the state: {some_of(self._problems, '; ')}.")

    def mark_changed(self) -> None:
        """Tells autograd that the live tensors have changed, which writing to their memory has not."""
        in_dicts = chain.from_iterable(reads.targets for reads in self.whole_reads)
        torch.autograd.graph.increment_version(
            [*in_dicts, *(entry[0] for entry in self._by_address.values())]
        )

    def new(
        self,
        subtrees: SavedSubtrees,
        path: KeyPath,
        device: torch.device | None,
        reuse: Any = None,
        order: tuple[int, ...] | None = None,
    ) -> Any:
        """Returns a tensor that will hold a whole saved one: `reuse` if that fits, and else a new one.

        `order` is that of its dimensions in memory.
        """
        stored = self._saved.tensor(subtrees, path)
        kind, identity = stored.type, (stored.identity, device)
        if identity not in self._new:
            # Covering comes first: a shape that no bytes back must not be allocated.
            box = Box.whole(kind.shape)
            pieces = self._saved.cover(stored, box, path) if box.volume else []
            reusable = kind.form == "tensor" and self._can_reuse(reuse, stored, device or torch.device("cpu"))
            if reusable and tensors.order_of(reuse) == order:
                tensor, self._by_address[reuse.data_ptr()] = reuse, (reuse, subtrees, path)
            elif order:
                tensor = torch.empty_permuted(kind.shape, order, dtype=dtype_of(kind), device=device or "cpu")
            else:
                tensor = torch.empty(kind.shape, dtype=dtype_of(kind), device=device or "cpu")
            self._new[identity] = tensor
            self.reads += [Read(piece, part, part.of(tensor)) for piece, part in pieces]
        tensor = self._new[identity]
        if kind.form == "parameter":
            return torch.nn.Parameter(tensor, tensor.is_floating_point() or tensor.is_complex())
        return tensor.numpy() if kind.form == "numpy" and tensor.is_cpu else tensor

    def fill(self, live: torch.Tensor | Sharded, subtrees: SavedSubtrees, path: KeyPath) -> Any:
        """Plans the reads into a live tensor. Returns it, or a new one if its elements share memory."""
        if isinstance(live, Sharded):
            self.any_sharded = True
            parts = live.parts
        elif self._fill_whole(live, subtrees, path):
            return live
        else:
            parts = [live]
        if reason := next(filter(None, map(tensors.why_unsupported, parts)), None):
            self.reject(path, f"cannot be filled, because {reason}")
            return live
        shape = live.spec.shape if isinstance(live, Sharded) else tuple(live.shape)
        # A rank that needs no bytes must not ask for the other ranks' parts.
        as_saved = self.cast_from(subtrees, live.dtype)
        if not self._fits(subtrees, path, dtype_name(as_saved or live.dtype), shape) or not parts:
            return live
        stored = self._saved.tensor(subtrees, path)
        if isinstance(live, Sharded) and len(live.spec.shard_ranks) > 1 and stored.type.group is None:
            self._saved.check_one_value(subtrees, path)  # or each rank would take a slice of its own
        if not isinstance(live, Sharded) and tensors.elements_overlap(live):
            return self.new(subtrees, path, live.device)
        for box, part in zip(live.spec.boxes if isinstance(live, Sharded) else [Box.whole(shape)], parts):
            gaps = self._check_omitted(stored, Shard(part, box, shape), path)  # of a tied one too
            if box.volume and not self._is_filled_already(part, subtrees, path):
                if as_saved and gaps != [box]:
                    self.reject(
                        path, 'was saved with frozen="omit" in another dtype, and can only be skipped'
                    )
                into = torch.empty(part.shape, dtype=as_saved, device="cpu") if as_saved else part
                self.casts += [(path, part, into)] if as_saved else []
                for gap in gaps:
                    for piece, taken in self._saved.cover(stored, gap, path):
                        target = into if taken is box else taken.within(box).of(into.detach())
                        self.reads.append(Read(piece, taken, target))
        return live

    def _check_omitted(self, stored: StoredTensor, live: Shard, path: KeyPath) -> list[Box]:
        """Plans the checks of what the save omits of a live tensor, and returns the boxes that are left."""
        gaps = [live.box]
        for omitted, fingerprint in self._saved.omitted_boxes(stored, live.box).items():
            remaining: list[Box] = []
            for gap in gaps:
                if overlap := gap.overlap(omitted):
                    shard = Shard(overlap.within(live.box).of(live.tensor.detach()), overlap, live.shape)
                    self.base_checks.append(BaseCheck(dotted(path), shard, omitted, fingerprint))
                    remaining += gap.without(overlap)
                else:
                    remaining.append(gap)
            gaps = remaining
        return gaps

    def cast_from(self, subtrees: SavedSubtrees, live: torch.dtype) -> torch.dtype | None:
        """Returns the saved tensor's dtype if it is another floating-point one, and may be cast."""
        if self._cast and (kind := tensor_at(subtrees)) and (saved := dtype_of(kind)) != live:
            return saved if saved.is_floating_point and live.is_floating_point else None
        return None

    def reserve(self, live: torch.Tensor, subtrees: SavedSubtrees | None, path: KeyPath) -> None:
        """Notes a tensor that a loader will write. With `subtrees`, it is known to get that saved tensor."""
        if subtrees is None:
            self._reserved.add(live.data_ptr())
        elif live.numel():
            self._is_filled_already(live, subtrees, path)

    def can_fill(self, live: torch.Tensor, subtrees: SavedSubtrees, path: KeyPath) -> bool:
        """Returns whether the tensor is like the saved one, and no other saved tensor goes to its memory."""
        kind, order = tensor_at(subtrees), hint_at(subtrees).order
        if not kind or (kind.shape, kind.dtype) != (live.shape, dtype_name(live.dtype)):
            return False
        if not tensors.is_dense(live):
            return type(live) not in tensors.PLAIN
        if tensors.why_unsupported(live) or tensors.elements_overlap(live):
            return False
        if live.data_ptr() in self._reserved or (order and order != tensors.order_of(live)):
            return False
        if not live.numel() or not self._is_target(live.data_ptr()):
            return True
        other, other_subtrees, other_path = self._by_address[live.data_ptr()]
        if other.shape != live.shape:  # it is a view, such as the first row
            return True
        return (
            self._saved.tensor(other_subtrees, other_path).identity
            == self._saved.tensor(subtrees, path).identity
        )

    def fill_tensor_dict(self, live: Mapping[Any, Any], subtrees: SavedSubtrees, path: KeyPath) -> bool:
        """Plans the reads into all values of a large dict of tensors at once, or else returns False."""
        group, saved = subtrees[0]
        if len(live) < MIN_TENSORS or len(subtrees) > 1 or group is not self._own_group:
            return False
        if not isinstance(saved, Branch) or (saved.notes or {}).get(PARTIAL):
            return False
        if (reads := match_tensor_dict(live, group, saved)) is None:
            return False
        if not (
            self._by_address.keys().isdisjoint(reads.addresses)
            and self._in_tensor_dicts.isdisjoint(reads.addresses)
        ):
            return False
        self._in_tensor_dicts.update(reads.addresses)
        self._tensor_dicts.append(_TensorDict(list(live), reads, saved, path))
        return True

    def fitting(
        self, subtrees: SavedSubtrees, path: KeyPath, dtype: str, shape: tuple[int, ...]
    ) -> StoredTensor | None:
        """Returns the saved tensor if it has this dtype and shape. Otherwise it refuses it."""
        return self._saved.tensor(subtrees, path) if self._fits(subtrees, path, dtype, shape) else None

    def _fill_whole(self, live: torch.Tensor, subtrees: SavedSubtrees, path: KeyPath) -> bool:
        """Tries the usual case, which is cheap: this rank's own tensor comes back to a dense one like it."""
        group, node = subtrees[0]
        if (
            group is not self._own_group
            or type(node) is not int
            or not (piece := group.whole_pieces.get(node))
        ):
            return False
        try:
            alike = (
                live.shape == piece.box.sizes and dtype_name(live.dtype) == group.schema.tensors[node].dtype
            )
            address = alike and live.is_contiguous() and live.data_ptr()
        except RuntimeError:  # it is sparse or nested
            return False
        if not address or self._is_target(address):
            return False
        # Only a view can have an address and no memory, and asking every tensor would cost too much.
        if live.storage_offset() and tensors.why_unsupported(live):
            return False
        self._by_address[address] = (live, subtrees, path)
        self.reads.append(Read(piece, piece.box, live))
        return True

    def _can_reuse(self, live: Any, stored: StoredTensor, device: torch.device) -> bool:
        if type(live) is not torch.Tensor or tensors.why_unsupported(live) or live.requires_grad:
            return False
        alike = (live.shape, live.dtype, live.device) == (stored.type.shape, dtype_of(stored.type), device)
        return alike and not tensors.elements_overlap(live) and not self._is_target(live.data_ptr())

    def _is_target(self, address: int) -> bool:
        """Returns whether a live tensor at this address is being filled. If so, `_by_address` then has it."""
        if address in self._in_tensor_dicts:
            assert self._own_group
            for keys, reads, saved, path in self._tensor_dicts:
                for key, tensor, its_address in zip(keys, reads.targets, reads.addresses):
                    self._by_address[its_address] = (
                        tensor,
                        [(self._own_group, saved.children[key])],
                        (*path, key),
                    )
            self._in_tensor_dicts = set()
        return address in self._by_address

    def _fits(self, subtrees: SavedSubtrees, path: KeyPath, dtype: str, shape: tuple[int, ...]) -> bool:
        if (kind := tensor_at(subtrees)) and (kind.dtype, kind.shape) == (dtype, shape):
            return True
        self.refuse(path, describe(subtrees), f"{dtype} {list(shape)}")
        return False

    def _is_filled_already(self, part: torch.Tensor, subtrees: SavedSubtrees, path: KeyPath) -> bool:
        """Returns whether the tensor is tied to an earlier one. Then both must have been saved alike."""
        if not self._is_target(part.data_ptr()):
            self._by_address[part.data_ptr()] = part, subtrees, path
            return False
        other, other_subtrees, other_path = self._by_address[part.data_ptr()]
        same_view = (other.device, other.shape, other.stride()) == (part.device, part.shape, part.stride())
        if other_path is path or not same_view:
            return False
        earlier, stored = self._saved.tensor(other_subtrees, other_path), self._saved.tensor(subtrees, path)
        if earlier.type.shape != stored.type.shape:  # one is a box of a flat buffer that holds the other
            return False
        if earlier.identity != stored.identity:
            self._saved.require_all_ranks()
            if earlier.fingerprint() != stored.fingerprint():
                self._problems.append(
                    f"{dotted(other_path)} and {dotted(path)} are tied here, and were saved apart"
                )
        return True
