"""All that the stock `Module.state_dict` reads of a module tree, gathered without running it.

This runs at every save, so it works on whole columns with `map` and has no Python loop over the modules.
"""

from collections.abc import Iterable, Mapping
from itertools import chain, compress, repeat
from operator import attrgetter, contains, is_not, itemgetter, methodcaller
from typing import Any, NamedTuple

from torch import nn

from flashckpt.torch_private.checks import require
from flashckpt.torch_private.modules import SAVE_HOOKS

_TABLES = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", *SAVE_HOOKS)
_METHODS = ("state_dict", "_save_to_state_dict", "get_extra_state")
_VERSION = "_version"
require(nn.Module(), *_TABLES, *_METHODS, _VERSION)

# The hooks of torch's own wrappers. FSDP2's puts the sharded parameters back, so it does nothing while they
# are in place. The activation wrapper's renames keys. FSDP1's are taken off for a save.
_KNOWN_HOOKS = frozenset(
    {
        (
            "torch.distributed.fsdp._fully_shard._fsdp_param_group",
            "FSDPParamGroup._register_state_dict_hooks.<locals>.to_sharded_hook",
        ),
        (
            "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
            "ActivationWrapper._post_state_dict_hook",
        ),
        ("torch.distributed.fsdp._state_dict_utils", "_pre_state_dict_hook"),
        ("torch.distributed.fsdp._state_dict_utils", "_post_state_dict_hook"),
    }
)
_MAX_MODULES = 1 << 20  # A module that contains itself would be walked for ever.

_methods_of = attrgetter(*_METHODS)
_STOCK_METHODS = _methods_of(nn.Module)
# Another library may have replaced one of them on the base class before this module was imported.
_BASE_IS_STOCK = all(
    getattr(getattr(method, "__code__", None), "co_filename", None) == nn.Module.train.__code__.co_filename
    for method in _STOCK_METHODS
)
_tables_of, _children_of = itemgetter(*_TABLES), itemgetter("_modules")
_name_of_hook = attrgetter("__module__", "__qualname__")
_values = methodcaller("values")


class ModuleTables(NamedTuple):
    """A module tree in breadth-first order."""

    modules: list[nn.Module]
    classes: list[type]  # of the modules
    structure: list[Any]  # It is equal for two trees if their state dicts have the same keys and versions.
    parameters: list[Any]  # with None where a module has registered None
    buffers: list[Any]  # the persistent ones that are not None


def read_tables(root: nn.Module) -> ModuleTables | None:
    """Returns the tables of `root` and its descendants, or None if `state_dict` would run other code.

    That is so with an overridden method, extra state or an unknown hook, and for a scripted module.
    """
    try:
        return _read_tables(root)
    except (AttributeError, KeyError, TypeError):  # from a table or a hook that is not of the usual kind
        return None


def _read_tables(root: nn.Module) -> ModuleTables | None:
    modules, attributes, is_child = [], [], []
    level = [root]
    while level:
        level_attributes = list(map(vars, level))
        modules += level
        attributes += level_attributes
        if len(modules) > _MAX_MODULES:
            return None
        children = _all_values(map(_children_of, level_attributes))
        present = list(map(is_not, children, repeat(None)))
        is_child += present
        level = list(compress(children, present))

    classes = list(map(type, modules))
    versions = {kind: getattr(kind, _VERSION) for kind in set(classes)}
    if not (_BASE_IS_STOCK and all(map(_is_stock, versions))):
        return None
    if any(any(map(contains, attributes, repeat(name))) for name in (*_METHODS[:2], _VERSION)):
        return None
    child_tables, parameter_tables, buffer_tables, non_persistent, *hook_tables = zip(
        *map(_tables_of, attributes)
    )
    structure = [is_child, list(map(versions.__getitem__, classes))]
    structure += [*_keys(child_tables), *_keys(parameter_tables)]
    for tables in filter(any, hook_tables):
        hooks = list(map(_name_of_hook, _all_values(tables)))
        if not _KNOWN_HOOKS.issuperset(hooks):
            return None
        structure += [list(map(len, tables)), hooks]
    buffers = {
        (index, name): buffer
        for index, table in compress(enumerate(buffer_tables), buffer_tables)
        for name, buffer in table.items()
        if buffer is not None and name not in non_persistent[index]
    }
    structure.append(list(buffers))
    return ModuleTables(modules, classes, structure, _all_values(parameter_tables), list(buffers.values()))


def _is_stock(kind: type) -> bool:
    """Returns whether the class has torch's own methods, and finds its tables in the usual way."""
    plain_lookup = kind.__getattribute__ is object.__getattribute__  # type: ignore[comparison-overlap]
    return plain_lookup and _methods_of(kind) == _STOCK_METHODS and not hasattr(kind, "_parameters")


def _keys(tables: tuple[Mapping[str, Any], ...]) -> list[list[Any]]:
    """Returns the size of each table, and all their keys in order."""
    return [list(map(len, tables)), list(chain.from_iterable(tables))]


def _all_values(tables: Iterable[Mapping[Any, Any]]) -> list[Any]:
    return list(chain.from_iterable(map(_values, filter(None, tables))))
