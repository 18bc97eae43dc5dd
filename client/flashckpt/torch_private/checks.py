"""Checks that torch still has the private names that are used here."""

import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from typing import Any

import torch

TORCH = "torch 2.9 to 2.13"


def missing_name(name: str, works_with: str = TORCH) -> ImportError:
    """Returns the error for a private name that the installed library lacks."""
    return ImportError(
        f"flashckpt needs {name}, which this installation lacks (it has torch {torch.__version__}). "
        f"flashckpt works with {works_with}."
    )


def require(owner: Any, *names: str, works_with: str = TORCH) -> None:
    """Raises ImportError unless `owner`, a module, a class or an instance, has all the attributes."""
    for name in names:
        if not hasattr(owner, name):
            label = getattr(owner, "__name__", type(owner).__name__)
            raise missing_name(f"{label}.{name}", works_with)


def require_used_by(function: Any, name: str) -> None:
    """Raises ImportError unless the code of `function` uses the attribute.

    This is the check for a mark that only some objects have, where `hasattr` could not tell a renamed mark
    from an absent one.
    """
    if name not in function.__code__.co_names:
        raise missing_name(f"the attribute {name} of {function.__qualname__}")


class LazyClass:
    """A class that is slow to import. A process that has not imported it can have no instance of it."""

    def __init__(self, module: str, name: str, *, works_with: str = TORCH) -> None:
        self.module, self.name, self._works_with = module, name, works_with
        self._found: tuple[type, ...] = ()
        # A module that has moved would look like one that is not imported, so its file is looked for now.
        if module.startswith("torch.") and not _torch_has_module(module):
            raise missing_name(module)

    def if_imported(self) -> tuple[type, ...]:
        """Returns the class in a tuple for `isinstance`, or an empty tuple if it has not been imported."""
        if not self._found and (module := sys.modules.get(self.module)):
            require(module, self.name, works_with=self._works_with)
            self._found = (getattr(module, self.name),)
        return self._found


def _torch_has_module(module: str) -> bool:
    """Looks for a submodule of torch without importing it or its parents."""
    folders: Sequence[str] = torch.__path__
    for part in module.split(".")[1:]:
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return False
        folders = spec.submodule_search_locations or []
    return True
