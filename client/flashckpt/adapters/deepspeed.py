"""The adapter for a DeepSpeed engine.

An engine is saved as its module would be, so a plain module can take the save. All else is under one more
key:

    _deepspeed.master.<parameter>    the master weights, if they are not the weights' own memory
    _deepspeed.optimizer             the torch optimizer, by the names of the module's parameters
    _deepspeed.progress              the counters and the loss scale
    _deepspeed.lr_scheduler, ...     the engine's other objects
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from flashckpt.adapters.base import ObjectAdapter, Stepped, refusal
from flashckpt.adapters.deepspeed_optimizer import InnerOptimizerAdapter, ZeroOptimizerAdapter
from flashckpt.adapters.interfaces import SavedValue, TensorEntry, TreeWriter
from flashckpt.adapters.module import ModuleAdapter
from flashckpt.adapters.module_restore import ENGINE_KEY, MASTER
from flashckpt.state import fingerprints
from flashckpt.state.fingerprints import Fingerprint
from flashckpt.state.modules import ModuleState
from flashckpt.state.sharding import zero
from flashckpt.state.sharding.shard_spec import Ranks, group_ranks
from flashckpt.torch_private import deepspeed as private
from flashckpt_proto.caching import cached_property
from flashckpt_proto.formats.tree import Branch, Key, KeyPath, Node, dotted

_KEY, _OPTIMIZER, _PROGRESS, _SCHEDULER = "_deepspeed", "optimizer", "progress", "lr_scheduler"
_COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")


@dataclass(frozen=True, eq=False)
class EnginePart:
    """Stands in a state for some of an engine, as the options of its `load_checkpoint` choose."""

    engine: Any
    optimizer: bool = False  # with the master weights. Without, they are set from the weights.
    scheduler: bool = False
    progress: bool = False


def is_engine(value: Any) -> bool:
    return isinstance(value, private.ENGINE.if_imported())


class DeepSpeedAdapter(ModuleAdapter):
    """Describes an engine by its parameters' names and shapes, which fits any stage and number of ranks."""

    priority = 1

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._part = value if type(value) is EnginePart else EnginePart(value, True, True, True)
        self.engine = private.Engine(self._part.engine)
        self._optimizer: InnerOptimizerAdapter | None = None
        self._helpers: dict[str, Any] = {}

    @classmethod
    def handles(cls, value: Any) -> bool:
        return type(value) is EnginePart or is_engine(value)

    def capture(self, *, use_cache: bool) -> Any:
        if mode := self.engine.unsupported_mode():
            reason = f"DeepSpeed with {mode} is not supported. Use the engine's own `save_checkpoint`"
            raise refusal(dotted(self.path) or "the engine", reason)
        super().capture(use_cache=use_cache)
        wanted = {_SCHEDULER: self._part.scheduler}
        helpers = self.engine.helpers().items()
        self._helpers = {name: helper for name, helper in helpers if wanted.get(name, self._part.progress)}
        if self.engine.optimizer and self._part.optimizer:
            self._optimizer = InnerOptimizerAdapter(self.engine, self._masters, self)
            self._optimizer.capture(use_cache=use_cache)
        return {_KEY: self._helpers}

    def includes(self, value: Any) -> bool:
        return self._part.optimizer and value is self.engine.optimizer

    def link(self, others: Sequence[ObjectAdapter]) -> None:
        super().link(others)
        self._wrapper_restores_itself = any(
            other.value is self.engine.wrapper and not isinstance(other, ZeroOptimizerAdapter)
            for other in others
        )

    @cached_property
    def _masters(self) -> list[zero.Master]:
        return zero.masters_of(self.engine)

    def _read_state(self) -> ModuleState:
        """Returns the module's state, with what an optimizer needs to name the masters."""
        state = ModuleState(self.engine.raw.module, boxes_of_partitioned=zero.weight_boxes)
        if self.engine.stage < 3:
            owned = (
                *self.engine.raw.module.parameters(),
                *(() if self.engine.stage else self.engine.masters()),
            )
            state.replicas.update(dict.fromkeys(map(id, owned), group_ranks(self.engine.group)))
        for master in self._masters:
            if not all(id(each.parameter) in state.names for each in master.ranges):
                raise refusal(dotted(self.path), "its optimizer has a parameter that is not in its module")
            names = (state.names[id(each.parameter)] for each in master.ranges)
            state.names.update(zip(map(id, master.flat.members if master.flat else [master.tensor]), names))
            if master.flat:
                state.flats[id(master.tensor)] = master.flat
        return state

    def _take_fingerprint(self) -> Fingerprint | None:
        found = fingerprints.of_module(self.engine.raw.module)
        if found and self.engine.stage == 3:  # its parameters are empty or gathered, and are not saved
            partitions = [private.partition_of(t) if private.is_partitioned(t) else t for t in found.tensors]
            return found._replace(tensors=partitions)
        return found

    def cache_context(self) -> object:
        names = self._fingerprint.structure if self._fingerprint else self.state.parameter_names
        return names, weakref.ref(self.engine.raw)

    def replicas(self) -> Mapping[int, Ranks]:
        return self.state.replicas

    def stepped(self) -> Stepped | None:
        if not (self._optimizer and (inner := self._optimizer.stepped())):
            return None
        weights = [each.parameter for master in self._masters for each in master.ranges]
        held = map(private.partition_of, weights) if self.engine.stage == 3 else weights
        return Stepped(inner.optimizer, [*inner.tensors, *held])

    def expected_state(self) -> list[tuple[list[torch.Tensor], int]]:
        return self._optimizer.expected_state() if self._optimizer else []

    def save(self, tree: TreeWriter, path: KeyPath, entry: TensorEntry) -> Node:
        weights, below = super().save(tree, path, entry), (*path, _KEY)
        assert isinstance(weights, Branch)
        parts: dict[Key, Node] = {}
        if self._optimizer and not self.engine.masters_are_the_weights():
            masters = Fingerprint([], [master.tensor for master in self._masters], [], [])
            add = partial(self._add_masters, tree, (*below, MASTER))
            parts[MASTER] = tree.cached((*below, MASTER), lambda: masters, add)
        if self._optimizer:
            parts[_OPTIMIZER] = self._optimizer.save(tree, (*below, _OPTIMIZER), entry)
        if self._part.progress:
            parts[_PROGRESS] = tree.add_plain_value(self._progress())
        parts |= {name: tree.add(helper, (*below, name)) for name, helper in self._helpers.items()}
        children = {**weights.children, _KEY: tree.branch("dict", parts, parts.values())}
        notes = {**(weights.notes or {}), ENGINE_KEY: _KEY}
        return tree.branch(weights.kind, children, children.values(), notes)

    def _named_masters(self) -> dict[str, Any]:
        return {
            self.state.names[id(each.parameter)]: value
            for master in self._masters
            for each, value in zip(master.ranges, master.values())
        }

    def _add_masters(self, tree: TreeWriter, path: KeyPath) -> Branch:
        masters = self._named_masters()
        nodes = [
            tree.add(its, (*path, name), tree.entry_for_parameter(id(its))) for name, its in masters.items()
        ]
        return tree.branch("dict", masters, nodes)

    def _progress(self) -> dict[str, Any]:
        engine = self.engine
        return {
            **{name: getattr(engine.raw, name) for name in _COUNTERS},
            "accumulated_micro_steps": engine.raw.micro_steps % engine.accumulation_steps(),
            "loss_scale": engine.loss_scale(),
        }

    def restore(self, saved: SavedValue) -> Any:
        children = saved.children() if saved.branch else {}
        is_whole = _KEY in children
        if not is_whole and self._was_saved_as_a_module(children):
            self.state = ModuleState(self.engine.raw)
        elif not is_whole and self._optimizer:
            saved.absent_child(_KEY).report_missing()
        super().restore(saved)
        parts = children[_KEY].children() if is_whole else {}
        if is_whole or not self._wrapper_restores_itself:
            self._restore_masters(saved, parts.get(MASTER) if self._optimizer else None)
        saved.then(self.engine.drop_gathered_weights)
        if is_whole:
            self._restore_parts(children[_KEY], parts)
        return self.value

    def _was_saved_as_a_module(self, children: Mapping[Key, SavedValue]) -> bool:
        """Returns whether the save has the keys of the engine's own `state_dict`, as format 1 had."""
        return self.engine.stage < 3 and children.keys() == {f"module.{key}" for key in self.state.entries}

    def _restore_masters(self, engine: SavedValue, saved: SavedValue | None) -> None:
        """Fills the master weights, or sets them from the weights.

        The next step would bring old ones back.
        """
        if self.engine.masters_are_the_weights():
            return
        if saved is None:
            engine.then(lambda: [master.copy_from_weights() for master in self._masters])
        else:
            saved.fill(self._named_masters())

    def _restore_parts(self, saved: SavedValue, parts: Mapping[Key, SavedValue]) -> None:
        if self._optimizer and _OPTIMIZER in parts:
            self._optimizer.restore(parts[_OPTIMIZER])
        for name in [*self._helpers, *([_OPTIMIZER] if self._optimizer else [])]:
            if name not in parts:
                saved.absent_child(name).report_missing()
            elif name in self._helpers:
                parts[name].fill(self._helpers[name])
        if self._part.scheduler and self._optimizer and _SCHEDULER in parts.keys() - self._helpers.keys():
            parts[_SCHEDULER].warn("is left out, because this engine has no scheduler")
        if self._part.progress and _PROGRESS in parts:
            progress = parts[_PROGRESS].take()
            if accumulated := progress["accumulated_micro_steps"]:
                saved.warn(f"was saved {accumulated} micro steps into a step, whose gradients are not saved")
            saved.then(partial(self._set_progress, progress))

    def _set_progress(self, progress: dict[str, Any]) -> None:
        engine = self.engine
        for name in _COUNTERS:
            setattr(engine.raw, name, progress[name])
        engine.raw.micro_steps -= engine.raw.micro_steps % engine.accumulation_steps()
        engine.set_loss_scale(progress["loss_scale"])
