"""Watches the torch calls of a `load_state_dict`, whose tensors may have been filled in place already."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from flashckpt.state import tensors
from flashckpt.state.sharding import dtensors
from flashckpt_proto.errors import MismatchError, some_of

_BACKUP_BYTES = 16 << 20
_ADDITIONS = frozenset({"add", "add_", "__add__", "__iadd__", "__radd__"})
_IN_PLACE_OPERATORS = frozenset(
    f"__{name}__"
    for name in ("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "iand", "ior", "ixor")
)
_NO_WRITES = frozenset({"requires_grad_", "detach_", "share_memory_"})


def resists_copy(tensor: torch.Tensor) -> bool:
    """Returns whether torch's `copy_` into this tensor may raise, or lose precision on the way."""
    local = dtensors.local_of(tensor) if dtensors.is_dtensor(tensor) else tensor
    return not tensors.is_dense(local) or local.is_inference() or tensors.elements_overlap(local)


def copy_into(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Does what `copy_` does, also for a target that is sparse, expanded, or from inference mode."""
    if type(target) not in tensors.PLAIN or not isinstance(source, torch.Tensor) or target.is_quantized:
        return target.copy_(source)
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if target.layout is not torch.strided:
            if target.layout is not torch.sparse_coo and target.layout is source.layout:
                target.resize_as_sparse_(source.to(target.device))  # it may have more elements by now
            return target.copy_(source)
        if not tensors.elements_overlap(target) or target.shape != source.shape:
            return target.copy_(source)
        distinct = tuple(slice(None if stride else 1) for stride in target.stride())
        if tensors.same_bytes(source[distinct].expand_as(source), source):
            target[distinct].copy_(source[distinct])
        else:
            target.data = source.to(target)
        return target


class CheckedCopies(TorchFunctionMode):
    """The mode that a loader runs in, so that it need not know that its tensors were filled in place.

    - A loader is lent an alias of each filled tensor. If it writes to the tensor itself, as one that resets
      before it reads does, the alias first gets a copy of the memory.
    - A tensor that is copied to itself is left alone, and other copies use `copy_into`.
    - Leaving the mode raises if one of the `handed` tensors was cast. Those are new ones, by `id` with a key.
    """

    def __init__(self) -> None:
        super().__init__()
        self.handed: dict[int, str] = {}
        self._casts: list[str] = []
        self._aliases: dict[int, list[torch.Tensor]] = {}  # and the views of them, by their storage's address
        self._lent: set[int] = set()  # their ids
        self._backups: dict[int, torch.Tensor] = {}  # what small tensors held before the fill, by address
        self._room = _BACKUP_BYTES

    @property
    def is_needed(self) -> bool:
        return bool(self.handed or self._lent)

    def lend(self, live: torch.Tensor, *, is_filled: bool) -> torch.Tensor:
        """Returns the alias of a dense tensor that is filled in place, or will be."""
        if not is_filled and live.nbytes <= self._room:
            self._room -= live.nbytes
            self._backups[live.data_ptr()] = live.detach().clone()
        return self._track(live.detach())

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name, is_copy = getattr(func, "__name__", ""), func is torch.Tensor.copy_ and len(args) > 1
        if is_copy and _is_same_memory(*args[:2]):
            torch.autograd.graph.increment_version(args[0])
            return args[0]
        if name in _ADDITIONS and len(args) > 1 and _is_same_memory(*args[:2]):
            self._undo_fill(*args[:2])
        for tensor in _written_by(name, args, kwargs):
            if id(tensor) not in self._lent:
                self._separate(tensor)
        if is_copy:
            target, source = args[:2]
            if id(source) in self.handed and source.dtype != target.dtype:
                self._casts.append(f"{self.handed[id(source)]} from {source.dtype} to {target.dtype}")
            return copy_into(target, source)
        result = func(*args, **kwargs)
        if args and id(args[0]) in self._lent:
            for view in result if type(result) in (list, tuple) else (result,):
                if (
                    tensors.is_dense(view)
                    and id(view) not in self._lent
                    and _storage(view) == _storage(args[0])
                ):
                    self._track(view)
        return result

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)  # type: ignore[no-untyped-call]
        self._aliases, self._lent, self._backups = {}, set(), {}
        if self._casts and error is None:
            raise MismatchError(f"Loading has cast {some_of(self._casts)}. Give them the saved dtypes.")

    def _track(self, alias: torch.Tensor) -> torch.Tensor:
        if alias.numel():
            self._aliases.setdefault(_storage(alias), []).append(alias)
            self._lent.add(id(alias))
        return alias

    def _separate(self, live: torch.Tensor) -> None:
        """Gives the aliases of a tensor their own copy of its memory."""
        if aliases := self._aliases.pop(_storage(live), None):
            storage = live.untyped_storage().clone()
            for alias in aliases:
                self._lent.remove(id(alias))
                with torch.inference_mode(alias.is_inference()):
                    alias.data = alias.new_empty(0).set_(
                        storage, alias.storage_offset(), alias.shape, alias.stride()
                    )

    def _undo_fill(self, one: torch.Tensor, other: torch.Tensor) -> None:
        """Gives a tensor its fresh values back, because the loader is about to add the saved ones to them."""
        if (id(one) in self._lent) == (id(other) in self._lent):
            return
        live = other if id(one) in self._lent else one
        before = self._backups.pop(live.data_ptr(), None)
        if before is None or before.shape != live.shape:
            raise MismatchError(
                "A `load_state_dict` adds a saved tensor to its own, which was too large to be kept apart. "
                "Have it use `copy_`."
            )
        self._separate(live)
        copy_into(live, before)


def _written_by(name: str, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Returns the dense tensors whose memory a call of torch writes to."""
    written: list[Any] = [kwargs.get("out")]
    if name in _IN_PLACE_OPERATORS or (
        name.endswith("_") and not name.endswith("__") and name not in _NO_WRITES
    ):
        written.append(args[0] if args else kwargs.get("tensor"))  # `nn.init` passes it by name
    flat = (item for each in written for item in (each if type(each) in (list, tuple) else (each,)))
    return [item for item in flat if tensors.is_dense(item)]


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_same_memory(one: Any, other: Any) -> bool:
    if not (tensors.is_dense(one) and tensors.is_dense(other)):
        return one is other and isinstance(one, torch.Tensor)
    first, second = (
        (t.data_ptr(), t.shape, t.stride(), t.dtype, t.is_conj(), t.is_neg()) for t in (one, other)
    )
    return first == second and not one.is_meta
