"""Where an export goes. It is written beside its place and renamed, so it is there whole or not at all."""

import enum
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from flashckpt_proto.errors import UsageError
from flashckpt_proto.storage.local import LocalFolder

INDEX = "model.safetensors.index.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_LAST = (INDEX, ADAPTER_WEIGHTS)  # the files by which a loader takes a folder for a model
_WEIGHTS = ("*.safetensors", INDEX, "pytorch_model*.bin")
# Names with these endings mean a file that we do not write. Any other, like `gpt2-1.5b`, is a folder.
_OTHER_FILES = {
    ".ckpt",
    ".gguf",
    ".gz",
    ".h5",
    ".json",
    ".npz",
    ".onnx",
    ".pkl",
    ".safetensor",
    ".tar",
    ".zip",
}


class Format(enum.Enum):
    """The kinds of output."""

    SAFETENSORS = "safetensors"
    FOLDER = "huggingface"
    TORCH = "torch"


_BY_SUFFIX = {
    ".safetensors": Format.SAFETENSORS,
    ".pt": Format.TORCH,
    ".pth": Format.TORCH,
    ".bin": Format.TORCH,
}


@dataclass(frozen=True)
class Destination:
    """The path and the format of an export."""

    path: Path
    format: Format

    @classmethod
    def parse(cls, text: str) -> "Destination":
        if not text or "://" in text:
            raise UsageError(f"An export goes to a path on this machine, not to {text!r}.")
        if text != text.strip():  # as from a script with Windows line ends; it would hide the suffix
            raise UsageError(f"OUT begins or ends with white space: {text!r}.")
        path = Path(os.path.expanduser(text)).absolute()
        suffix = "" if text.endswith("/") else path.suffix.lower()
        if suffix in _OTHER_FILES and not path.is_dir():
            raise UsageError(
                f"Cannot write a {suffix} file. End OUT with .safetensors or .pt, or with / for a folder."
            )
        destination = cls(path, _BY_SUFFIX.get(suffix, Format.FOLDER))
        destination._check_free()
        return destination

    def _check_free(self) -> None:
        """Raises if the path is taken. A folder may be there already, with a configuration but no weights."""
        if self.format is Format.FOLDER and self.path.is_dir():
            if found := next((file for pattern in _WEIGHTS for file in self.path.glob(pattern)), None):
                raise UsageError(
                    f"{self.path} already holds weights, {found.name}. Remove them, or name another folder."
                )
        elif os.path.lexists(self.path):
            raise UsageError(
                f"{self.path} exists, and an export replaces nothing. Remove it, or choose another name."
            )

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """Yields the file or the empty folder to write, and puts it in place if the block ends well."""
        filling = self.path.is_dir()
        home = self.path if filling else self.path.parent
        LocalFolder(str(home)).make(parents=True)
        scratch = Path(tempfile.mkdtemp(prefix=".flashckpt-export-", dir=home))
        try:
            draft = scratch / self.path.name if not filling else scratch / "draft"
            if self.format is Format.FOLDER:
                draft.mkdir()
            yield draft
            files = sorted(draft.iterdir(), key=lambda file: file.name in _LAST) if draft.is_dir() else []
            for written in (*files, draft):
                _sync(written)
            self._check_free()
            _move([(file, home / file.name) for file in files] if filling else [(draft, self.path)])
            LocalFolder(str(home)).sync()
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _sync(path: Path) -> None:
    if path.is_dir():
        return LocalFolder(str(path)).sync()
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _move(moves: list[tuple[Path, Path]]) -> None:
    """Moves all files or none. The index goes last, and without it no loader takes the shards for a model."""
    with ExitStack() as undo:
        for source, target in moves:
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()
