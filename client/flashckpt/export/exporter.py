"""Reads a save through the one reader, as a world of one rank, and writes it out."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from flashckpt.adapters.live_state import LiveState
from flashckpt.export import safetensors
from flashckpt.export.adapter import AdapterFolder, adapter_folder
from flashckpt.export.destination import Destination, Format
from flashckpt.export.selection import Chosen, engine_key, leaves, select
from flashckpt.options import copy_threads
from flashckpt.restore.find.checkpoint_reader import CheckpointReader
from flashckpt.restore.find.parts import PartOpener
from flashckpt.restore.find.rank_groups import is_omitted
from flashckpt.restore.match.plan import Plan
from flashckpt.restore.match.targets import Targets
from flashckpt.restore.read.reading import read_all
from flashckpt.session.restorable import Candidate
from flashckpt.state.optimizers import STEP
from flashckpt.state.tensors import is_dense
from flashckpt.state.values import dtype_name
from flashckpt_proto.errors import UsageError, some_of
from flashckpt_proto.formats.manifest import Manifest
from flashckpt_proto.formats.safetensors import Entry
from flashckpt_proto.storage import Folder

Advance = Callable[[int], None]
Progress = Callable[[int], AbstractContextManager[Advance]]

_BATCH_BYTES = 64 << 20
# Narrower floats are quantized, and mean nothing without their scales.
_CASTABLE = ("float16", "bfloat16", "float32", "float64")
_BITSANDBYTES_SCALES = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", ".SCB")


@dataclass(frozen=True)
class Options:
    """The options of `flashckpt export`."""

    key: str
    dtype: str | None
    shard_bytes: int
    omit_tied: bool
    allow_pickle: bool


@dataclass
class Summary:
    """What an export has written."""

    tensors: int = 0
    nbytes: int = 0
    warnings: list[str] = field(default_factory=list)


def export(
    folder: Folder, manifest: Manifest, out: Destination, options: Options, progress: Progress
) -> Summary:
    """Writes one save out. It never falls back to an older one: damage is an error."""
    candidate = Candidate(manifest.id, manifest.step, manifest.world_size, folder="", run_id=manifest.run_id)
    on_disk = PartOpener(candidate, folder, {})  # no part of it comes from memory
    saved = CheckpointReader(on_disk, rank=0, world_size=1, everyone=True, allow_pickle=options.allow_pickle)
    return _Exporter(saved, options).write(out, {"step": str(manifest.step)}, progress)


class _Exporter:
    """Reads, casts and writes the chosen part of one save."""

    def __init__(self, saved: CheckpointReader, options: Options) -> None:
        self._saved, self._options = saved, options
        self._chosen = select(saved, options.key)
        self._leaves = [leaf for chosen in self._chosen for leaf in leaves(saved, chosen)]
        self._inner = {leaf.name for leaf in self._leaves if leaf.is_inner}
        self._overflowed: list[str] = []

    def write(self, out: Destination, notes: dict[str, str], progress: Progress) -> Summary:
        """Writes it in the destination's format."""
        adapter = (
            adapter_folder(self._saved, self._chosen, self._leaves) if out.format is Format.FOLDER else None
        )
        if adapter:
            summary = self._write_adapter(adapter, out, notes, progress)
        else:
            summary = self._write_chosen(out, notes, progress)
        if differing := list(dict.fromkeys(self._saved.differing)):
            summary.warnings.append(
                f"These differed between ranks, and are the lowest rank's: {some_of(differing)}."
            )
        if unknown := self._saved.classes.unknown:
            summary.warnings.append(f"Values of these classes became plain data: {some_of(unknown)}.")
        if self._overflowed:
            names = some_of(self._overflowed)
            summary.warnings.append(
                f"Values too large for {self._options.dtype} became infinite in: {names}."
            )
        return summary

    def _write_chosen(self, out: Destination, notes: dict[str, str], progress: Progress) -> Summary:
        entries = self._entries(once=self._options.omit_tied or out.format is Format.TORCH)
        summary = Summary(len(entries), sum(entry.nbytes for entry, _ in entries))
        summary.warnings += self._check_omitted(out.format)
        if out.format is not Format.TORCH:
            summary.warnings += self._check_flat([entry for entry, _ in entries], out.format)
        with out.drafting() as draft, progress(summary.nbytes) as advance:
            if out.format is Format.TORCH:
                self._write_torch(draft, advance)
            else:
                self._write_safetensors(draft, out.format, dict(entries), notes, advance)
        return summary

    def _write_adapter(
        self, adapter: AdapterFolder, out: Destination, notes: dict[str, str], progress: Progress
    ) -> Summary:
        weights = {path: self._named(tensors) for path, tensors in adapter.weights.items()}
        sizes = [entry.nbytes for entries in weights.values() for entry in entries]
        summary = Summary(len(sizes), sum(sizes))
        with out.drafting() as draft, progress(summary.nbytes) as advance:
            for path in (*adapter.files, *weights):
                (draft / path).parent.mkdir(parents=True, exist_ok=True)
            for path, contents in adapter.files.items():
                (draft / path).write_bytes(contents)
            for path, entries in weights.items():
                self._write_safetensors(draft / path, Format.SAFETENSORS, entries, notes, advance)
        return summary

    def _entries(self, *, once: bool) -> list[tuple[Entry, Chosen]]:
        entries, seen = [], set()
        for leaf in self._leaves:
            if leaf.is_tensor and not is_omitted(leaf.subtrees):
                stored = self._saved.tensor(leaf.subtrees, leaf.path)
                if not (once and stored.identity in seen):
                    dtype = self._dtype(leaf.name, stored.type.dtype, stored.type.shape)
                    entries.append((Entry(leaf.name, dtype, stored.type.shape), leaf))
                seen.add(stored.identity)
        return entries

    def _named(self, tensors: dict[str, Chosen]) -> dict[Entry, Chosen]:
        kinds = (
            (name, leaf, self._saved.tensor(leaf.subtrees, leaf.path).type) for name, leaf in tensors.items()
        )
        return {
            Entry(name, self._dtype(name, kind.dtype, kind.shape), kind.shape): leaf
            for name, leaf, kind in kinds
        }

    def _check_omitted(self, kind: Format) -> Iterator[str]:
        if omitted := some_of([leaf.name for leaf in self._leaves if is_omitted(leaf.subtrees)]):
            if kind is Format.FOLDER:
                raise UsageError(
                    f'The save was made with frozen="omit" and lacks {omitted}, so it is no whole model. '
                    "Export the rest to a .safetensors or .pt file."
                )
            yield f'These were saved with frozen="omit", and so are left out: {omitted}.'

    def _check_flat(self, entries: list[Entry], kind: Format) -> Iterator[str]:
        if not entries:
            raise UsageError("There are no tensors to export. Plain values can go to a .pt file.")
        safetensors.check(entries)
        if plain := [leaf.name for leaf in self._leaves if not leaf.is_tensor]:
            yield f"safetensors holds only tensors, so these are left out: {some_of(plain)}."
        nested = next((leaf for leaf in self._leaves if leaf.is_tensor and len(leaf.path) > 1), None)
        if kind is Format.FOLDER and nested and not self._options.key:
            yield f"Names are like {nested.name}. For transformers, pass --key {nested.path[0]}."

    def _write_safetensors(
        self, draft: Path, kind: Format, entries: dict[Entry, Chosen], notes: dict[str, str], advance: Advance
    ) -> None:
        def fetch(wanted: list[Entry]) -> Iterator[torch.Tensor]:
            for batch in safetensors.batches(wanted, min(_BATCH_BYTES, self._options.shard_bytes)):
                tensors = self._read([entries[entry] for entry in batch])
                for entry in batch:
                    yield self._cast(entry.name, tensors.pop(0))
                advance(sum(entry.nbytes for entry in batch))

        if kind is Format.FOLDER:
            safetensors.write_folder(draft, list(entries), fetch, notes, self._options.shard_bytes)
        else:
            safetensors.write_file(draft, list(entries), fetch, notes)

    def _read(self, batch: list[Chosen]) -> list[torch.Tensor]:
        targets = Targets(self._saved)
        tensors = [torch.as_tensor(targets.new(leaf.subtrees, leaf.path, None)).detach() for leaf in batch]
        read_all(targets.reads, copy_threads(1))
        return tensors

    def _write_torch(self, draft: Path, advance: Advance) -> None:
        """Writes a `.pt` file, which keeps plain values, nesting and ties.

        It needs the whole tree in memory.
        """
        # The plan is of an empty state, so it reads only what is taken.
        plan = Plan(self._saved, LiveState({}), partial(read_all, threads=copy_threads(1)), union=True)
        parts = self._leaves if any(map(engine_key, self._chosen)) else self._chosen
        parts = [chosen for chosen in parts if not is_omitted(chosen.subtrees)]
        taken = {chosen.name: plan.take(chosen.subtrees, chosen.path) for chosen in parts}
        if len(taken) < len(parts):
            raise UsageError(f"Two entries under {self._options.key!r} have one name. Choose a shorter key.")
        plan.targets.check()
        read_all(plan.targets.reads, copy_threads(1))
        tree = taken.get("", taken)
        del plan, taken  # so that each tensor is freed as it is cast
        tree = self._cast_tree("", tree, {})
        with draft.open("xb") as file:
            counting = _Counting(file.write, advance)
            try:
                torch.save(tree, counting)  # type: ignore[arg-type]
            except RuntimeError as error:
                raise counting.error or error from None

    def _cast_tree(self, name: str, node: Any, done: dict[object, torch.Tensor]) -> Any:
        if is_dense(node) and self._dtype_for(name, node) != node.dtype:
            if (memory := (node.data_ptr(), node.shape)) not in done:
                done[memory] = self._cast(name[1:], node.detach())
            return torch.nn.Parameter(done[memory]) if isinstance(node, torch.nn.Parameter) else done[memory]
        if type(node) is tuple:
            return tuple(self._cast_tree(name, list(node), done))
        if isinstance(node, dict | list):
            for key in list(node) if isinstance(node, dict) else range(len(node)):
                node[key] = self._cast_tree(f"{name}.{key}", node[key], done)
        return node

    def _dtype(self, name: str, saved: str, shape: tuple[int, ...]) -> str:
        counts = not shape and name.rpartition(".")[2] == STEP  # an optimizer's: bf16 would round 257
        is_exact = counts or name in self._inner or name.endswith(_BITSANDBYTES_SCALES)
        return self._options.dtype if self._options.dtype and saved in _CASTABLE and not is_exact else saved

    def _dtype_for(self, name: str, tensor: torch.Tensor) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self._dtype(name, dtype_name(tensor.dtype), tensor.shape))
        return dtype

    def _cast(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        cast = tensor.to(self._dtype_for(name, tensor))
        # Looking at the extremes needs no memory. Only if one is not finite is every element compared.
        suspect = cast is not tensor and cast.numel() and not torch.stack(cast.aminmax()).isfinite().all()
        if suspect and cast.isinf().sum() > tensor.isinf().sum():
            self._overflowed.append(name)
        return cast


@dataclass
class _Counting:
    """A file for torch.save, which answers a failed write with an error of its own that hides the cause."""

    _write: Callable[[bytes], int]
    _advance: Advance
    error: BaseException | None = None

    def write(self, data: bytes) -> int:
        try:
            self._advance(count := self._write(data))
        except BaseException as error:
            self.error = self.error or error
            raise
        return count

    def flush(self) -> None:
        pass
