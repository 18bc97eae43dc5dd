"""The private names of torch's DataLoader and of torchdata's StatefulDataLoader."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from flashckpt.torch_private.checks import LazyClass, require

_TORCHDATA = "torchdata 0.11"
STATEFUL_LOADER = LazyClass("torchdata.stateful_dataloader", "StatefulDataLoader", works_with=_TORCHDATA)


def has_iterator(loader: Any) -> bool:
    """Returns whether it keeps an iterator: a StatefulDataLoader's, or that of persistent workers."""
    require(loader, "_iterator")
    return loader._iterator is not None


@contextmanager
def without_new_iterator(loader: Any) -> Iterator[None]:
    """Has a StatefulDataLoader that has no iterator yet give the state that it will start from."""
    if has_iterator(loader):
        yield
        return
    loader._iterator = SimpleNamespace(state_dict=lambda: loader.next_iter_state or {})
    try:
        yield
    finally:
        loader._iterator = None


def drop_iterator(loader: Any) -> None:
    """Makes the next `iter(loader)` start new workers."""
    require(loader, "_iterator")
    loader._iterator = None


def wrap_next_iterator(loader: Any, wrapper: Callable[[Callable[[], Any]], Any] | None) -> None:
    """Has a StatefulDataLoader get its next iterator from `wrapper(make_iterator)`. None undoes that."""
    require(loader, "_get_iterator", works_with=_TORCHDATA)
    vars(loader).pop("_get_iterator", None)

    def once() -> Any:
        assert wrapper is not None
        del loader._get_iterator
        return wrapper(loader._get_iterator)

    if wrapper is not None:
        loader._get_iterator = once


def correct_batch_count(iterator: Any, saved: dict[str, Any]) -> None:
    """Sets a resumed iterator's count of batches to the saved one.

    torchdata counts twice what it skips in a stream that has no state, and the next resume would skip twice
    as much.
    """
    require(iterator, "_num_yielded", works_with=_TORCHDATA)
    if "_snapshot" not in saved:  # it has no workers
        iterator._num_yielded = saved["_num_yielded"]
        return
    require(iterator, "_snapshot", works_with=_TORCHDATA)
    excess = iterator._num_yielded - saved["_snapshot"]["_snapshot_step"] - saved["_steps_since_snapshot"]
    iterator._num_yielded -= excess
    iterator._snapshot["_snapshot_step"] -= excess


def epoch_has_ended(saved: dict[str, Any]) -> bool:
    """Returns whether a StatefulDataLoader's state was taken after its last batch."""
    return bool(saved.get("_iterator_finished"))
