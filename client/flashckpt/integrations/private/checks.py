"""Checks that a framework still has the private names that flashckpt uses.

A renamed private name often causes no error by itself: an override is just never called, and an assignment
makes a new attribute that nobody reads. The job would then run without saves, or resume at the wrong place.
"""

import inspect
import pkgutil
from collections.abc import Iterable
from typing import NamedTuple

from flashckpt.torch_private.checks import missing_name, require


class ClassNames(NamedTuple):
    """The names that flashckpt needs of one class of a framework."""

    path: str  # "module:Class"
    methods: tuple[str, ...] = ()  # and properties
    fields: tuple[str, ...] = ()  # attributes that only its instances have


def check_names(classes: Iterable[ClassNames], supported: str, installed: str) -> None:
    """Raises ImportError unless all the classes exist and have their names.

    The message says which versions are `supported` ("Lightning 2.6"), and which is `installed` ("2.7.0").
    """
    works_with = f"{supported}, and version {installed} is installed"
    for names in classes:
        try:
            owner = pkgutil.resolve_name(names.path)
        except (ImportError, AttributeError) as error:
            raise missing_name(names.path.replace(":", "."), works_with) from error
        require(owner, *names.methods, works_with=works_with)
        used = _attributes_used_by(owner)
        for field in names.fields:
            if field not in used:
                raise missing_name(f"{owner.__name__}.{field}", works_with)


def _attributes_used_by(owner: type) -> set[str]:
    """Returns the attribute names in the code of the class's methods. No instance exists yet to be asked."""
    used: set[str] = set()
    for base in owner.__mro__:
        for member in vars(base).values():
            if inspect.isfunction(member) and inspect.isfunction(method := inspect.unwrap(member)):
                used.update(method.__code__.co_names)
    return used
