"""Restores a module through torch's load protocol, in place wherever that gives the same result.

An *owner* is a submodule with loading logic of its own, such as a hook or an overridden loader. It may
convert, rename or resize anything below it. So if the save and the live module differ anywhere below an
owner, that owner is handed all that was saved there as new tensors, and it decides. Where there is no owner,
a difference is refused before anything has changed.
"""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from flashckpt.adapters.interfaces import SavedValue
from flashckpt.state import tensors
from flashckpt.state.checked_copies import CheckedCopies, resists_copy
from flashckpt.state.module_loading import ModuleLoader
from flashckpt.state.modules import ModuleState
from flashckpt.state.sharding import dtensors
from flashckpt.state.values import dtype_name
from flashckpt.torch_private.modules import EXTRA_STATE_SUFFIX
from flashckpt_proto.errors import some_of
from flashckpt_proto.formats import tree

# An owner may also read or keep what the module has now, which filling in place would destroy. So owners get
# new tensors even where all agrees, for as long as that costs less memory than this.
_HANDED_BYTES = 32 << 20
# A note on a module that was saved with its engine: the key of all that is the engine's. A module alone takes
# only the master weights from there, and those only if it has their dtype.
ENGINE_KEY, MASTER = "engine", "master"


def plan_module(state: ModuleState, saved: SavedValue) -> set[str]:
    """Plans the restore of a module, and returns the keys that are left to their owners."""
    if saved.branch is None or saved.branch.kind not in tree.MAPPINGS:
        saved.refuse("a module")
        return set()
    planner = _ModulePlanner(state, saved)
    saved.then(planner.load)
    return planner.owned


class Prefixes(frozenset[str]):
    """A set of submodules' key prefixes, and of whole keys."""

    def above(self, key: str) -> frozenset[str]:
        """Returns those that the key starts with."""
        return self.intersection(["", key, *(key[: end + 1] for end, char in enumerate(key) if char == ".")])

    def cover(self, key: str) -> bool:
        return "" in self or bool(self.above(key))


class _ModulePlanner:
    """Sorts a module's keys into those that are filled in place and those that are handed over."""

    def __init__(self, state: ModuleState, saved: SavedValue) -> None:
        self._state, self._saved, self._loader = state, saved, ModuleLoader(state)
        self._metadata = saved.module_metadata(state.metadata, self._loader.live_metadata)
        self._converting = Prefixes(self._loader.owners_that_convert(self._metadata))
        self._owners = Prefixes((*self._loader.owners, *self._converting))
        self._handed: dict[str, Any] = {}
        self.owned: set[str] = set()
        extra_state = [key for key in state.entries if key.endswith(EXTRA_STATE_SUFFIX)]
        self._children: dict[Any, SavedValue] = saved.children() if self._owners or extra_state else {}
        from_masters = self._leave_engine_out(saved.notes[ENGINE_KEY]) if ENGINE_KEY in saved.notes else {}
        settled = from_masters | self._settle_warm_start(from_masters)
        self._entries = {k: v for k, v in state.entries.items() if k not in settled}
        if self._owners:
            self._hand_to_owners()
        for key in extra_state:  # it may change its shape, and is never the module's own memory
            if key in self._children and key not in self._handed:
                self._handed[key] = self._children[key].take()
        left_out = self.owned.union(self._handed)
        self._in_place = {key: value for key, value in self._entries.items() if key not in left_out}
        saved.fill(self._in_place)
        self._in_place |= settled
        for key in self._loader.omitted():
            if not self._owners.cover(key):
                saved.absent_child(key).report_missing()

    def _leave_engine_out(self, engine_key: str) -> dict[str, Any]:
        """Passes over an engine's own state, and returns the entries that its master weights will fill.

        Those are the fp32 ones of a module that was trained in 16 bits. Its other fp32 entries are widened.
        """
        self._children = children = self._saved.children()
        engine = children.pop(engine_key)
        engine.claim()
        masters = parts[MASTER].children() if MASTER in (parts := engine.children()) else {}
        filled, widened = {}, []
        for key, live in self._state.entries.items():
            kind = children[key].tensor_type if key in children else None
            if (
                kind
                and kind.dtype in ("float16", "bfloat16")
                and getattr(live, "dtype", None) is torch.float32
            ):
                if master := masters.get(self._state.names.get(id(live), key)):
                    children.pop(key).claim()
                    filled[key] = master.fill(live)
                elif _has_shape(live, kind.shape):
                    self._saved.then(partial(live.copy_, self._take(key, live, [], may_cast=True)))
                    filled[key] = live
                    widened.append(key)
                    del children[key]
        if widened:
            self._saved.warn(f"has no master weights of {some_of(widened)}, which were widened to float32")
        return filled

    def _settle_warm_start(self, filled: dict[str, Any]) -> dict[str, Any]:
        """Returns the entries that are skipped, cast or omitted. No loader gets their saved values."""
        settled = {}
        for key, child in list(self._children.items()):
            if key in self._state.entries and key not in filled:
                live = self._state.entries[key]
                if child.is_skipped():
                    settled[key] = live
                elif child.is_cast_to(live) or child.is_omitted:
                    settled[key] = child.fill(live)
        for key in (
            self._state.entries.keys() - self._children.keys() - filled.keys() if self._children else ()
        ):
            if self._saved.absent_child(key).is_skipped():
                settled[key] = self._state.entries[key]
        self._children = {key: child for key, child in self._children.items() if key not in settled}
        return settled

    def _hand_to_owners(self) -> None:
        entries, children, saved = self._entries, self._children, self._saved
        live = []
        for key in filter(self._owners.cover, entries):
            if not self._state.is_flattened(key):
                live.append(key)
            elif self._converting.cover(key):
                saved.absent_child(key).reject(
                    "is of another version, which FSDP1's flat form cannot convert"
                )
        for key in (key for key in live if key not in children):
            saved.absent_child(key).report_left_alone()
        differing = [key for key in live if key not in children or not _agrees(entries[key], children[key])]
        assert saved.branch
        saved_keys = filter(children.__contains__, saved.branch.children) if saved.is_own() else children
        extra = [key for key in saved_keys if type(key) is str and key not in entries]
        extra = [key for key in filter(self._owners.cover, extra) if children[key].is_for_this_rank()]
        changed = Prefixes(self._converting.union(*map(self._owners.above, (*differing, *extra))))
        self.owned = set(filter(changed.cover, live))
        unmatched = [entries[key] for key in differing if dtensors.is_dtensor(entries[key])]
        for key in (*filter(self.owned.__contains__, live), *extra):
            saved.reserve(entries.get(key))
            if key in children:
                self._handed[key] = self._take(key, entries.get(key), unmatched)
        room = _HANDED_BYTES
        agreeing = [key for key in live if key not in self.owned and tensors.is_dense(entries[key])]
        for key in sorted(agreeing, key=lambda key: entries[key].nbytes):
            if (room := room - entries[key].nbytes) >= 0:
                children[key].reserve(entries[key], gets_this=True)
                self._handed[key] = self._take(key, entries[key], [])

    def _take(self, key: str, live: Any, unmatched: list[torch.Tensor], *, may_cast: bool = False) -> Any:
        """Returns a saved value as a new one. A tensor is sharded as the one that it is likely to go to."""
        saved, kind = self._children[key], self._children[key].tensor_type
        if kind is None:
            return saved.take(like=live if isinstance(live, torch.Tensor) else None)
        would_cast = _has_shape(live, kind.shape) and live.numel() and dtype_name(live.dtype) != kind.dtype
        if would_cast and not (may_cast or self._converting.cover(key)):
            saved.refuse(f"{dtype_name(live.dtype)} {list(live.shape)}")
        like: Any = live if live is not None else next((t for t in unmatched if t.shape == kind.shape), None)
        if dtensors.is_dtensor(like):
            dims = dtensors.sharded_dims(like) if like.ndim == len(kind.shape) else []
            return saved.fill(dtensors.empty(like, kind.shape, tensors.dtype_of(kind), dims))
        return saved.take_whole(live.device if isinstance(live, torch.Tensor) and not live.is_meta else None)

    def load(self) -> None:
        """Calls `load_state_dict`, and reports the keys that an owner has found missing or unexpected."""
        values, saved = self._in_place | self._handed, self._saved
        copies, entries = CheckedCopies(), self._state.entries
        copies.handed = {id(value): tree.dotted((*saved.path, key)) for key, value in self._handed.items()}
        lent = {
            key: copies.lend(value, is_filled=True)
            for key, value in (self._in_place.items() if self._owners else ())
            if value is entries[key] and tensors.is_dense(value) and self._owners.cover(key)
        }
        any_resists = any(
            resists_copy(value) for value in entries.values() if isinstance(value, torch.Tensor)
        )
        with copies if copies.is_needed or any_resists else nullcontext():
            missing, unexpected = self._loader.load(values | lent, self._metadata, saved.strict)
        # A module may list a tensor that its loader does not know. Then filling it is the way back.
        listed = [key for key in unexpected if key in self._state.entries and key in values]
        lost = self._loader.fill_and_find_lost({key: values[key] for key in listed}) if listed else []
        saved.report_after_load(
            list(filter(self._owners.cover, missing)),
            [*lost, *(key for key in unexpected if key in self._handed and key not in listed)],
        )


def _has_shape(live: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(live, torch.Tensor) and not torch.nn.parameter.is_lazy(live) and live.shape == shape


def _agrees(live: Any, saved: SavedValue) -> bool:
    """Returns whether a live entry can simply be filled with the saved one."""
    if str(saved.path[-1]).endswith(EXTRA_STATE_SUFFIX):
        return True
    if kind := saved.tensor_type:
        return _has_shape(live, kind.shape) and dtype_name(live.dtype) == kind.dtype and not live.is_meta
    return saved.composite is not None and isinstance(live, torch.Tensor) and type(live) not in tensors.PLAIN
