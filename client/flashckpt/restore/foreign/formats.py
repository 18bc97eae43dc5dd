"""The foreign formats, by the name that a `Candidate` gives them."""

from collections.abc import Callable
from typing import Any

from flashckpt.restore.foreign import archive, bytecheckpoint, dcp, safetensors
from flashckpt.restore.foreign.contents import ReadOptions
from flashckpt.restore.foreign.records import reading
from flashckpt.session import foreign
from flashckpt_proto.storage import Folder


def torch_file(folder: Folder, name: str, options: ReadOptions) -> Any:
    source = folder.source(name)
    with reading(source.name):
        return archive.read(source, 0, source.size(), allow_pickle=options.allow_pickle)


def dcp_folder(folder: Folder, name: str, options: ReadOptions) -> Any:
    return dcp.read(folder.child(name) if name else folder, options)


def bytecheckpoint_folder(folder: Folder, name: str, options: ReadOptions) -> Any:
    return bytecheckpoint.read(folder.child(name) if name else folder, options)


# Each lists the entry `name` of `folder`, or with no name the folder itself, as a tree of `contents`.
READERS: dict[str, Callable[[Folder, str, ReadOptions], Any]] = {
    foreign.DCP: dcp_folder,
    foreign.TORCH: torch_file,
    foreign.SAFETENSORS: lambda folder, name, _: safetensors.read(folder, name),
    foreign.BYTECHECKPOINT: bytecheckpoint_folder,
}
# These spell every key as a string, and drop empty dicts.
FLATTENED = {foreign.DCP, foreign.BYTECHECKPOINT, foreign.SAFETENSORS}
