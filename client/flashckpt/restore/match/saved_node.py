"""`SavedNode` is the `SavedValue` through which an adapter plans its part of a restore."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from flashckpt.adapters.interfaces import SavedValue
from flashckpt.restore.find import rank_groups
from flashckpt.restore.find.checkpoint_reader import CheckpointReader
from flashckpt.restore.find.rank_groups import SavedSubtrees
from flashckpt.restore.match.targets import Targets
from flashckpt_proto.formats.schema import TensorType
from flashckpt_proto.formats.tree import Branch, Key, KeyPath, dotted, merged_children


class Matcher(Protocol):
    """The part of `Plan` that a node hands its work to."""

    saved: CheckpointReader
    targets: Targets
    claimed: set[KeyPath]
    actions: list[Callable[[], object]]
    last_actions: list[Callable[[], object]]

    def take(
        self, subtrees: SavedSubtrees, path: KeyPath, device: torch.device | None = None, reuse: Any = None
    ) -> Any: ...

    def fill(self, live: Any, subtrees: SavedSubtrees, path: KeyPath) -> Any: ...

    def match(self, live: Any, subtrees: SavedSubtrees, path: KeyPath, *, loose: bool = False) -> Any: ...

    def report_missing(self, path: KeyPath) -> None: ...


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
        return self._plan.match(contents, self._subtrees, self.path, loose=True)

    def take(self, device: torch.device | None = None, reuse: Any = None) -> Any:
        return self._plan.take(self._subtrees, self.path, device, reuse)

    def then(self, action: Callable[[], object], *, last: bool = False) -> None:
        (self._plan.last_actions if last else self._plan.actions).append(action)

    def claim(self) -> None:
        self._plan.claimed.add(self.path)

    def refuse(self, live: str, saved: str | None = None) -> None:
        self._plan.targets.refuse(self.path, saved or self.describe(), live)

    def reject(self, reason: str) -> None:
        self._plan.targets.reject(self.path, reason)

    def report_missing(self) -> None:
        self._plan.report_missing(self.path)

    @property
    def in_first_rank_group(self) -> bool:
        return self._subtrees[0][0] is self._plan.saved.rank_groups[0]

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
