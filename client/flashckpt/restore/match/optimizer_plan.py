"""Rebuilds an optimizer's state from what the checkpoint holds, whatever the fresh optimizer has."""

from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from flashckpt.restore.find.checkpoint_reader import CheckpointReader
from flashckpt.restore.find.rank_groups import SavedSubtrees, branch_at, describe, notes_at
from flashckpt.restore.match.parameter_state import ParameterState
from flashckpt.state.optimizers import GROUPS, IDLE, PARAMS, PARTIAL, REORDERED, STATE, Name, OptimizerState
from flashckpt_proto.formats.parsing import parsing
from flashckpt_proto.formats.tree import KeyPath, dotted, merged_children

if TYPE_CHECKING:
    from flashckpt.restore.match.plan import Plan

_LABELS = "param_names"  # of the live parameters, which need not be those that were saved together


def plan_optimizer(plan: "Plan", content: OptimizerState, subtrees: SavedSubtrees, path: KeyPath) -> None:
    saved = plan.saved
    top = saved.children(subtrees)
    if STATE not in top or GROUPS not in top:
        return plan.targets.refuse(path, describe(subtrees), "an optimizer")
    groups = list(saved.children(top[GROUPS]).values())
    own_groups = branch_at(top[GROUPS])
    if (count := len(own_groups.children if own_groups else groups)) != len(content.groups):
        return plan.targets.refuse((*path, GROUPS), f"{count} groups", str(len(content.groups)))
    stored, states, settings = _Stored(saved, top[STATE], (*path, STATE)), {}, []
    local, current = set(map(id, content.local_parameters())), content.states()
    for number, (parameters, live) in enumerate(zip(content.groups, content.settings())):
        where, group = (*path, GROUPS, number), saved.children(groups[number])
        plan.claimed.add(where)
        settings.append(
            {
                key: plan.match(live.get(key), found, (*where, key), loose=True)  # type: ignore[arg-type]
                for key, found in group.items()
                if key != PARAMS and not (key == _LABELS and key in live)
            }
        )
        wanted, by_position = content.names(parameters), not (content.reordered or stored.reordered)
        all_names, own = _saved_names(plan, wanted, group.get(PARAMS, []), where, by_position=by_position)
        if own and not own.issuperset(all_names):  # a stage has moved, and settings stay with the rank
            differing = (
                key for key in settings[-1] if key != _LABELS and len(saved.versions(group[key])) > 1
            )
            saved.differing += [dotted((*where, key)) for key in differing]
        remaining = iter(all_names)
        for parameter in parameters:
            flat = content.flats.get(id(parameter))
            names = list(islice(remaining, len(flat.members) if flat else 1))
            paths = [(*path, STATE, name) for name in names]
            if id(parameter) not in local:
                plan.claimed.update(paths)
            elif any(found := [stored.find(name, own) for name in names]):
                entry = ParameterState(plan, parameter, settings[-1], current.get(id(parameter)))
                states[id(parameter)] = (
                    entry.flattened(flat, found, paths) if flat else entry.rebuilt(found[0], paths[0])
                )
    live_extras = content.extras()
    extras = {
        key: plan.match(live_extras.get(key), found, (*path, key), loose=True)  # type: ignore[arg-type]
        for key, found in top.items()
        if key not in (STATE, GROUPS) and content.packed is not None
    }
    plan.actions.append(partial(content.load, states, settings, {**live_extras, **extras}))  # type: ignore[arg-type,dict-item]


class _Stored:
    """The saved state by parameter. It asks for the other ranks' parts only if this rank's has no answer."""

    def __init__(self, saved: CheckpointReader, subtrees: SavedSubtrees, path: KeyPath) -> None:
        notes = notes_at(subtrees)
        self._saved, self._partial = saved, bool(notes.get(PARTIAL))
        self.reordered = bool(notes.get(REORDERED))
        self._states = merged_children(subtrees) if self._partial else saved.children(subtrees)
        with parsing(dotted(path)):
            self._idle = set(notes.get(IDLE, ()))

    def find(self, name: Name, own: set[Name]) -> SavedSubtrees:
        found = self._states.get(name, [])
        if name in own and found and found[0][0] is self._saved.rank_groups[0]:
            return found
        if name in own and (not self._partial or name in self._idle):
            return []  # this rank kept the parameter, and had no state for it
        self._saved.require_all_ranks()
        return found


def _saved_names(
    plan: "Plan", names: list[Name], subtrees: SavedSubtrees, where: KeyPath, *, by_position: bool
) -> tuple[list[Name], set[Name]]:
    """What the checkpoint calls each parameter of a group, and which names were in this rank's own group."""
    saved, path = plan.saved, (*where, PARAMS)
    with parsing(dotted(path)):
        lists = [list(saved.decode(part, number, path)) for part, number in saved.versions(subtrees)] or [[]]
        known = {name for found in lists for name in found}
    own = set(lists[0]) if saved.is_own(subtrees) else set()
    if not own.issuperset(names):
        saved.require_all_ranks()
    # Where either side has no names, because its modules were not in the state, position is all there is.
    one_sided = len(lists[0]) == len(names) and list(map(type, lists[0])) != list(map(type, names))
    if one_sided and not by_position:
        plan.targets.reject(
            path,
            "can be matched only by position, and FSDP1 has an order of its own. Put the model in the state "
            "beside its optimizer, to save and to restore",
        )
    elif len(lists[0]) == len(names) and (own or len(lists) == 1):
        names = [old if int in (type(old), type(new)) else new for old, new in zip(lists[0], names)]
    elif int in map(type, (*names, *lists[0])):
        theirs = (
            f"{len(lists[0])} parameters" if len(lists) == 1 else "different parameters on different ranks"
        )
        plan.targets.refuse(path, f"{theirs}, some known only by position,", str(len(names)))
    for name in names:
        if name not in known:
            plan.miss((*path, name))
    return names, own
