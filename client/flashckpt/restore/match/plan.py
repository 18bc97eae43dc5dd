"""Matches a save to a live state, and changes nothing. The plan says what to read, and then what to do."""

import operator
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from flashckpt.adapters.base import COMPOSITE
from flashckpt.adapters.live_state import LiveState, not_a_state
from flashckpt.restore.find.checkpoint_reader import CheckpointReader
from flashckpt.restore.find.rank_groups import (
    SavedSubtrees,
    branch_at,
    describe,
    has_tensors,
    notes_at,
    tensor_at,
)
from flashckpt.restore.match import warm_start_checks
from flashckpt.restore.match.new_values import Destination, NewValues
from flashckpt.restore.match.object_state import ObjectState
from flashckpt.restore.match.refilling import Refiller, hides_trained
from flashckpt.restore.match.saved_node import SavedNode
from flashckpt.restore.match.targets import Read, Targets
from flashckpt.restore.match.warm_start import AS_SAVED, WarmStart
from flashckpt.state import configs, generators, tensors
from flashckpt.state.containers import MAPPINGS, SEQUENCES
from flashckpt.state.optimizers import GROUPS, STATE
from flashckpt.state.sharding.shard_spec import Sharded
from flashckpt_proto.errors import MismatchError, UsageError, some_of
from flashckpt_proto.formats import tree
from flashckpt_proto.formats.tree import Branch, Key, KeyPath


class Plan:
    """One restore's reads (in `targets`) and the actions that follow them.

    Without a live state, `tree` is what was saved; with `union`, it has the keys of all ranks. What does not
    fit is gathered in `targets`, whose `check` raises. `read` carries out the few reads that cannot wait,
    which all go into new tensors.

    Attributes:
        missing: the keys that only the state has.
        skipped: the live keys that `skip=` has named, each with its patterns.
        left_alone: the keys that only the state has, and that their owner decides about.
        offered: the keys that only the save has and that no rank wants, which owners get. None for all.
        held_back: those of the others that an owner would take.
        unexpected: the keys that only the save has, and that their owner has turned down in `apply`.
        claimed: the saved paths that the state asks for, each with all that is below it.
        ignored: the save's top-level keys that the state lacks.
        objects_to_ask_again: the objects whose state is read once more after their load, on every rank.
        replaced: the pickled values inside which a live module or optimizer stays unfilled.
        bare_optimizers: the keys that hold a fresh optimizer's `state_dict()`, whose state is taken whole.
        kept: the parts of configs and objects that the save lacks, and that keep their values.
        omitted: the frozen weights that a new tree lacks, because the save has only their fingerprints.
        unsharded: the saved DTensors that an object gets whole, for lack of a mesh.
        warnings: those that adapters have worded.
    """

    def __init__(
        self,
        saved: CheckpointReader,
        live: LiveState | None,
        read: Callable[[list[Read]], object],
        *,
        union: bool = False,
        strict: bool = True,
        offered: set[str] | None = None,
        warm_start: WarmStart = AS_SAVED,
    ) -> None:
        self.saved, self.live, self.strict = saved, live or LiveState(None), strict
        self.targets = Targets(saved, cast=warm_start.cast)
        self.skipped: dict[str, list[str]] = {}
        self._warm_start = warm_start
        self.missing: list[str] = []
        self.left_alone: list[str] = []
        self.unexpected: list[str] = []
        self.offered = offered
        self.held_back: list[str] = []
        self.claimed: set[KeyPath] = set()
        self.ignored: set[KeyPath] = set()
        self.objects_to_ask_again: set[str] = set()
        self.replaced: list[str] = []
        self.bare_optimizers: list[str] = []
        self.kept: list[str] = []
        self.omitted: list[str] = []
        self.unsharded: list[str] = []
        self.warnings: list[str] = []
        self.actions: list[Callable[[], object]] = []
        self.last_actions: list[Callable[[], object]] = []
        self.new_values = NewValues(self, union)
        self._claimed_keys: dict[KeyPath, Collection[Key]] = {}  # of the dicts that were matched at once
        self._read = read
        self.refiller = Refiller(self.actions, self.kept)
        self.tree = self.take(saved.root, ()) if live is None else self._match_root(live.state)
        if warm_start != AS_SAVED:
            for problem in warm_start_checks.problems(
                self.live, warm_start, self.skipped, bool(self.targets.casts)
            ):
                self.targets.reject(*problem)

    def apply(self) -> None:
        """Runs the actions. All reads must be done."""
        self.targets.mark_changed()
        for path, live, as_saved in self.targets.casts:
            live.detach().copy_(as_saved)
            if (largest := torch.finfo(live.dtype).max) < torch.finfo(as_saved.dtype).max:
                sizes = as_saved.abs() if as_saved.itemsize > 1 else as_saved.float().abs()
                if (sizes.isfinite() & (sizes > largest)).any():
                    self.warnings.append(
                        f"{tree.dotted(path)} has values that are too large for {live.dtype}."
                    )
        try:
            for action in (*self.actions, *self.last_actions):
                action()
        except MismatchError as error:
            keys = dict.fromkeys(tree.dotted(path[:1]) for path in (*self.claimed, *self._claimed_keys))
            error.args = (
                f"{error} By then the restore had overwritten all or part of: {some_of(sorted(keys))}.",
            )
            raise

    def unclaimed(self, rank: int, world_size: int, *, only_in_objects: bool = False) -> list[KeyPath]:
        """Returns the saved paths that this rank does not ask for, of the old ranks that it stands in for."""
        found: dict[KeyPath, None] = {}
        for rank_group in self.saved.rank_groups:
            if any(part.index.seal.rank % world_size == rank for part in rank_group.parts):
                found.update(dict.fromkeys(self._unclaimed(rank_group.schema.root, ())))
        if only_in_objects:
            objects = [adapter.path for adapter in self.live.adapters.values()]
            return [path for path in found if any(path[: len(above)] == above for above in objects)]
        return list(found)

    def skips(self, path: KeyPath) -> bool:
        """Returns whether `skip=` names a live path, and then notes that."""
        if self._warm_start.skip and (patterns := self._warm_start.patterns_for(key := tree.dotted(path))):
            self.skipped[key] = patterns
            self.claimed.add(path)
            return True
        return False

    def claims(self, path: KeyPath) -> bool:
        """Returns whether the state asks for this path, or for one above it."""
        if any(key in self._claimed_keys.get(path[:length], ()) for length, key in enumerate(path)):
            return True
        return any(path[:length] in self.claimed for length in range(len(path) + 1))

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
    ) -> Any:
        """Returns what was saved as new objects. `Destination` says what the arguments mean."""
        to = Destination(device, like, keeps_strides, for_owner)
        return self.new_values.take(subtrees, path, to, reuse)

    @contextmanager
    def reading_now(self) -> Iterator[None]:
        """Fills the new tensors of the block as it ends, for what can be made only from filled ones."""
        later, self.targets = self.targets, Targets(self.saved)
        try:
            yield
            self.targets.check()
            self._read(self.targets.reads)
            self.saved.tiers_read.update(read.piece.part.tier for read in self.targets.reads)
        finally:
            self.targets = later

    def fill(self, live: Any, subtrees: SavedSubtrees, path: KeyPath) -> Any:
        """Matches a value whose keys must be the saved ones, even if it is an empty dict."""
        if type(live) in MAPPINGS:
            return self._match_container(live, subtrees, path)
        return self.match(live, subtrees, path)

    def match(self, live: Any, subtrees: SavedSubtrees, path: KeyPath, *, loose: bool = False) -> Any:
        """Plans the restore of any live value, and returns what should stand where it does.

        `loose` tells an adapter that its value came from a `state_dict()`, and so may be replaced.
        """
        kind = type(live)
        if tensors.is_dense(live) or kind is Sharded:
            self.claimed.add(path)
            return self.targets.fill(live, subtrees, path)
        if adapter := self.live.adapter_of(live):
            return adapter.restore(SavedNode(self, subtrees, path, loose))
        if kind in tensors.PLAIN:  # it has a layout that no adapter knows, which `fill` explains
            return self.targets.fill(live, subtrees, path)
        if _is_fresh_optimizer_dict(live) and has_tensors(subtrees[0][1]):
            self.bare_optimizers.append(tree.dotted(path))
        if (kind in MAPPINGS or kind in SEQUENCES) and self.live.holds_live_parts(live, generators.KINDS):
            return self._match_container(live, subtrees, path)
        configs.collect_classes(live, self.saved.classes.live)
        if kind in MAPPINGS and live:
            if branch_at(subtrees) or tensor_at(subtrees):
                return self._match_container(live, subtrees, path)
            return self._match_large_dict(live, subtrees, path)
        if self.saved.allow_pickle and hides_trained(live):
            self.replaced.append(tree.dotted(path))
        value = self.take(subtrees, path, keeps_strides=path[-1:] == (STATE,))
        return self.refiller.refill(live, value, path)

    def object_state(self, path: KeyPath, *, is_loaded: bool) -> ObjectState:
        return ObjectState(self, self.new_values, path, is_loaded=is_loaded)

    def report_left_alone(self, path: KeyPath) -> None:
        """Records a key that an owner has and the save lacks, as `report_missing` does any other."""
        self.saved.require_all_ranks()
        self.left_alone.append(tree.dotted(path))

    def report_missing(self, path: KeyPath) -> None:
        """Records a key that only the state has. Another rank may have saved it, so all are opened first."""
        self.saved.require_all_ranks()
        self.missing.append(tree.dotted(path))

    def _match_root(self, state: Any) -> Any:
        if type(state) in MAPPINGS:
            children = self.saved.children(self.saved.root)
            keys = {self.saved.stored_key(key, children) for key in state}
            self.ignored = {(key,) for key in children.keys() - keys}
            return self._match_container(state, self.saved.root, ())
        if not (type(state) in SEQUENCES or id(state) in self.live.adapters):
            raise not_a_state(state)
        if self.match(state, self.saved.root, ()) is not state:
            raise UsageError("The plain values of a tuple cannot be restored in place. Use a dict or a list.")
        return state

    def _match_large_dict(self, live: Any, subtrees: SavedSubtrees, path: KeyPath) -> Any:
        """Matches a dict of plain values to one that was saved as a single value, as a large one is."""
        value = self.take(subtrees, path)
        if type(value) not in MAPPINGS:
            self.targets.refuse(path, describe(subtrees), f"a {type(live).__name__}")
        return self.refiller.refill(live, value, path)

    def _match_container(self, live: Any, subtrees: SavedSubtrees, path: KeyPath) -> Any:
        """Matches a dict, list or tuple item by item."""
        node, is_mapping = branch_at(subtrees), type(live) in MAPPINGS
        if node is None or (node.kind in tree.MAPPINGS) != is_mapping or COMPOSITE in notes_at(subtrees):
            self.targets.refuse(path, describe(subtrees), f"a {type(live).__name__}")
            return live
        if is_mapping and not self._warm_start.skip and self.targets.fill_tensor_dict(live, subtrees, path):
            self._claimed_keys[path] = node.children
            return live
        children, changes = self.saved.children(subtrees), {}
        items = list(live.items() if is_mapping else enumerate(live))
        # Modules go first. Others may share their memory, or need the shapes that their loaders give them.
        for key, item in sorted(items, key=lambda pair: not isinstance(pair[1], torch.nn.Module)):
            stored = key if type(key) is str else self.saved.stored_key(key, children)
            if self.skips((*path, stored)):
                continue
            if stored not in children:
                self.report_missing((*path, stored))
            elif (new := self.match(item, children[stored], (*path, stored))) is not item:
                changes[key] = new
        if type(live) is tuple:
            return tuple(changes.get(n, item) for n, item in enumerate(live)) if changes else live
        self.actions += [partial(operator.setitem, live, key, new) for key, new in changes.items()]
        # The order of a dict of plain values may be its meaning, as in a cache. DCP does not keep it.
        if is_mapping and path and self.saved.origin != "dcp" and not self.live.holds_live_parts(live):
            order = [key for key in map(self.saved.live_key, node.children) if key in live]
            self.actions.append(lambda: [operator.setitem(live, key, live.pop(key)) for key in order])
        return live

    def _unclaimed(self, branch: Branch, path: KeyPath) -> list[KeyPath]:
        if path in self.claimed or path in self._claimed_keys:
            return []
        found: list[KeyPath] = []
        for key, child in branch.children.items():
            below = (*path, key)
            if self._warm_start.skip and self._warm_start.patterns_for(tree.dotted(below)):
                continue  # the old head may have keys that the new one lacks
            if below not in self.claimed and below not in self.ignored:
                found += self._unclaimed(child, below) if isinstance(child, Branch) else [below]
        return found


def _is_fresh_optimizer_dict(live: Any) -> bool:
    return type(live) is dict and GROUPS in live and type(live.get(STATE)) is dict and not live[STATE]
