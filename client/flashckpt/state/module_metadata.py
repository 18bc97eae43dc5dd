"""Stores the `_metadata` of a module's state dict in the notes of its branch, and gives it back.

A module's loader reads it to tell an old checkpoint from a new one, mostly by its `version`.
"""

import json
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from flashckpt.torch_private import modules as private

VERSIONS = "versions"  # by the submodule's name
EXTRAS = "metadata"  # what else a hook has recorded for a submodule, as spectral norm's does
DEFAULT_VERSION = 1  # format 1 left it out

Metadata = dict[str, dict[str, Any]]


def to_notes(metadata: Mapping[str, Any]) -> dict[str, Any] | None:
    versions = {name: found.get("version") for name, found in metadata.items()}
    notes: dict[str, Any] = {
        VERSIONS: {name: version for name, version in versions.items() if type(version) is int},
        EXTRAS: {
            name: extras
            for name, found in metadata.items()
            if len(found) > (type(versions[name]) is int) and (extras := _extras(found))
        },
    }
    return {key: found for key, found in notes.items() if found} or None


def from_notes(notes_of_ranks: Iterable[Mapping[str, Any]]) -> Metadata:
    """Returns the metadata in these notes. Pipeline stages each have their own, and the first one's wins."""
    metadata: Metadata = OrderedDict()
    for notes in notes_of_ranks:
        versions, extras = notes.get(VERSIONS, {}), notes.get(EXTRAS, {})
        for name in (*versions, *extras):
            version = {"version": versions[name]} if name in versions else {}
            metadata.setdefault(name, {**version, **extras.get(name, {})})
    return metadata


def as_saved(live: Mapping[str, Any], saved: Metadata, *, is_complete: bool) -> Metadata:
    """Returns the metadata for a loader. If the save's is not complete, it is completed from the live one."""
    # An activation wrapper takes its name out of a state dict's keys, but not out of its metadata.
    bare = {name: private.without_activation_wrappers(name) for name in saved if name not in live}
    saved = OrderedDict((bare[name] if bare.get(name) in live else name, its) for name, its in saved.items())
    if is_complete:
        return saved
    defaults = {  # format 1 kept only the versions that are whole numbers
        name: {**found, "version": DEFAULT_VERSION} if type(found.get("version")) is int else found
        for name, found in live.items()
    }
    return OrderedDict(defaults | {name: defaults.get(name, {}) | found for name, found in saved.items()})


def differs(live: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    """Returns whether one submodule's metadata is not what it was when saved."""
    return {"version": DEFAULT_VERSION, **live} != {"version": DEFAULT_VERSION, **saved}


def _extras(found: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries besides a whole number's version, if JSON can hold them."""
    extras = {key: value for key, value in found.items() if key != "version" or type(value) is not int}
    try:
        stored: dict[str, Any] = json.loads(json.dumps(extras))
    except (TypeError, ValueError):
        return {}
    return stored if stored == extras else {}
