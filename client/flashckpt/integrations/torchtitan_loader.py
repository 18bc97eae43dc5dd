"""Saves and restores torchtitan's data loader, whose state is a pickle under its data-parallel rank's key."""

import pickle
from functools import partial
from typing import Any, NoReturn

from flashckpt.adapters.base import ObjectAdapter
from flashckpt.adapters.interfaces import SavedValue
from flashckpt.restore.foreign import records
from flashckpt.restore.foreign.rebuilding import NotPlainError, Rebuilder
from flashckpt_proto.errors import UnsupportedValueError

_RANK_KEY = "dp_rank_"


class CheckedLoader:
    """Stands for the loader, which would run its pickle. Without `allow_pickle`, it gets only plain data."""

    def __init__(self, loader: Any, allow_pickle: bool) -> None:
        self._loader, self._allow_pickle, self._is_checked = loader, allow_pickle, allow_pickle

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = self._loader.state_dict()
        if not self._is_checked:
            _pickled_anew(state)
            self._is_checked = True
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loader.load_state_dict(state if self._allow_pickle else _pickled_anew(state))


class LoaderAdapter(ObjectAdapter):
    """Finds the loader's key in whichever rank saved it. The loader would start afresh without it."""

    priority = 1

    @classmethod
    def handles(cls, value: Any) -> bool:
        return type(value) is CheckedLoader

    def read(self) -> Any:
        return self.value.state_dict()

    def load(self, contents: Any) -> None:
        self.value.load_state_dict(contents)

    def restore(self, saved: SavedValue) -> Any:
        keys = self.contents.keys()
        if not any(str(key).startswith(_RANK_KEY) for key in keys):
            return super().restore(saved)
        if not keys <= saved.children().keys():
            saved.require_all_ranks()
        children = saved.children()
        saved.claim()
        state = {key: children[key].take() for key in keys if key in children}
        if state.keys() != keys or state.get("world_size") != self.contents.get("world_size"):
            saved.reject('is of another data-parallel degree. Set exclude_from_loading=["dataloader"]')
        saved.then(partial(self.load, state))
        return self.value


def _pickled_anew(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the state with each pickle replaced by our own of its plain data, so that none of it runs."""

    def refuse_tensor(*_: object) -> NoReturn:
        raise NotPlainError("torch.Tensor")

    def anew(key: str, value: Any) -> Any:
        if not (isinstance(value, bytes | bytearray) or str(key).startswith(_RANK_KEY)):
            return value
        with records.reading("The data loader's state"):
            return pickle.dumps(Rebuilder(refuse_tensor).value(records.parse(bytes(value)), False))

    try:
        return {key: anew(key, value) for key, value in state.items()}
    except NotPlainError as needed:
        raise UnsupportedValueError(
            f"The data loader's state is a pickle that needs {needed}, and reading that runs code. If "
            "you trust this job's checkpoints, set checkpoint.allow_pickle."
        ) from None
