"""`SavedNode` is the `SavedValue` through which an adapter plans its part of a restore."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

import torch

from flashckpt.adapters.base import COMPOSITE
from flashckpt.adapters.interfaces import SavedValue
from flashckpt.adapters.live_state import LiveState
from flashckpt.restore.find import rank_groups
from flashckpt.restore.find.checkpoint_reader import CheckpointReader
from flashckpt.restore.find.rank_groups import SavedSubtrees
from flashckpt.restore.match.refilling import Refiller
from flashckpt.restore.match.refusals import run_for
from flashckpt.restore.match.targets import Targets, device_for
from flashckpt.state import module_metadata, tensors, values
from flashckpt.state.classes import ClassFinder
from flashckpt.state.module_metadata import Metadata
from flashckpt_proto.errors import MismatchError, some_of
from flashckpt_proto.formats.parsing import parsing
from flashckpt_proto.formats.schema import TensorHint, TensorType
from flashckpt_proto.formats.tree import Branch, Key, KeyPath, dotted, merged_children


class ObjectMatcher(Protocol):
    """The part of `ObjectState` that a node uses."""

    def match(self, live: Any, subtrees: SavedSubtrees, path: KeyPath) -> Any: ...

    def load(self, contents: Any, load: Callable[[Any], object], read: Callable[[], Any]) -> None: ...


class Matcher(Protocol):
    """The part of `Plan` that its helpers hand their work to."""

    saved: CheckpointReader
    live: LiveState
    strict: bool
    targets: Targets
    claimed: set[KeyPath]
    missing: list[str]
    unexpected: list[str]
    offered: set[str] | None
    held_back: list[str]
    refiller: Refiller
    objects_to_ask_again: set[str]
    kept: list[str]
    omitted: list[str]
    unsharded: list[str]
    warnings: list[str]
    actions: list[Callable[[], object]]
    last_actions: list[Callable[[], object]]

    def take(
        self,
        subtrees: SavedSubtrees,
        path: KeyPath,
        device: torch.device | None = None,
        reuse: Any = None,
        like: torch.Tensor | None = None,
        *,
        keeps_strides: bool = False,
        for_owner: bool = False,
    ) -> Any: ...

    def reading_now(self) -> AbstractContextManager[None]: ...

    def object_state(self, path: KeyPath, *, is_loaded: bool) -> ObjectMatcher: ...

    def report_left_alone(self, path: KeyPath) -> None: ...

    def fill(self, live: Any, subtrees: SavedSubtrees, path: KeyPath) -> Any: ...

    def match(self, live: Any, subtrees: SavedSubtrees, path: KeyPath, *, loose: bool = False) -> Any: ...

    def report_missing(self, path: KeyPath) -> None: ...

    def skips(self, path: KeyPath) -> bool: ...


class SavedNode:
    """What the ranks saved at one path. `SavedValue` says what each method does."""

    __slots__ = ("_plan", "_subtrees", "loose", "path")

    def __init__(self, plan: Matcher, subtrees: SavedSubtrees, path: KeyPath, loose: bool = False) -> None:
        self._plan, self._subtrees, self.path, self.loose = plan, subtrees, path, loose

    @property
    def exists(self) -> bool:
        return bool(self._subtrees)

    @property
    def branch(self) -> Branch | None:
        return rank_groups.branch_at(self._subtrees)

    @property
    def notes(self) -> dict[str, Any]:
        return rank_groups.notes_at(self._subtrees)

    @property
    def tensor_type(self) -> TensorType | None:
        return rank_groups.tensor_at(self._subtrees)

    @property
    def hint(self) -> TensorHint:
        return rank_groups.hint_at(self._subtrees)

    @property
    def composite(self) -> str | None:
        return self.notes.get(COMPOSITE)

    @property
    def has_tensors(self) -> bool:
        return rank_groups.has_tensors(self._subtrees[0][1])

    @property
    def is_tied(self) -> bool:
        rank_group, node = self._subtrees[0]
        return isinstance(node, int) and node in rank_group.tied

    @property
    def is_omitted(self) -> bool:
        return rank_groups.is_omitted(self._subtrees)

    @property
    def key(self) -> Any:
        return self._plan.saved.live_key(self.path[-1])

    @property
    def strict(self) -> bool:
        return self._plan.strict

    @property
    def origin(self) -> str:
        return self._plan.saved.origin

    @property
    def classes(self) -> ClassFinder:
        return self._plan.saved.classes

    def module_metadata(self, recorded: Mapping[str, Any], live: Metadata) -> Metadata:
        with parsing(dotted(self.path)):
            found = module_metadata.from_notes(rank_groups.notes_at([each]) for each in self._subtrees)
        # DCP and a copied dict drop the metadata, so there its absence says nothing of the module's age.
        # But format 1 left it out of a module's state dict if every version was 1.
        is_format_1 = self._subtrees[0][0].schema.version == 1 and self.origin == "own"
        all_were_1 = is_format_1 and recorded and self.branch and self.branch.kind == "OrderedDict"
        if not (found or all_were_1 or self.origin == "torch"):
            return dict(live)
        return module_metadata.as_saved(live, found, is_complete=self.origin == "torch")

    def fits(self, live: Any) -> bool:
        if not isinstance(live, torch.Tensor):
            return False
        if self.tensor_type is None:
            return self.composite is not None and type(live) is not torch.Tensor
        return self._plan.targets.can_fill(live, self._subtrees, self.path)

    def is_skipped(self) -> bool:
        return self._plan.skips(self.path)

    def is_cast_to(self, live: Any) -> bool:
        return (
            isinstance(live, torch.Tensor)
            and self._plan.targets.cast_from(self._subtrees, live.dtype) is not None
        )

    def fits_wrapper(self, description: Any) -> bool:
        return self.hint.wrapper in (None, self._encode(description).hex())

    def equals(self, value: Any) -> bool:
        found = self._plan.saved.versions(self._subtrees)[:1]
        return self.origin == "own" and [part.value(number) for part, number in found] == [
            self._encode(value)
        ]

    def _encode(self, value: Any) -> bytes:
        try:
            return values.encode(value, allow_pickle=self._plan.saved.allow_pickle)
        except ValueError:
            return b""

    def describe(self) -> str:
        return rank_groups.describe(self._subtrees)

    def children(self, *, from_all_ranks: bool = True) -> dict[Key, SavedValue]:
        found = (self._plan.saved.children if from_all_ranks else merged_children)(self._subtrees)
        return {key: SavedNode(self._plan, subtrees, (*self.path, key)) for key, subtrees in found.items()}

    def absent_child(self, key: Key) -> SavedValue:
        return SavedNode(self._plan, [], (*self.path, key))

    def fill(self, live: Any) -> Any:
        return self._plan.fill(live, self._subtrees, self.path)

    def match(self, contents: Any) -> Any:
        return self._plan.object_state(self.path, is_loaded=False).match(contents, self._subtrees, self.path)

    def give_back(self, contents: Any, load: Callable[[Any], object], read: Callable[[], Any]) -> None:
        state = self._plan.object_state(self.path, is_loaded=True)
        self.then(partial(state.load, state.match(contents, self._subtrees, self.path), load, read))

    def reserve(self, live: Any, *, gets_this: bool = False) -> None:
        if tensors.is_dense(live):
            self._plan.targets.reserve(live, self._subtrees if gets_this else None, self.path)

    def may_refill(self, live: Any, value: Any) -> bool:
        return self._plan.refiller.may_refill(live, value)

    def take(
        self, device: torch.device | None = None, reuse: Any = None, like: torch.Tensor | None = None
    ) -> Any:
        plan = self._plan
        return plan.take(self._subtrees, self.path, device, reuse, like, keeps_strides=True, for_owner=True)

    def take_whole(self, device: torch.device | None) -> Any:
        device = device or device_for(self.hint)
        return self._plan.take(self._subtrees, self.path, device, keeps_strides=True)

    def read_now(self, device: torch.device | None) -> Any:
        with self._plan.reading_now():
            return self.take(device)

    def then(self, action: Callable[[], object], *, last: bool = False) -> None:
        (self._plan.last_actions if last else self._plan.actions).append(partial(run_for, self.path, action))

    def warn(self, message: str) -> None:
        self._plan.warnings.append(f"{dotted(self.path)} {message}.")

    def report_after_load(self, missing: list[str], unexpected: list[str]) -> None:
        missing, unexpected = ([dotted((*self.path, key)) for key in keys] for keys in (missing, unexpected))
        if self.strict and (missing or unexpected):
            problems = {"lacks": missing, "has what no loader took:": unexpected}
            said = " and ".join(f"{verb} {some_of(keys)}" for verb, keys in problems.items() if keys)
            raise MismatchError(f"The checkpoint {said}. To restore the rest, pass strict=False.")
        self._plan.missing += [key for key in missing if key not in self._plan.missing]
        self._plan.unexpected += unexpected

    def claim(self) -> None:
        self._plan.claimed.add(self.path)

    def refuse(self, live: str, saved: str | None = None) -> None:
        self._plan.targets.refuse(self.path, saved or self.describe(), live)

    def reject(self, reason: str) -> None:
        self._plan.targets.reject(self.path, reason)

    def report_left_alone(self) -> None:
        self._plan.report_left_alone(self.path)

    def report_missing(self) -> None:
        self._plan.report_missing(self.path)

    @property
    def in_first_rank_group(self) -> bool:
        return self._subtrees[0][0] is self._plan.saved.rank_groups[0]

    def is_for_this_rank(self) -> bool:
        plan, name = self._plan, dotted(self.path)
        if plan.offered is None or name in plan.offered:
            return True
        plan.saved.require_all_ranks()
        if plan.saved.same_world and len(self._subtrees) == len(plan.saved.rank_groups):  # all ranks had it
            return True
        plan.held_back.append(name)
        return False

    def is_own(self) -> bool:
        return self._plan.saved.is_own(self._subtrees)

    def require_all_ranks(self) -> None:
        self._plan.saved.require_all_ranks()

    def versions(self) -> list[Any]:
        reader = self._plan.saved
        return [reader.decode(part, number, self.path) for part, number in reader.versions(self._subtrees)]

    def warn_if_ranks_differ(self) -> None:
        if len(self._plan.saved.versions(self._subtrees)) > 1:
            self._plan.saved.differing.append(dotted(self.path))

    def digest(self) -> object:
        return self._plan.saved.tensor(self._subtrees, self.path).fingerprint()
