"""Names a class in a save, and finds it again among those that the program has defined.

Nothing is imported for a checkpoint unless pickle is allowed, because an import runs code.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

_MAIN = {"__mp_main__": "__main__"}  # a spawned process has another name for the script


def name_of(kind: type) -> str:
    """Returns the name that a save has for a class, as `module:Outer.Inner`."""
    return f"{_MAIN.get(kind.__module__, kind.__module__)}:{kind.__qualname__}"


class ClassFinder:
    """Finds the classes that one restore needs.

    Attributes:
        live: the classes that the live state has, by `name_of`. They come first. One of them also stands in
            for a class that is not found, if it alone has that bare name: the class may have moved.
        unknown: the names that were not found.
    """

    def __init__(self, *, may_import: bool = False) -> None:
        self.live: dict[str, type] = {}
        self.unknown: list[str] = []
        self._may_import = may_import
        self._found: dict[tuple[str, object], type | None] = {}

    def find(self, name: str, accepts: Callable[[type], bool]) -> Any:
        """Returns the class of this name if `accepts` it, or else notes the name and returns None."""
        module, _, qualified = name.partition(":")
        if (kind := self.live.get(name)) and accepts(kind):
            return kind
        if (name, accepts) not in self._found:
            found = next(filter(accepts, self._candidates(module, qualified)), None)
            self._found[name, accepts] = found
            if found is None and (shown := name.replace(":", ".")) not in self.unknown:
                self.unknown.append(shown)
        return self._found[name, accepts]

    def _candidates(self, module: str, qualified: str) -> Iterator[type]:
        if self._may_import and module not in sys.modules:
            with suppress(ImportError):
                importlib.import_module(module)
        found: Any = sys.modules.get(module)
        for part in qualified.split("."):  # `getattr` could make a lazy module import something
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, type):
            yield found
        # It may be defined inside a function, which makes it anew at each call. The last one counts.
        named = [kind for kind in _all_classes() if kind.__qualname__ == qualified]
        yield from (kind for kind in reversed(named) if name_of(kind) == f"{module}:{qualified}")
        moved = [kind for kind in self.live.values() if kind.__name__ == qualified.rpartition(".")[2]]
        if len(moved) == 1:
            yield moved[0]


class NoClasses(ClassFinder):
    """Finds no class, so that a value comes back as plain data."""

    def find(self, name: str, accepts: Callable[[type], bool]) -> Any:
        return None


def _all_classes() -> list[type]:
    found: list[type] = [object]
    seen: set[int] = set()
    for kind in found:
        subclasses: list[type] = type.__subclasses__(kind)
        new = [subclass for subclass in subclasses if id(subclass) not in seen]
        seen.update(map(id, new))
        found += new
    return found
