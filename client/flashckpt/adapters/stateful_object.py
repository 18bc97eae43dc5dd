"""The adapters for objects that have `state_dict` and `load_state_dict`, and no adapter of their own."""

from functools import partial
from typing import Any

from flashckpt.adapters.base import ObjectAdapter
from flashckpt.adapters.interfaces import SavedValue
from flashckpt.state.rng import RngState


class StatefulObjectAdapter(ObjectAdapter):
    """Goes through the object's own two methods, as for a scheduler or a GradScaler."""

    priority = -1

    @classmethod
    def handles(cls, value: Any) -> bool:
        try:
            return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))
        except KeyError:  # from a dict that offers its keys as attributes
            return False

    def read(self) -> Any:
        return self.value.state_dict()

    def load(self, contents: Any) -> None:
        self.value.load_state_dict(contents)


class RngStateAdapter(StatefulObjectAdapter):
    """Reads and sets the random generators last, because other objects may draw from them on the way."""

    priority = 0

    @classmethod
    def handles(cls, value: Any) -> bool:
        return isinstance(value, RngState)

    def runs_user_code(self) -> bool:
        return False

    def capture(self, *, use_cache: bool) -> None:
        """Leaves the reading until all objects have been asked, and their draws undone."""

    def restore(self, saved: SavedValue) -> Any:
        saved.then(partial(self.load, saved.take_whole(None)), last=True)
        return self.value
