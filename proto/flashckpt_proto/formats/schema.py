"""A schema is what a rank's state looks like, apart from which boxes of it the rank holds.

The ranks of one parallel layout mostly share one schema, so readers parse it once for all of them.
"""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashckpt_proto.formats import tree

SMALL_BYTES = 64 << 10  # values below this always stay per rank
MAX_DIMENSIONS = 32
FORMS = ("tensor", "parameter", "numpy")
ITEM_SIZES = {
    name: size
    for size, names in {
        1: "bool uint8 int8 float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz float8_e8m0fnu "
        "float4_e2m1fn_x2",
        2: "int16 uint16 float16 bfloat16",
        4: "int32 uint32 float32 complex32",
        8: "int64 uint64 float64 complex64",
        16: "complex128",
    }.items()
    for name in names.split()
}

Group = tuple[int, int]  # the lowest rank and the number of ranks
NOBODY: Group = (0, 0)  # said by a rank that has a tensor's key but is outside its mesh


class TensorType(NamedTuple):
    """The dtype and shape of a saved tensor, and how the ranks share it."""

    dtype: str
    shape: tuple[int, ...]  # global
    form: str
    group: Group | None  # the ranks that hold one copy between them; None: this rank's own
    trained: bool  # a parameter or optimizer state

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]


@dataclass(frozen=True, eq=False)
class Schema:
    """A state's tree, the types of its tensors, and the number of its plain values."""

    root: tree.Branch
    tensors: list[TensorType]
    aliases: dict[int, int]  # tied tensors: the number of the one whose pieces hold the bytes
    values: int

    @cached_property
    def types(self) -> tuple[list[TensorType], NDArray[np.intp]]:
        """The few types that a decoded schema's tensors share, and each tensor's number among them."""
        identities = np.fromiter(map(id, self.tensors), np.uint64, len(self.tensors))
        _, firsts, numbers = np.unique(identities, return_index=True, return_inverse=True)
        return [self.tensors[first] for first in firsts.tolist()], numbers

    def encode(self) -> bytes:
        types: dict[TensorType, int] = {}
        numbers = [types.setdefault(tensor, len(types)) for tensor in self.tensors]
        document = {
            "tree": tree.to_json(self.root),
            "types": list(types),
            "tensors": numbers,
            "aliases": list(self.aliases.items()),
            "values": self.values,
        }
        return json.dumps(document, separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Schema":
        """Parses and checks a schema. It raises one of `parsing.MALFORMED`."""
        document = json.loads(data)
        types = [_tensor_type(*fields) for fields in document["types"]]
        tensors = [types[number] for number in document["tensors"]]
        aliases = dict(document["aliases"])
        for alias, original in aliases.items():
            if (
                not 0 <= original < alias
                or original in aliases
                or tensors[alias][:2] != tensors[original][:2]
            ):
                raise ValueError("a tied tensor does not match its original")
        values = document["values"]
        if type(values) is not int:
            raise ValueError("the number of values is malformed")
        return cls(tree.from_json(document["tree"], len(tensors), values), tensors, aliases, values)


def _tensor_type(dtype: Any, shape: Any, form: Any, group: Any, trained: Any) -> TensorType:
    if dtype not in ITEM_SIZES or form not in FORMS or len(shape) > MAX_DIMENSIONS:
        raise ValueError("a tensor's dtype, form or rank is unknown")
    if not all(type(n) is int and n >= 0 for n in shape) or math.prod(n or 1 for n in shape) >= 1 << 56:
        raise ValueError("a tensor's shape is out of range")
    if group is not None:
        lowest, size = group
        group = (int(lowest), int(size))
    return TensorType(dtype, tuple(shape), form, group, bool(trained))
