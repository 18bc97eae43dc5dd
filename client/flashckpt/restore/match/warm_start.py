"""The `rename=`, `skip=` and `cast=` of a restore, for a state that is not quite the saved one."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from flashckpt import options
from flashckpt_proto.errors import UsageError

Rename = Mapping[str, str] | Callable[[str], str] | None
Skip = str | Iterable[str] | None


class WarmStart(NamedTuple):
    """The checked arguments. All keys are dotted paths from the top of the state."""

    rename: Rename = None
    skip: tuple[str, ...] = ()
    cast: bool = False

    @classmethod
    def of(cls, rename: Any, skip: Any, cast: Any, *, has_state: bool) -> "WarmStart":
        if isinstance(rename, Mapping) and all(type(text) is str for pair in rename.items() for text in pair):
            rename = {old.rstrip("."): new.rstrip(".") for old, new in rename.items()} or None
        elif not (rename is None or callable(rename)):
            raise UsageError(
                f"rename must be a dict of prefixes or a function of the key, not {rename!r:.200}."
            )
        patterns = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
        if skip is not None and not all(type(pattern) is str for pattern in patterns):
            raise UsageError(f"skip must be patterns of keys, such as ['head.*'], not {skip!r:.200}.")
        checked = cls(rename, () if skip is None else patterns, options.switch("cast", cast))
        if not has_state and (checked.skip or checked.cast):
            raise UsageError("skip and cast are about the live state, so they need one.")
        return checked

    def patterns_for(self, key: str) -> list[str]:
        """Returns the patterns of `skip` that match a key, or a part of the state above it."""
        return [
            each for each in self.skip if fnmatchcase(key, each) or fnmatchcase(key, f"{each.rstrip('.')}.*")
        ]

    def new_name(self, key: str) -> tuple[str, str | None]:
        """Returns a saved key's live name, and the prefix that gave it, if one did. The longest counts."""
        if callable(self.rename):
            if type(name := self.rename(key)) is not str:
                raise UsageError(f"rename must return a key, and gave {name!r:.200} for {key!r}.")
            return name, None
        fitting = [old for old in self.rename or () if not old or f"{key}.".startswith(f"{old}.")]
        if not (self.rename and fitting):
            return key, None
        old = max(fitting, key=len)
        return ".".join(filter(None, (self.rename[old], key[len(old) + bool(old) :]))), old


AS_SAVED = WarmStart()
