"""`flashckpt export`: checks all that it can before it loads torch."""

import signal
import sys
from functools import partial

from flashckpt.cli import output
from flashckpt.cli.entries import read_catalog
from flashckpt.cli.output import Exit, counted
from flashckpt.export.destination import Destination, Format
from flashckpt_proto.errors import CheckpointError, UsageError
from flashckpt_proto.sizes import parse_size, show_size

_DTYPES = {
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "float32": ("fp32", "f32", "float"),
    "float64": ("fp64", "f64", "double"),
}
_SHARD_SIZE = "5GB"


def report(
    source: str,
    out: str,
    *,
    step: int | None,
    key: str,
    dtype: str | None,
    shard_size: str | None,
    omit_tied: bool,
    allow_pickle: bool,
    as_json: bool,
) -> Exit:
    destination, dtype = Destination.parse(out), None if dtype is None else _parse_dtype(dtype)
    if shard_size is not None and destination.format is not Format.FOLDER:
        raise UsageError(f"--shard-size is for a folder, and {out} is one file.")
    if omit_tied and destination.format is Format.TORCH:
        raise UsageError(
            "--omit-tied is for safetensors. A .pt file holds tied weights once, under all their names."
        )
    shard_bytes = parse_size(_SHARD_SIZE if shard_size is None else shard_size, "--shard-size")
    folder, manifest = read_catalog(source).choose(step)
    try:
        from flashckpt.export.exporter import Options, export
    except ModuleNotFoundError as error:  # the agent's image has no torch
        raise CheckpointError(f"An export needs {error.name}, which is not installed here.") from error

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the draft is removed
    options = Options(key.rstrip("."), dtype, shard_bytes, omit_tied, allow_pickle)
    try:
        summary = export(folder, manifest, destination, options, partial(output.progress, "Exporting"))
    except OSError as error:
        raise CheckpointError(f"Cannot write {destination.path}: {error.strerror or error}.") from error
    for warning in summary.warnings:
        output.complain(f"warning: {warning}")
    if as_json:
        head = {
            "source": folder.location,
            "path": str(destination.path),
            "format": destination.format.value,
            "step": manifest.step,
        }
        output.show_json(
            {**head, "tensors": summary.tensors, "bytes": summary.nbytes, "warnings": summary.warnings}
        )
    else:
        amount = f"{counted(summary.tensors, 'tensor')} ({show_size(summary.nbytes)})"
        output.show(output.line(f"Wrote {amount} from {folder.location} to {destination.path}"))
    return Exit.OK


def _parse_dtype(text: str) -> str:
    word = text.strip().lower().removeprefix("torch.")
    for name, others in _DTYPES.items():
        if word in (name, *others):
            return name
    raise UsageError(f"--dtype takes bf16, fp16, fp32 or fp64, not {text!r}.")
