"""`flashckpt inspect`: the keys, dtypes and shapes of one save, from its indexes alone."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from flashckpt.cli import ls, output
from flashckpt.cli.listing import read_catalog
from flashckpt.cli.output import Exit, counted
from flashckpt_proto.errors import UsageError
from flashckpt_proto.formats import tree
from flashckpt_proto.formats.folder import read_index
from flashckpt_proto.formats.manifest import Manifest
from flashckpt_proto.formats.schema import Schema, TensorType
from flashckpt_proto.sizes import show_size
from flashckpt_proto.storage import Folder


class Item(NamedTuple):
    """One key of a save, with its type if it is a tensor."""

    path: tree.KeyPath
    tensor: TensorType | None  # None: a plain value
    tied_to: str | None
    is_omitted: bool  # only its fingerprint is there


def report(path: str, step: int | None, key: str, as_json: bool) -> Exit:
    """Prints one save's keys, or those below `key`."""
    folder, manifest = read_catalog(path).choose(step)
    items = _select(_ranks_by_item(folder, manifest), key.rstrip("."))
    if as_json:
        head = {"step": manifest.step, "path": folder.location, "rescued": manifest.rescued}
        keys = [_document(item, ranks) for item, ranks in items.items()]
        output.show_json({**head, **ls.facts(manifest), "keys": keys})
        return Exit.OK
    title = (
        f"{folder.location}: step {manifest.step}, {counted(manifest.world_size, 'rank')}, "
        f"{show_size(manifest.nbytes)}, saved {output.local_time(manifest.time)}"
    )
    rows = [_row(item, ranks) for item, ranks in items.items()]
    output.show(
        output.line(title),
        output.line(),
        *output.table(["KEY", "DTYPE", "SHAPE", ">SIZE", "HELD"], rows),
        output.line(),
        *output.table(["TOTAL OF", ">TENSORS", ">ELEMENTS", ">SIZE", ">VALUES"], _totals(list(items))),
    )
    return Exit.OK


def _ranks_by_item(folder: Folder, manifest: Manifest) -> dict[Item, list[int]]:
    """Returns each item with the ranks that have it. It keeps one index in memory at a time."""
    schemas: dict[int, tuple[Schema, list[int]]] = {}
    for rank in range(manifest.world_size):
        index = read_index(folder, manifest.run_id, manifest.id, rank)
        if index.schema_digest not in schemas:
            schemas[index.schema_digest] = index.parse_schema(), []
        schemas[index.schema_digest][1].append(rank)
    ranks_by_item: dict[Item, list[int]] = {}
    for schema, ranks in schemas.values():
        for item in _items(schema):
            ranks_by_item[item] = sorted(ranks_by_item[item] + ranks) if item in ranks_by_item else ranks
    return ranks_by_item


def _items(schema: Schema) -> Iterator[Item]:
    leaves = list(tree.leaves(schema.root))
    paths, omitted = {number: path for path, number in leaves}, set(schema.omitted)
    for path, number in leaves:
        original = schema.aliases.get(number)
        tied_to = tree.dotted(paths[original]) if original in paths else None
        yield Item(path, schema.tensors[number] if number >= 0 else None, tied_to, number in omitted)


def _select(items: dict[Item, list[int]], key: str) -> dict[Item, list[int]]:
    if not key:
        return items
    chosen = {
        item: ranks for item, ranks in items.items() if f"{tree.dotted(item.path)}.".startswith(f"{key}.")
    }
    if not chosen:
        tops = list(dict.fromkeys(str(item.path[0]) for item in items))
        raise UsageError(f"This save has no key {key!r}. Its keys start with: {', '.join(tops[:20])}.")
    return chosen


def _document(item: Item, ranks: list[int]) -> dict[str, object]:
    document: dict[str, object] = {"key": tree.dotted(item.path), "kind": "value", "ranks": _ranges(ranks)}
    if tensor := item.tensor:
        document |= {"kind": "tensor", "dtype": tensor.dtype, "shape": tensor.shape, "bytes": tensor.nbytes}
        document |= {"per_rank": tensor.group is None, "tied_to": item.tied_to, "omitted": item.is_omitted}
    return document


def _row(item: Item, ranks: list[int]) -> list[object]:
    key, tensor = tree.dotted(item.path), item.tensor
    if item.is_omitted:
        held = "omitted"
    elif item.tied_to is not None:
        held = f"tied to {item.tied_to}"
    elif len(ranks) == 1:
        held = f"by rank {ranks[0]}"
    else:
        held = f"{'once across' if tensor and tensor.group else 'by each of'} ranks {_ranges(ranks)}"
    if tensor is None:
        return [key, "value", None, None, held]
    return [key, tensor.dtype, list(tensor.shape), show_size(tensor.nbytes), held]


def _totals(items: list[Item]) -> list[list[object]]:
    """Returns the sizes by top-level key, counting one copy of each tensor."""
    tops: dict[tree.Key, dict[tree.KeyPath, TensorType | None]] = {}
    for item in items:
        if item.tied_to is None:
            tops.setdefault(item.path[0], {}).setdefault(item.path, item.tensor)
    rows: list[list[object]] = []
    for top, leaves in tops.items():
        tensors = [tensor for tensor in leaves.values() if tensor]
        elements, nbytes = sum(math.prod(t.shape) for t in tensors), sum(t.nbytes for t in tensors)
        rows.append([top, len(tensors), f"{elements:,}", show_size(nbytes), len(leaves) - len(tensors)])
    return (
        rows
        if len(rows) <= 20
        else [["all", *_totals([i._replace(path=(0, *i.path)) for i in items])[0][1:]]]
    )


def _ranges(ranks: list[int]) -> str:
    """Returns the ranks in the form `0-3,8`."""
    firsts = [rank for before, rank in zip([-2, *ranks], ranks) if rank != before + 1]
    lasts = [rank for rank, after in zip(ranks, [*ranks[1:], -2]) if after != rank + 1]
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts))
