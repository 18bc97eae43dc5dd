"""Reads and sets a live optimizer's state by parameter name. Nothing here steps it, or casts its state."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from flashckpt.state.modules import ModuleState
from flashckpt.state.sharding import dtensors
from flashckpt.state.sharding.flat_ranges import Flat
from flashckpt.state.tensors import is_dense, order_of
from flashckpt.torch_private.distributed import DTENSOR, same_placements_and_shape
from flashckpt.torch_private.optimizers import ZERO_REDUNDANCY, has_state_dict_hooks
from flashckpt_proto.errors import UnsupportedValueError
from flashckpt_proto.formats.tree import KeyPath, dotted

Name = str | int
STATE, GROUPS, PARAMS, STEP = "state", "param_groups", "params", "step"
# These notes are stored with the branch `state`:
PARTIAL = "partial"  # other ranks keep the rest of it
IDLE = "idle"  # the parameters that this rank keeps, and has no state for
REORDERED = "reordered"  # the parameters are not in the plain model's order
# These are stored with one parameter's state:
PLACED = "placed"  # how the values are sharded that are not sharded like the parameter
OWN_ORDER = "own_order"  # the values that have the parameter's shape, but not its order in memory
SHAPE = "shape"  # of a parameter that has no name
# This one is stored with the whole optimizer:
KIND = "optimizer"  # the names of its class and of that one's bases, and the keys of its defaults
SHARED = "shared"  # the key `(SHARED, key)` stands for a key of `state` that is also a parameter's name


class NamedState(NamedTuple):
    """One parameter's state as it is saved."""

    name: Name
    parameter: int  # its `id`
    state: Any
    notes: dict[str, Any] | None = None


class OptimizerState:
    """One optimizer's groups and state.

    Attributes:
        packed: what `state_dict` returned, if the optimizer has one of its own. Otherwise None.
        partial: whether each rank has only some of the state.
        flats: what a parameter that FSDP1 has flattened stands for, by its `id`.
        copies: the tensors that `named_states` had to copy, each with its original.
    """

    def __init__(self, optimizer: Optimizer, packed: dict[str, Any] | None) -> None:
        self.optimizer = optimizer
        self.packed = packed
        self.partial = isinstance(optimizer, ZERO_REDUNDANCY.if_imported())
        self._local: Any = getattr(optimizer, "optim", None) if self.partial else optimizer
        if not isinstance(self._local, Optimizer):
            raise UnsupportedValueError(
                "A ZeroRedundancyOptimizer with overlap_with_ddp=True can be neither saved nor restored."
            )
        self.groups = [list(group[PARAMS]) for group in optimizer.param_groups]
        self.parameters: list[torch.Tensor] = [parameter for group in self.groups for parameter in group]
        self.flats: dict[int, Flat] = {}
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._names: dict[int, Name] = {}

    def name_parameters(self, modules: Sequence[tuple[KeyPath, ModuleState]]) -> None:
        """Names each parameter by its key in the state's modules, or by its position if it is in none.

        If the parameters are in several modules, each name starts with its module's path.
        """
        for _, module in modules:
            self.flats.update((id(p), module.flats[id(p)]) for p in self.parameters if id(p) in module.flats)
        self.partial |= any(flat.original for flat in self.flats.values())
        self._names = {key: position for position, key in enumerate(self._identities(self.parameters))}
        unnamed, found = set(self._names), []
        for path, module in sorted(modules, key=lambda entry: -len(unnamed & entry[1].names.keys())):
            if held := unnamed & module.names.keys():
                found.append((path, module, held))
                unnamed -= held
        for path, module, held in found:
            prefix = f"{dotted(path)}." if len(found) > 1 else ""
            self._names.update((key, prefix + module.names[key]) for key in held)

    @property
    def reordered(self) -> bool:
        """Whether FSDP1 lists the parameters unit by unit, and so not in the plain model's order."""
        return sum(not flat.original for flat in self.flats.values()) > 1

    def names(self, parameters: Sequence[torch.Tensor]) -> list[Name]:
        """Returns the parameters' names. A flat parameter has those of all that went into it."""
        return list(map(self._names.__getitem__, self._identities(parameters)))

    def local_parameters(self) -> list[torch.Tensor]:
        """Returns the parameters whose state this rank keeps."""
        parameters = self.parameters
        if self._local is not self.optimizer:
            parameters = [parameter for group in self._local.param_groups for parameter in group[PARAMS]]
        return [p for p in parameters if not self._is_elsewhere(p)] if self.flats else parameters

    def named_states(self) -> tuple[list[NamedState], dict[str, Any] | None]:
        """Returns each parameter's state as it is saved, and the notes for the branch that holds them."""
        states, found, idle = self.states(), [], []
        dtensor = DTENSOR.if_imported()
        for parameter in self.local_parameters():
            if (key := id(parameter)) not in states:
                idle.append(parameter)
            elif flat := self.flats.get(key):
                pairs = zip(self.names([parameter]), _split_by_member(flat, states[key], self.copies))
                found += [NamedState(name, key, state) for name, state in pairs]
            else:
                is_sharded, name = isinstance(parameter, dtensor), self._names[key]
                notes = (_placement_notes if is_sharded else _order_notes)(parameter, states[key])
                if type(name) is int and not torch.nn.parameter.is_lazy(parameter):
                    notes = {**(notes or {}), SHAPE: list(parameter.shape)}
                found.append(NamedState(name, key, states[key], notes))
        notes = {PARTIAL: True, IDLE: self.names(idle)} if self.partial else {}
        return found, {**notes, REORDERED: True} if self.reordered else notes or None

    def states(self) -> dict[int, Any]:
        """Returns the state of each parameter that has one, by the parameter's `id`."""
        if self.packed is None:
            own = set(map(id, self.parameters))  # a tensor's hash is a call into Python
            return {id(p): state for p, state in self._local.state.items() if id(p) in own}
        state = self.packed[STATE]
        return {id(p): state[key] for p, key in zip(self.parameters, self._packed_keys()) if key in state}

    def shared_state(self) -> dict[Any, Any]:
        """Returns the state that is under a key of its own and no parameter's, such as MADGRAD's counter."""
        if self.packed is not None:
            own = set(self._packed_keys())
            return {key: value for key, value in self.packed[STATE].items() if key not in own}
        state = self._local.state
        if all(issubclass(kind, torch.Tensor) for kind in set(map(type, state))):
            return {}
        return {key: value for key, value in state.items() if not isinstance(key, torch.Tensor)}

    def kind(self) -> list[list[str]]:
        """Returns the note KIND. A wrapper, such as Accelerate's, goes by the optimizer inside it."""
        inner = self._local
        while isinstance(wrapped := vars(inner).get("optimizer"), Optimizer) and wrapped is not inner:
            inner = wrapped
        bases = type(inner).__mro__
        names = [base.__name__ for base in bases if issubclass(base, Optimizer) and base is not Optimizer]
        return [names, sorted(map(str, getattr(inner, "defaults", ())))]

    def settings(self) -> list[dict[str, Any]]:
        """Returns each group's settings, such as `lr`."""
        groups = self.optimizer.param_groups if self.packed is None else self.packed[GROUPS]
        return [{key: value for key, value in group.items() if key != PARAMS} for group in groups]

    def extras(self) -> dict[str, Any]:
        """Returns what the optimizer's own `state_dict` holds besides the usual two keys."""
        return {key: value for key, value in (self.packed or {}).items() if key not in (STATE, GROUPS)}

    def load(
        self,
        states: dict[int, Any],
        shared: dict[Any, Any],
        settings: list[dict[str, Any]],
        extras: dict[str, Any],
    ) -> None:
        """Replaces the optimizer's state and settings."""
        if self.flats:  # the state of a parameter with no element on this rank was not saved, and stays
            current = self.states()
            states = {
                id(p): current[id(p)] for p in filter(self._is_elsewhere, self.parameters) if id(p) in current
            } | states
        if self.packed is not None:
            return self._load_packed(states, shared, settings, extras)
        # A setting that the save lacks stays, unless the optimizer's own steps have put it there.
        lasting = {PARAMS, "param_names", *getattr(self._local, "defaults", ())}
        has_stepped = bool(self._local.state) and not (states or shared)
        self._local.state.clear()
        self._local.state.update((p, states[id(p)]) for p in self.parameters if id(p) in states)
        for optimizer in {self.optimizer, self._local}:
            for group, saved in zip(optimizer.param_groups, settings):
                for key in group.keys() - lasting - saved.keys() if has_stepped else ():
                    del group[key]
                group.update(saved)
        self._local.state.update(shared)

    def convert_state(self, *, is_foreign: bool) -> None:
        """Lets the class convert what an older version saved, as Adam does a `step` that is an int.

        Its own `load_state_dict` has done that. And no flashckpt is older than what torch's classes convert.
        """
        is_torchs = type(self._local).__setstate__.__module__.startswith("torch.optim")
        if self.packed is None and (is_foreign or not is_torchs):
            self._local.__setstate__({STATE: self._local.state, GROUPS: self._local.param_groups})

    def _identities(self, parameters: Sequence[torch.Tensor]) -> Iterator[int]:
        if not self.flats:
            return map(id, parameters)
        return (
            id(m) for p in parameters for m in (self.flats[id(p)].members if id(p) in self.flats else [p])
        )

    def _is_elsewhere(self, parameter: torch.Tensor) -> bool:
        """Returns whether FSDP1 has put all of the parameter's elements on other ranks."""
        flat = self.flats.get(id(parameter))
        return flat is not None and flat.original and not flat.members[0].count

    def _packed_keys(self) -> list[Any]:
        assert self.packed is not None
        return [key for group in self.packed[GROUPS] for key in group[PARAMS]]

    def _load_packed(
        self,
        states: dict[int, Any],
        shared: dict[Any, Any],
        settings: list[dict[str, Any]],
        extras: dict[str, Any],
    ) -> None:
        """Loads through the optimizer's own `load_state_dict`, and undoes its copies and casts."""
        assert self.packed is not None
        state = {
            key: states[id(p)] for p, key in zip(self.parameters, self._packed_keys()) if id(p) in states
        }
        groups = [{**group, **saved} for group, saved in zip(self.packed[GROUPS], settings)]
        self.optimizer.load_state_dict({STATE: state | shared, GROUPS: groups, **extras})
        # The base class has copied the settings, and a captured graph would still read the old `lr` tensor.
        for group, own in zip(self.optimizer.param_groups, settings):
            group.update({key: value for key, value in own.items() if _is_copy_of(group.get(key), value)})
        # It has also cast the state to each parameter's dtype, which loses fp32 moments.
        for parameter in self.parameters:
            loaded, saved = self.optimizer.state.get(parameter), states.get(id(parameter))
            if isinstance(loaded, dict) and isinstance(saved, dict):
                for key, value in saved.items():
                    now = loaded.get(key)
                    tensors = isinstance(now, torch.Tensor) and isinstance(value, torch.Tensor)
                    if now is not None and tensors and now.dtype == parameter.dtype != value.dtype:
                        loaded[key] = value


def _is_copy_of(one: Any, other: Any) -> bool:
    if not (type(one) is type(other) is torch.Tensor):
        return False
    return (one.dtype, one.device) == (other.dtype, other.device) and torch.equal(one, other)


def _split_by_member(flat: Flat, state: Any, copies: list[tuple[torch.Tensor, torch.Tensor]]) -> list[Any]:
    """Splits a flat parameter's state into one for each member. What it has to copy is added to `copies`."""
    count = len(flat.members)
    if not isinstance(state, dict):
        return [state] * count
    columns: list[Sequence[Any]] = []
    for key, value in state.items():
        if is_dense(value) and value.shape == flat.shape and key != STEP:
            columns.append(flat.views(value))
        elif is_dense(value) and not value.ndim and count > 1:
            # Counters that were one tensor would come back as one, and be counted up once for each member.
            counters = value.expand(count).clone()
            copies.append((counters, value))
            columns.append(counters.unbind())
        else:
            columns.append([value] * count)
    return [{key: column[at] for key, column in zip(state, columns)} for at in range(count)]


def _order_notes(parameter: torch.Tensor, state: Any) -> dict[str, Any] | None:
    """Returns the note OWN_ORDER. Other state follows its parameter, whose layout a restart may change."""
    if not isinstance(state, dict) or not is_dense(parameter):
        return None
    order = order_of(parameter)
    odd = [
        key
        for key, value in state.items()
        if is_dense(value)
        and order_of(value) != order
        and value.shape == parameter.shape
        and type(key) is str
    ]
    return {OWN_ORDER: odd} if odd else None


def _placement_notes(parameter: torch.Tensor, state: Any) -> dict[str, Any] | None:
    """Returns the note PLACED. A fresh optimizer could not tell how, say, Adafactor's factors are sharded."""
    if not isinstance(state, dict):
        return None
    placed: dict[str, dtensors.Dims | None] = {}
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and not dtensors.is_dtensor(value):
            if value.ndim and type(key) is str:
                placed[key] = None
        elif (
            dtensors.is_dtensor(value)
            and not same_placements_and_shape(value, parameter)
            and type(key) is str
        ):
            placed[key] = dtensors.sharded_dims(value)
    return {PLACED: placed} if placed else None


def is_stock(optimizer: Optimizer) -> bool:
    """Returns whether its state can be read and set without calling its `state_dict` methods."""
    kind = type(optimizer)
    stock = kind.state_dict is Optimizer.state_dict and kind.load_state_dict is Optimizer.load_state_dict
    stock = stock and vars(optimizer).keys().isdisjoint(("state_dict", "load_state_dict"))
    is_zero = isinstance(optimizer, ZERO_REDUNDANCY.if_imported())
    return is_zero or (stock and not has_state_dict_hooks(optimizer))


def describe(optimizer: Optimizer) -> Any:
    """Returns an OptimizerState, or what `state_dict` returned if that has a form of its own."""
    if is_stock(optimizer):
        return OptimizerState(optimizer, None)
    packed = optimizer.state_dict()
    try:
        sizes = [len(group[PARAMS]) for group in packed[GROUPS]]
        keys = {key for group in packed[GROUPS] for key in group[PARAMS]}
        others = packed[STATE].keys() - keys
        same_groups = sizes == [len(group[PARAMS]) for group in optimizer.param_groups]
        usual = same_groups and not any(isinstance(key, int | torch.Tensor) for key in others)
    except (LookupError, TypeError, AttributeError):
        usual = False
    return OptimizerState(optimizer, packed) if usual else packed
