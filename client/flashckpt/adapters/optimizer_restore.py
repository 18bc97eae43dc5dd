"""Rebuilds an optimizer's state from what the checkpoint holds, whatever the fresh optimizer has."""

from functools import partial
from itertools import islice
from typing import Any

import torch

from flashckpt.adapters.interfaces import SavedValue
from flashckpt.adapters.optimizer_checks import check_kind, check_parameter_shape
from flashckpt.adapters.parameter_state import ParameterState
from flashckpt.state.optimizers import (
    GROUPS,
    IDLE,
    KIND,
    PARAMS,
    PARTIAL,
    REORDERED,
    SHARED,
    STATE,
    Name,
    OptimizerState,
)
from flashckpt_proto.formats.parsing import parsing
from flashckpt_proto.formats.tree import dotted

_LABELS = "param_names"  # of the live parameters, which need not be those that were saved together


def plan_optimizer(live: OptimizerState, saved: SavedValue, resizable: set[int]) -> None:
    """Plans the restore of an optimizer: its groups' settings, and each parameter's state by name.

    `resizable` are the ids of the parameters whose shapes their modules' loaders may yet change.
    """
    top = saved.children()
    if GROUPS not in top:
        return saved.refuse("an optimizer")
    groups, own_groups = list(top[GROUPS].children().values()), top[GROUPS].branch
    if (count := len(own_groups.children if own_groups else groups)) != len(live.groups):
        return top[GROUPS].refuse(str(len(live.groups)), f"{count} groups")
    # DCP drops an empty dict, such as the state of an optimizer that has not stepped.
    saved_states = _SavedStates(top.get(STATE) or saved.absent_child(STATE))
    planner = _OptimizerPlanner(live, saved_states, resizable, KIND in saved.notes)
    if groups:
        check_kind(live, saved, groups[0])
    settings = [planner.plan_group(*group) for group in zip(groups, live.groups, live.settings())]
    extras: dict[Any, Any] = live.extras()
    if live.packed is not None:
        extras |= {key: top[key].match(extras.get(key)) for key in top if key not in (STATE, GROUPS)}
    shared = saved_states.match_shared(live.shared_state(), planner.saved_names)
    saved.then(partial(live.load, planner.states, shared, settings, extras))
    saved.then(partial(live.convert_state, is_foreign=saved.origin != "own"))


class _SavedStates:
    """The saved state by parameter. It opens the other ranks' parts only if this rank's has no answer."""

    def __init__(self, saved: SavedValue) -> None:
        notes = saved.notes if saved.exists else {}
        self.reordered = bool(notes.get(REORDERED))
        self._saved, self._partial = saved, bool(notes.get(PARTIAL))
        self._states = saved.children(from_all_ranks=False) if saved.exists else {}
        with parsing(dotted(saved.path)):
            self._idle = set(notes.get(IDLE, ()))

    def absent(self, name: Name) -> SavedValue:
        return self._saved.absent_child(name)

    def match_shared(self, live: dict[Any, Any], names: set[Name]) -> dict[Any, Any]:
        """Returns the state that is no parameter's.

        `names` are those of the parameters in the saved groups.
        """
        found = {}
        own_keys = self._saved.branch.children if self._saved.exists and self._saved.branch else ()
        for stored in [key for key in own_keys if key not in names]:
            saved = self._states[stored]
            # DCP keeps one pipeline stage's groups, so there a dict may be the state of another's parameter.
            if not (saved.origin == "dcp" and saved.branch):
                key = saved.key[1] if type(saved.key) is tuple and saved.key[:1] == (SHARED,) else saved.key
                found[key] = saved.match(live.get(key))
        return found

    def find(self, name: Name, own_names: set[Name]) -> SavedValue:
        """Returns one parameter's state, which may not exist. `own_names` were in this rank's own group."""
        found = self._states.get(name) or self.absent(name)
        if name in own_names and found.exists and found.in_first_rank_group:
            return found
        if name in own_names and (not self._partial or name in self._idle):
            return self.absent(name)  # this rank kept the parameter, and had no state for it
        self._saved.require_all_ranks()
        return found


class _OptimizerPlanner:
    """Goes through one optimizer's groups, and gathers the new `states` by the `id` of their parameter."""

    def __init__(
        self, live: OptimizerState, saved_states: _SavedStates, resizable: set[int], has_notes: bool
    ) -> None:
        self._has_notes = has_notes
        self.states: dict[int, Any] = {}
        self.saved_names: set[Name] = set()
        self._live, self._saved_states, self._resizable = live, saved_states, resizable
        self._local, self._current = set(map(id, live.local_parameters())), live.states()

    def plan_group(
        self, group: SavedValue, parameters: list[torch.Tensor], live_settings: dict[Any, Any]
    ) -> dict[Any, Any]:
        """Plans the state of one group's parameters, and returns the group's settings."""
        fields = group.children()
        group.claim()
        settings = {
            key: field.match(live_settings.get(key))
            for key, field in fields.items()
            if key != PARAMS and not (key == _LABELS and key in live_settings)
        }
        names, own_names = self._saved_names(parameters, fields.get(PARAMS) or group.absent_child(PARAMS))
        # If a pipeline stage has moved, the settings still stay with the rank.
        if own_names and not own_names.issuperset(names):
            for key in settings:
                if key != _LABELS:
                    fields[key].warn_if_ranks_differ()
        remaining = iter(names)
        for parameter in parameters:
            flat = self._live.flats.get(id(parameter))
            its_names = list(islice(remaining, len(flat.members) if flat else 1))
            self._plan_parameter(parameter, its_names, own_names, settings)
        return settings

    def _plan_parameter(
        self, parameter: torch.Tensor, names: list[Name], own_names: set[Name], settings: dict[Any, Any]
    ) -> None:
        """Plans one parameter's state. FSDP1's flat parameter has the names of all that went into it."""
        if id(parameter) not in self._local:  # another rank keeps its state
            for name in names:
                self._saved_states.absent(name).claim()
            return
        found = [self._saved_states.find(name, own_names) for name in names]
        if any(saved.exists for saved in found):
            state = ParameterState(parameter, settings, self._current.get(id(parameter)), self._has_notes)
            flat = self._live.flats.get(id(parameter))
            if not flat and id(parameter) not in self._resizable:
                check_parameter_shape(self._live, parameter, found[0])
            self.states[id(parameter)] = state.rebuild_flat(flat, found) if flat else state.rebuild(found[0])

    def _saved_names(self, parameters: list[torch.Tensor], saved: SavedValue) -> tuple[list[Name], set[Name]]:
        """Returns what the checkpoint calls each parameter of a group, and the names in this rank's group."""
        with parsing(dotted(saved.path)):
            lists = [list(version) for version in saved.versions()] or [[]]
            known = {name for found in lists for name in found}
        self.saved_names |= known
        names = self._live.names(parameters)
        own_names = set(lists[0]) if saved.is_own() else set()
        if not own_names.issuperset(names):
            saved.require_all_ranks()
        # Where either side has no names, because its modules were not in the state, position is all there is.
        same_length = len(lists[0]) == len(names)
        named_on_one_side = same_length and list(map(type, lists[0])) != list(map(type, names))
        if named_on_one_side and (self._live.reordered or self._saved_states.reordered):
            saved.reject(
                "can be matched only by position, and FSDP1 has an order of its own. Put the model in the "
                "state beside its optimizer, to save and to restore"
            )
        elif same_length and (own_names or len(lists) == 1):
            # A parameter that its module's loader has renamed goes by position too, as it does in torch.
            owned = set(self._live.names([p for p in parameters if id(p) in self._resizable])) - known
            taken = set(names)
            names = [
                old if int in (type(old), type(new)) or (new in owned and old not in taken) else new
                for old, new in zip(lists[0], names)
            ]
        elif int in map(type, (*names, *lists[0])):
            theirs = f"{len(lists[0])} parameters"
            if len(lists) > 1:
                theirs = "different parameters on different ranks"
            saved.refuse(str(len(names)), f"{theirs}, some known only by position,")
        # DeepSpeed leaves frozen parameters out of its groups, and they have no state to miss.
        frozen = set(self._live.names([p for p in parameters if not p.requires_grad]))
        for name in names:
            if name not in known and name not in frozen:
                saved.absent_child(name).report_missing()
        return names, own_names
