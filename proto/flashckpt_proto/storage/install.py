"""Describes a process's Python install, so that another process can be started from the same one."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass

# An interpreter from an environment module needs these to start, and a `credential_process` is found by PATH.
_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE")


@dataclass(frozen=True)
class Install:
    """An interpreter, the folders that it imports from, and the variables that belong to it."""

    executable: str
    path: list[str]
    variables: dict[str, str]

    @classmethod
    def of_this_process(cls) -> "Install":
        path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
        return cls(sys.executable or "", path, variables)

    @classmethod
    def decode(cls, text: str) -> "Install | None":
        """Returns None if the text is no install. Fields that a later version may add are ignored."""
        try:
            fields = json.loads(text)
            return cls(fields["executable"], fields["path"], fields["variables"])
        except (ValueError, TypeError, KeyError):
            return None

    def encode(self) -> str:
        return json.dumps(asdict(self))

    def over(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Returns `environment` with this install's variables in place of its own."""
        return {k: v for k, v in environment.items() if k not in _VARIABLES} | self.variables
