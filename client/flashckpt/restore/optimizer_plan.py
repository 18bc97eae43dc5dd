"""Rebuilds an optimizer's state from what the checkpoint holds, whatever the fresh optimizer has."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from flashckpt.restore.saved import Holders
from flashckpt.restore.targets import describe, dtype_of
from flashckpt.state.optimizers import GROUPS, PARAMS, STATE, Name, OptimizerState
from flashckpt_proto.formats.parsing import parsing
from flashckpt_proto.formats.tree import Branch, KeyPath, dotted

if TYPE_CHECKING:
    from flashckpt.restore.plan import Plan

# State that always has its parameter's shape. Other state, such as Adafactor's factors, need not.
_ELEMENTWISE = {"exp_avg", "max_exp_avg_sq", "momentum_buffer", "square_avg", "acc_delta", "exp_inf", "sum"}


def plan_optimizer(plan: "Plan", content: OptimizerState, holders: Holders, path: KeyPath) -> None:
    saved = plan.saved
    top = saved.children(holders)
    if STATE not in top or GROUPS not in top:
        return plan.targets.refuse(path, describe(holders), "an optimizer")
    groups = list(saved.children(top[GROUPS]).values())
    first = top[GROUPS][0][1]
    if len(first.children if isinstance(first, Branch) else groups) != len(content.groups):
        return plan.targets.refuse((*path, GROUPS), f"{len(groups)} groups", str(len(content.groups)))
    stored, states, settings = saved.children(top[STATE]), {}, []
    local, current = set(map(id, content.local_parameters())), content.states()
    for number, (parameters, live) in enumerate(zip(content.groups, content.settings())):
        where, group = (*path, GROUPS, number), saved.children(groups[number])
        plan.claimed.add(where)
        settings.append(
            {
                key: plan.match(live.get(key), found, (*where, key), loose=True)  # type: ignore[arg-type]
                for key, found in group.items()
                if key != PARAMS
            }
        )
        names, own = _saved_names(
            plan, [content.names[id(p)] for p in parameters], group.get(PARAMS, []), where
        )
        for parameter, name in zip(parameters, names):
            found = stored.get(name, []) if name is not None else []
            if name in own and not _is_partial(top[STATE]) and found and found[0][0] is not saved.holdings[0]:
                continue  # this rank had the parameter, and no state for it
            if found and id(parameter) in local and name is not None:
                entry = _Entry(plan, parameter, settings[-1])
                states[id(parameter)] = entry.rebuild(current.get(id(parameter)), found, (*path, STATE, name))
    live_extras = content.extras()
    extras = {
        key: plan.match(live_extras.get(key), found, (*path, key), loose=True)  # type: ignore[arg-type]
        for key, found in top.items()
        if key not in (STATE, GROUPS) and content.packed is not None
    }
    plan.actions.append(partial(content.load, states, settings, {**live_extras, **extras}))  # type: ignore[arg-type,dict-item]


def _is_partial(state: Holders) -> bool:
    node = state[0][1]
    return isinstance(node, Branch) and bool(node.notes and node.notes.get("partial"))


def _saved_names(
    plan: "Plan", names: list[Name], holders: Holders, where: KeyPath
) -> tuple[list[Name | None], set[Name]]:
    """What the checkpoint calls each parameter of a group, and which names were in this rank's own group."""
    saved, path = plan.saved, (*where, PARAMS)
    with parsing(dotted(path)):
        lists = [list(saved.decode(part, number, path)) for part, number in saved.versions(holders)] or [[]]
        known = {name for found in lists for name in found}
    own = set(lists[0]) if saved.is_own(holders) else set()
    if not own.issuperset(names):
        saved.need_everyone()
    # Where either side has no names, because its modules were not in the state, position is all there is.
    if len(lists[0]) == len(names) and (own or len(lists) == 1):
        names = [old if int in (type(old), type(new)) else new for old, new in zip(lists[0], names)]
    elif int in map(type, (*names, *lists[0])) and len(lists[0]) != len(names):
        plan.targets.refuse(
            path, f"{len(lists[0])} parameters, some known only by position,", str(len(names))
        )
    for name in names:
        if name not in known:
            plan.miss((*path, name))
    return [name if name in known else None for name in names], own


class _Entry:
    """One parameter's state."""

    def __init__(self, plan: "Plan", parameter: torch.Tensor, settings: dict[Any, Any]) -> None:
        self._plan, self._parameter = plan, parameter
        self._step_on_device = settings.get("capturable") or settings.get("fused")

    def rebuild(self, current: Any, holders: Holders, path: KeyPath) -> Any:
        node = holders[0][1]
        if (
            not isinstance(node, Branch)
            or node.kind != "dict"
            or not all(type(k) is str for k in node.children)
        ):
            return self._plan.take(holders, path, self._parameter.device)
        children = self._plan.saved.children(holders)
        current = current if isinstance(current, dict) else {}
        return {key: self._item(current.get(key), children[key], (*path, key)) for key in node.children}

    def _item(self, current: Any, holders: Holders, path: KeyPath) -> Any:
        (holding, node), parameter = holders[0], self._parameter
        if path[-1] == "step":
            return self._plan.take(holders, path, parameter.device if self._step_on_device else None)
        if isinstance(node, int) and node >= 0 and holding.schema.tensors[node].form == "tensor":
            kind = holding.schema.tensors[node]
            # Filling the state that is there keeps the memory flat, and a captured graph's addresses.
            if isinstance(current, torch.Tensor) and (current.shape, current.dtype) == (
                kind.shape,
                dtype_of(kind),
            ):
                return self._plan.match(current, holders, path)
            if kind.shape == parameter.shape or (
                path[-1] in _ELEMENTWISE and kind.dtype.startswith(("f", "bf"))
            ):
                return self._plan.match(
                    torch.empty_like(parameter.detach(), dtype=dtype_of(kind)), holders, path
                )
        return self._plan.take(holders, path, parameter.device)
