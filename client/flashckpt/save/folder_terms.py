"""What an integration asks of its saves' folders, so that they behave as its framework's own."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple


class FolderTerms(NamedTuple):
    """They hold for each later save. `formats/attachments.py` says how files are attached."""

    attachments: Mapping[str, bytes] = MappingProxyType({})
    prunes_whole_folders: bool = False  # with the files that the script has put there
    best_step: int | None = None  # its save is kept, and counts against `keep_last`
