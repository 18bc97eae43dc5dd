"""`flashckpt export`: checks all that it can before it loads torch."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from flashckpt.cli import output
from flashckpt.cli.listing import read_catalog
from flashckpt.cli.output import Exit, counted
from flashckpt.export.destination import Destination, Format
from flashckpt_proto.errors import CheckpointError, DamagedError, UnsupportedValueError, UsageError
from flashckpt_proto.formats.folder import StepFolder
from flashckpt_proto.formats.manifest import Manifest
from flashckpt_proto.sizes import parse_size, show_size
from flashckpt_proto.storage import Folder

if TYPE_CHECKING:
    from flashckpt.export.exporter import Summary

_DTYPES = {
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
    "float32": ("fp32", "f32", "float"),
    "float64": ("fp64", "f64", "double"),
}
_SHARD_SIZE = "5GB"
_TRIES = 3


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
    """Exports one save, and prints what was written."""
    destination, dtype = Destination.parse(out), None if dtype is None else _parse_dtype(dtype)
    if shard_size is not None and destination.format is not Format.FOLDER:
        raise UsageError(f"--shard-size is for a folder, and {out} is one file.")
    if omit_tied and destination.format is Format.TORCH:
        raise UsageError(
            "--omit-tied is for safetensors. A .pt file holds tied weights once, under all their names."
        )
    shard_bytes = parse_size(_SHARD_SIZE if shard_size is None else shard_size, "--shard-size")
    read_catalog(source).choose(step)
    try:
        from flashckpt.export.exporter import Options, export
    except ModuleNotFoundError as error:  # the agent's image has no torch
        raise CheckpointError(f"An export needs {error.name}, which is not installed here.") from error

    options = Options(key.rstrip("."), dtype, shard_bytes, omit_tied, allow_pickle)
    try:
        write = partial(
            export, out=destination, options=options, progress=partial(output.progress, "Exporting")
        )
        folder, manifest, summary = _of_the_newest(source, step, write)
    except UnsupportedValueError as error:
        raise UnsupportedValueError(str(error).replace("allow_pickle=True", "--allow-pickle")) from error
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


def _of_the_newest(
    source: str, step: int | None, write: Callable[[Folder, Manifest], "Summary"]
) -> tuple[Folder, Manifest, "Summary"]:
    """Exports the chosen save, and chooses again if a running job prunes or replaces it meanwhile."""
    for _ in range(_TRIES):
        folder, manifest = read_catalog(source).choose(step)
        try:
            return folder, manifest, write(folder, manifest)
        except DamagedError:
            if StepFolder.list(folder).committed == manifest.id:
                raise
    raise CheckpointError(
        f"{_TRIES} saves of {source} were pruned while they were read. Have the job keep more of them."
    )


def _parse_dtype(text: str) -> str:
    word = text.strip().lower().removeprefix("torch.")
    for name, others in _DTYPES.items():
        if word in (name, *others):
            return name
    raise UsageError(f"--dtype takes bf16, fp16, fp32 or fp64, not {text!r}.")
