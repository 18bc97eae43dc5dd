"""The small file whose presence commits a save. It names no file: all names follow from the save's id."""

import codecs
import json
import math
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields

import xxhash

from flashckpt_proto.findings import UNSCANNED, Finding
from flashckpt_proto.formats.index import MAX_WORLD_SIZE
from flashckpt_proto.formats.parsing import VERSION, check_version, parsing
from flashckpt_proto.saves import SaveId

MAX_BYTES = 64 << 10
FROZEN_VERSION = 2  # of a save with frozen files or omitted weights, which the first release must not read


@dataclass(frozen=True)
class Manifest:
    """The facts of one committed save. It is stored as one line of JSON with a checksum."""

    run_id: str
    attempt: int
    sequence: int
    step: int
    world_size: int
    rescued: bool
    time: float  # of the last seal, in seconds since the epoch
    nbytes: int  # of the data files
    metadata_checksum: str  # of `.metadata`
    finding: Finding = UNSCANNED  # the file has it only if the save was scanned
    metrics: tuple[tuple[str, float | None], ...] = ()  # by name; None stands for a NaN or an infinity
    version: int = VERSION

    @property
    def id(self) -> SaveId:
        return SaveId(self.attempt, self.sequence)

    def encode(self) -> bytes:
        stored = {name: value for name, value in asdict(self).items() if value not in (UNSCANNED, ())}
        return _dump({"format": "flashckpt", "version": VERSION, **stored})

    @classmethod
    def decode(cls, name: str, data: bytes) -> "Manifest":
        """Parses and verifies a manifest. A DamagedError calls the file `name`."""
        with parsing(name):
            document = json.loads(data)
            check_version(name, document["version"], FROZEN_VERSION)
            del document["checksum"]
            # Git, an editor or a transfer in text mode may have changed the line's end, or added a mark.
            if _dump(document) == data + b"\n":
                raise ValueError("it has lost the newline at its end, and is whole otherwise. Append one")
            if _dump(document) != data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n"):
                raise ValueError("it fails its checksum")
            document["finding"] = Finding.from_json(document.get("finding", UNSCANNED))
            pairs = document.get("metrics", ())
            document["metrics"] = stored_metrics(
                {str.__str__(key): math.nan if n is None else float(n) for key, n in pairs}
            )
            for field in fields(cls):
                if field.default is MISSING and type(document[field.name]) is not field.type:
                    raise ValueError(f"its {field.name} has the wrong type")
            if not 0 < document["world_size"] <= MAX_WORLD_SIZE or not 0 <= document["time"] < 1e11:
                raise ValueError("its world size or time is out of range")
            return cls(**{field.name: document[field.name] for field in fields(cls)})


def stored_metrics(metrics: Mapping[str, float]) -> tuple[tuple[str, float | None], ...]:
    return tuple((name, value if math.isfinite(value) else None) for name, value in sorted(metrics.items()))


def _dump(document: dict[str, object]) -> bytes:
    checksum = xxhash.xxh3_64_hexdigest(json.dumps(document).encode())
    return json.dumps({**document, "checksum": checksum}).encode() + b"\n"
