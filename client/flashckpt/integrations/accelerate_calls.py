"""Tells the ranks of an Accelerator how far the others have come with their calls of `save_state`.

They count their calls in the c10d store, so no rank waits for more than a moment, and none in a collective.
"""

import threading
from contextlib import suppress

import torch.distributed as dist

from flashckpt.integrations.user_errors import warn
from flashckpt.session.group import initialized, poll
from flashckpt.torch_private.distributed import store_of

_PATIENCE = 5.0


class SaveCalls:
    """This rank's calls. Only the counters' growth matters, since the store may outlast a restart."""

    def __init__(self, *, has_own_group: bool) -> None:
        self._store = None
        if initialized() and dist.get_world_size() > 1 and not has_own_group:
            assert dist.group.WORLD is not None
            self._store = dist.PrefixStore("flashckpt/save_state", store_of(dist.group.WORLD))
            self._first_count, self._folders = self._store.add("others", 0), self._store.add("folders", 0)
        self._has_called = False

    def announce(self) -> None:
        """Notes a call. After rank 0's first one, it warns unless another rank follows within seconds."""
        if self._store and not self._has_called:
            self._has_called = True
            if dist.get_rank():
                self._store.add("others", 1)
            else:
                (timer := threading.Timer(_PATIENCE, self._warn_if_alone)).daemon = True
                timer.start()

    def say_folder_is_made(self) -> None:
        if self._store:
            self._store.add("folders", 1)

    def wait_for_folder(self) -> None:
        """Lets rank 0 make a folder first. A script that prunes there would count it among the old ones."""
        if store := self._store:
            self._folders += 1
            if not poll(lambda: store.add("folders", 0) >= self._folders, _PATIENCE):
                self._folders = store.add("folders", 0)  # so that a miscount costs only this one wait

    def _warn_if_alone(self) -> None:
        assert self._store
        with suppress(dist.DistError):  # the job has ended
            if self._store.add("others", 0) == self._first_count:
                warn(
                    f"After {_PATIENCE:g} s, only the main process has called save_state. Every rank saves "
                    "its part, so call it on all of them, and not under `if accelerator.is_main_process`."
                )
