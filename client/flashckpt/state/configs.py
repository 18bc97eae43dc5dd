"""Converts enums, dataclasses, named tuples and OmegaConf's configs to plain data, and back.

The way back calls none of the class's own code: an instance is made empty and given its fields, as pickle
does. If the program lacks the class, the plain data stands in for it, and the `ClassFinder` notes that.
"""

import argparse
import dataclasses
import enum
import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from flashckpt.state.classes import ClassFinder, name_of
from flashckpt.state.containers import MAPPINGS, SCALARS
from flashckpt.torch_private import omegaconf as omegaconf_private

TAGS = ("enum", "dataclass", "namedtuple", "omegaconf")
NAMESPACES = (argparse.Namespace, SimpleNamespace)
_OWN_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__del__")
_MAX_VISITED = 10_000


def describe(value: Any) -> tuple[str, Any] | None:
    """Returns the tag and the body of such a value, or None if it is of another kind."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return "enum", [name_of(kind), value.value if isinstance(value, enum.Flag) else value.name]
    if _is_plain_dataclass(kind):
        return "dataclass", [name_of(kind), fields_of(value)]
    if _is_named_tuple(kind) and not getattr(value, "__dict__", None):
        return "namedtuple", [name_of(kind), dict(zip(value._fields, value))]
    if is_omegaconf(value):
        library = sys.modules["omegaconf"].OmegaConf
        flags = [bool(library.is_struct(value)), bool(library.is_readonly(value))]
        schema = _schema_of(value)
        return "omegaconf", [omegaconf_container(value), flags, schema and name_of(schema)]
    return None


def rebuild(tag: str, body: Any, classes: ClassFinder) -> Any:
    """Returns the value that `describe` gave this tag and body for."""
    if tag == "omegaconf":
        data, flags, schema = body
        return _rebuild_omegaconf(data, flags, schema, classes)
    name, data = str.__str__(body[0]), body[1]
    if tag == "enum":
        kind = classes.find(name, _is_enum)
        if kind and issubclass(kind, enum.Flag):
            return kind(int(data))
        if kind and data not in kind.__members__:
            classes.unknown.append(f"{kind.__name__}.{data}")
        return kind.__members__.get(data, data) if kind else data
    if tag == "namedtuple":
        kind = classes.find(name, _is_named_tuple)
        if kind and set(data) <= set(kind._fields) <= {*data, *kind._field_defaults}:
            return tuple.__new__(kind, map((kind._field_defaults | data).get, kind._fields))
        if kind:
            classes.unknown.append(f"{kind.__name__} with the fields {', '.join(data)}")
        return tuple(data.values())
    if (kind := classes.find(name, _is_plain_dataclass)) is None:
        return data
    made = object.__new__(kind)
    for key, item in data.items():
        set_field(made, key, item)
    return made


def is_record(value: Any) -> bool:
    """Returns whether it is a namespace or a dataclass, whose contents `fields_of` gives."""
    kind = type(value)
    return kind in NAMESPACES or (dataclasses.is_dataclass(kind) and not isinstance(value, dict | list))


def fields_of(record: Any) -> dict[str, Any]:
    """Returns the attributes that a record has, including those in slots."""
    own = getattr(record, "__dict__", {})
    return {**{name: getattr(record, name) for name in _slots(type(record)) if hasattr(record, name)}, **own}


def set_field(record: Any, name: str, value: Any) -> None:
    """Sets an attribute without running the class's `__setattr__` or a property."""
    if name in _slots(type(record)):
        object.__setattr__(record, name, value)
    elif hasattr(record, "__dict__"):
        vars(record)[name] = value


def is_omegaconf(value: Any) -> bool:
    library = sys.modules.get("omegaconf")
    return library is not None and isinstance(value, library.DictConfig | library.ListConfig)


def omegaconf_container(config: Any) -> Any:
    """Returns a config as plain containers. Interpolations stay, unless they may point to its parents."""
    library = sys.modules["omegaconf"]
    if omegaconf_private.has_parent(config):
        with suppress(library.errors.OmegaConfBaseException):
            return library.OmegaConf.to_container(config, resolve=True)
    return library.OmegaConf.to_container(config, resolve=False)


def collect_classes(value: Any, found: dict[str, type], seen: dict[int, Any] | None = None) -> None:
    """Adds the enums, dataclasses and named tuples in a live value to `found`, by their names in a save."""
    kind, seen = type(value), {} if seen is None else seen
    if kind in SCALARS or id(value) in seen or len(seen) > _MAX_VISITED:
        return
    seen[id(value)] = value
    items: Any = ()
    if is_omegaconf(value):
        items, kind = [omegaconf_container(value)], _schema_of(value) or kind
    elif is_record(value):
        items = fields_of(value).values()
    elif kind in MAPPINGS:
        items = [*value, *value.values()]
    elif isinstance(value, list | tuple | set | frozenset):
        items = value
    if _is_enum(kind) or dataclasses.is_dataclass(kind) or _is_named_tuple(kind):
        found[name_of(kind)] = kind
    if not SCALARS.issuperset(map(type, items)):
        with suppress(RecursionError):  # its classes are then looked for by name
            for item in items:
                collect_classes(item, found, seen)


def _schema_of(config: Any) -> type | None:
    """Returns the dataclass behind a structured config."""
    kind = sys.modules["omegaconf"].OmegaConf.get_type(config)
    return kind if isinstance(kind, type) and dataclasses.is_dataclass(kind) else None


def _rebuild_omegaconf(data: Any, flags: Any, schema: Any, classes: ClassFinder) -> Any:
    if not classes.find("omegaconf:OmegaConf", callable):
        return data
    library = sys.modules["omegaconf"]
    try:
        # From a string, `create` would parse YAML.
        config = library.OmegaConf.create(
            data if type(data) is list else dict(data), flags={"allow_objects": True}
        )
    except library.errors.OmegaConfBaseException as error:
        raise ValueError(str(error)) from error
    # A schema runs its default factories, so only one that the live state has is used, and only if it fits.
    if schema in classes.live:
        with suppress(library.errors.OmegaConfBaseException):
            config = library.OmegaConf.merge(classes.live[schema], data)
    is_struct, is_readonly = flags
    library.OmegaConf.set_struct(config, is_struct or None)
    library.OmegaConf.set_readonly(config, is_readonly or None)
    return config


def _slots(kind: type) -> list[str]:
    declared = [getattr(base, "__slots__", ()) for base in kind.__mro__]
    names = [name for slots in declared for name in ([slots] if isinstance(slots, str) else slots)]
    return [name for name in names if name not in ("__dict__", "__weakref__")]


def _is_enum(kind: type) -> bool:
    return issubclass(kind, enum.Enum)


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields") and hasattr(kind, "_field_defaults")


def _is_plain_dataclass(kind: type) -> bool:
    """Returns whether it is a dataclass whose attributes are all that it has, and all that pickle takes."""
    if not dataclasses.is_dataclass(kind) or any(base.__module__ == "builtins" for base in kind.__mro__[:-1]):
        return False
    methods = [vars(base)[name] for base in kind.__mro__[:-1] for name in _OWN_PICKLING if name in vars(base)]
    return all(getattr(method, "__module__", None) == "dataclasses" for method in methods)
