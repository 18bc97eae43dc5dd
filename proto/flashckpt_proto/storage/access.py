"""Carries the trainer's object store settings to the agent's worker: the settings, not keys taken from them.

The service's own library then finds the credentials as it would in the trainer, and renews those that expire.
"""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from flashckpt_proto.errors import UsageError
from flashckpt_proto.storage.install import Install

EXTRA, PATIENCE = "FLASHCKPT_STORAGE_ENV", "FLASHCKPT_STORAGE_PATIENCE"
# Released agents decode exactly three items, so the install travels as one more variable, which they ignore.
_INSTALL = "FLASHCKPT_STORAGE_INSTALL"
_LONGEST_VARIABLE = 120_000  # bytes. They do pass it to their worker, and Linux refuses one of 128 KiB
_SETTINGS = re.compile(
    r"(AWS|BOTO|S3FS|GOOGLE|GCE|GCLOUD|GCS|GCSFS|CLOUDSDK|MSC|AZURE|OCI|AIS|FSSPEC|FLASHCKPT_STORAGE|SSL_CERT)_.*"
    r"|STORAGE_EMULATOR_HOST|NO_GCE_CHECK|HOME|XDG_CONFIG_HOME|(REQUESTS|CURL)_CA_BUNDLE"
    r"|(?i:(https?|all|no)_proxy)"
)


@dataclass(frozen=True, repr=False)
class Access:
    """The environment variables, working folder and fsspec options under which a trainer reaches a store."""

    environment: dict[str, str]
    folder: str  # which relative paths in the settings start from
    options: dict[str, Any] = field(default_factory=dict)  # of the fsspec file system
    install: Install | None = None  # a released trainer names none

    @classmethod
    def of_this_process(cls, options: dict[str, Any]) -> "Access":
        extra = _extra(os.environ)
        chosen = {name: value for name, value in os.environ.items() if _is_setting(name, extra)}
        return cls(chosen, os.getcwd(), options, Install.of_this_process())

    @classmethod
    def decode(cls, text: str) -> "Access":
        environment, folder, options = json.loads(text)
        return cls(environment, folder, options, Install.decode(environment.pop(_INSTALL, "")))

    def encode(self) -> str:
        environment = dict(self.environment)
        if self.install and len(install := self.install.encode()) <= _LONGEST_VARIABLE:
            environment[_INSTALL] = install
        try:
            return json.dumps([environment, self.folder, self.options], sort_keys=True)
        except (TypeError, ValueError):
            raise UsageError(
                "fsspec's configuration holds an object that cannot be passed to the agent. Keep it to JSON."
            ) from None

    def over(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Returns `environment` with these settings in place of its own, so that none of those is used."""
        extra = _extra(self.environment)
        return {k: v for k, v in environment.items() if not _is_setting(k, extra)} | self.environment

    @property
    def patience(self) -> float:
        """The seconds for which a request is tried again."""
        setting = self.environment.get(PATIENCE, "").strip() or "120"
        if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?", setting):
            raise UsageError(f"{PATIENCE} must be a number of seconds, not {setting!r}.")
        return float(setting)


def _extra(environment: Mapping[str, str]) -> list[str]:
    return environment.get(EXTRA, "").replace(",", " ").split()


def _is_setting(name: str, extra: list[str]) -> bool:
    return name in extra or bool(_SETTINGS.fullmatch(name))
