"""Parses a peer port's address as people write it."""

import re
from typing import NamedTuple

from flashckpt_proto.errors import UsageError

VARIABLE = "FLASHCKPT_PEER_ADDRESS"
_FORMS = re.compile(
    r"(?:\[(?P<bracketed>[^\]\s]+)\]|(?P<plain>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?"
    r"|(?P<bare>[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*)"
)


class Address(NamedTuple):
    """A host and a port."""

    host: str
    port: int  # 0: any that is free

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _FORMS.fullmatch(text.strip()) if len(text) < 300 else None
        if not match or int(match["port"] or 0) > 65535 or (match["plain"] or "").isdecimal():
            raise UsageError(
                f"{VARIABLE} must be HOST or HOST:PORT, like 10.0.0.7 or [fd00::7]:29600, not {text[:80]!r}."
            )
        return cls(match["bracketed"] or match["plain"] or match["bare"], int(match["port"] or 0))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
