"""A schema is what a rank's state looks like, apart from which boxes of it the rank holds.

The ranks of one parallel layout mostly share one schema, so readers parse it once for all of them.
"""

import json
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashckpt_proto.caching import cached_property
from flashckpt_proto.formats import tree

VERSION = 2  # of what a schema and its plain values may hold. An agent stores any version.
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


class TensorHint(NamedTuple):
    """What a restore needs, beyond the type and the bytes, to make a tensor anew as it was."""

    order: tuple[int, ...] | None = None  # its dimensions from the outermost in memory, if not in row order
    on_accelerator: bool = False
    sharded_dims: tuple[int | None, ...] | None = None  # of a DTensor, for each dimension of its mesh
    wrapper: str | None = None  # a plain value in hex, which describes the subclass around its bytes
    requires_grad: bool = False  # although it is no parameter


NO_HINT = TensorHint()


@dataclass(frozen=True, eq=False)
class Schema:
    """A state's tree, the types of its tensors, and the number of its plain values."""

    root: tree.Branch
    tensors: list[TensorType]
    aliases: dict[int, int]  # tied tensors: the number of the one whose pieces hold the bytes
    values: int
    hints: dict[int, TensorHint] = field(default_factory=dict)  # by the tensor's number
    version: int = VERSION
    buffers: tuple[int, ...] = ()  # the numbers of the tensors that modules hold beside their parameters
    omitted: tuple[int, ...] = ()  # those of the frozen weights of which the rank has only fingerprints
    attachments: tuple[str, ...] = ()  # the names of the last plain values, which are not in the tree

    def attachment(self, name: str) -> int:
        """Returns the number of the plain value that holds an attachment."""
        return self.values - len(self.attachments) + self.attachments.index(name)

    @cached_property
    def types(self) -> tuple[list[TensorType], NDArray[np.intp]]:
        """The few types that a decoded schema's tensors share, and each tensor's number among them."""
        identities = np.fromiter(map(id, self.tensors), np.uint64, len(self.tensors))
        _, firsts, numbers = np.unique(identities, return_index=True, return_inverse=True)
        return [self.tensors[first] for first in firsts.tolist()], numbers

    def encode(self) -> bytes:
        types: dict[TensorType, int] = {}
        numbers = [types.setdefault(tensor, len(types)) for tensor in self.tensors]
        hinted: dict[TensorHint, list[int]] = {}
        for number, hint in self.hints.items():
            hinted.setdefault(hint, []).append(number)
        document = {
            "version": self.version,
            "hints": list(hinted.items()),
            "tree": tree.to_json(self.root),
            "types": list(types),
            "tensors": numbers,
            "aliases": list(self.aliases.items()),
            "values": self.values,
            **{key: items for key in ("buffers", "omitted", "attachments") if (items := getattr(self, key))},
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
        values, version = document["values"], document.get("version", 1)
        if type(values) is not int or type(version) is not int:
            raise ValueError("the version or the number of values is malformed")
        hints: dict[int, TensorHint] = {}
        for fields, numbers in document.get("hints", ()) if version <= VERSION else ():
            hint = _tensor_hint({len(tensors[number].shape) for number in numbers}, *fields)
            hints.update(dict.fromkeys(numbers, hint))
        root = tree.from_json(document["tree"], len(tensors), values)
        buffers, omitted = (tuple(map(int, document.get(key, ()))) for key in ("buffers", "omitted"))
        if len(attached := tuple(map(str.__str__, document.get("attachments", ())))) > values:
            raise ValueError("it has more attachments than values")
        return cls(root, tensors, aliases, values, hints, version, buffers, omitted, attached)


def _tensor_hint(
    ndims: set[int], order: Any, on_accelerator: Any, dims: Any, wrapper: Any, requires_grad: Any
) -> TensorHint:
    """Checks one hint against the numbers of dimensions of the tensors that have it."""
    numbers = [*(order or ()), *(dim for dim in dims or () if dim is not None)]
    if not all(type(dim) is int and 0 <= dim < min(ndims) for dim in numbers):
        raise ValueError("a hint names a dimension that its tensor lacks")
    if order is not None and (ndims != {len(order)} or len(set(order)) < len(order)):
        raise ValueError("a tensor's order of dimensions is malformed")
    return TensorHint(
        None if order is None else tuple(order),
        bool(on_accelerator),
        None if dims is None else tuple(dims),
        None if wrapper is None else str.__str__(wrapper),
        bool(requires_grad),
    )


def _tensor_type(dtype: Any, shape: Any, form: Any, group: Any, trained: Any) -> TensorType:
    if dtype not in ITEM_SIZES or form not in FORMS or len(shape) > MAX_DIMENSIONS:
        raise ValueError("a tensor's dtype, form or rank is unknown")
    if not all(type(n) is int and n >= 0 for n in shape) or math.prod(n or 1 for n in shape) >= 1 << 56:
        raise ValueError("a tensor's shape is out of range")
    if group is not None:
        lowest, size = group
        group = (int(lowest), int(size))
    return TensorType(dtype, tuple(shape), form, group, bool(trained))
