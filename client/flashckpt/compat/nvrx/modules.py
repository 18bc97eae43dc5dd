"""Makes this package importable as NVRx, for Megatron-Core, which imports that by name."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from torch.distributed.checkpoint import FileSystemReader

from flashckpt_proto.errors import UsageError

_ROOT = "nvidia_resiliency_ext"
_PACKAGE = f"{_ROOT}.checkpointing.async_ckpt"
_MODULES = ("cached_metadata_filesystem_reader", "core", "filesystem_async", "state_dict_saver")
_VERSION = "0.6.0"  # of NVRx, whose calls these are


class CachedMetadataFileSystemReader(FileSystemReader):
    """PyTorch's reader. With `cache_metadata`, it reads `.metadata` once."""

    def __init__(self, path: Any, cache_metadata: bool = True) -> None:
        super().__init__(path)
        self._caches, self._metadata = cache_metadata, None

    def read_metadata(self, *arguments: Any, **keywords: Any) -> Any:
        if self._metadata is None or not self._caches:
            self._metadata = super().read_metadata(*arguments, **keywords)  # type: ignore[assignment]
        return self._metadata


def get_write_results_queue(*_: object, **__: object) -> None:
    """Returns None. The agent writes, so no worker process has results to send."""


def install() -> None:
    """Makes imports of NVRx's `async_ckpt` modules give this package. Call it before Megatron is imported.

    If NVRx is installed, its other parts stay as they are.
    """
    if sys.modules.get(_PACKAGE, sys.modules[__package__]) is not sys.modules[__package__]:
        raise UsageError(
            "NVRx's async_ckpt has been imported already. Call install() before any such import."
        )
    for name in (_ROOT, _PACKAGE.rpartition(".")[0]):
        try:
            __import__(name)
        except ImportError:
            sys.modules[name] = stand_in = module_from_spec(ModuleSpec(name, None, is_package=True))
            vars(stand_in).update(__version__=_VERSION)
    sys.modules.update(
        dict.fromkeys((_PACKAGE, *(f"{_PACKAGE}.{name}" for name in _MODULES)), sys.modules[__package__])
    )
