"""Keeps a job from saving into a run that a newer job, on any node, has taken over."""

import math
import threading
import time
from contextlib import suppress

from flashckpt_agent.ledger import OUSTED, Save
from flashckpt_agent.memory.slots import Slots
from flashckpt_proto.catalog import newest_owner
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.storage import Folder

_INTERVAL = 2.0  # seconds between two looks, for a job that saves only to memory


class Fence:
    """Marks the saving attempt as the run's owner, and tells the ledger of a newer one.

    Its methods are called with the lock held. No trainer ever waits for its requests to the storage.
    """

    def __init__(self, slots: Slots, folder: Folder) -> None:
        self._slots, self._ledger, self._folder = slots, slots.ledger, folder
        self._last_look = 0, -math.inf  # for which attempt, and when it began
        self._looking_since: float | None = None

    @property
    def is_busy(self) -> bool:
        """Whether a look in the background is under way, and not so slow that the share may hang."""
        return self._looking_since is not None and time.monotonic() < self._looking_since + _INTERVAL

    def wake(self) -> None:
        """Starts a look in the background if one is due. One node of a job is enough to fail its saves."""
        attempt, started = self._last_look
        is_due = attempt != self._ledger.attempt or time.monotonic() > started + _INTERVAL
        is_saving = 0 in (self._ledger.node_ranks or ()) and self._ledger.has_trainer(self._ledger.attempt)
        if is_due and is_saving and self._looking_since is None:
            self._looking_since = time.monotonic()
            threading.Thread(target=self._look_in_background, name="fence", daemon=True).start()

    def check(self, save: Save) -> None:
        """Looks now, and raises if the save's trainers would hear of a success that a newer job undoes.

        A save that nobody waits for may still be written, as a crashed job's is while its restart begins.
        """
        self._look()
        if save.requested and self._ledger.is_ousted_from_elsewhere(save.id.attempt):
            raise CheckpointError(OUSTED.format(self._folder.location))

    def _look(self) -> None:
        attempt, run_id = self._ledger.attempt, self._ledger.policy.id
        claimant = attempt if self._ledger.has_trainer(attempt) else 0
        self._last_look = attempt, time.monotonic()
        with self._slots.unlocked():
            owner = newest_owner(self._folder, run_id, claimant=claimant)
        self._ledger.note_owner(owner)

    def _look_in_background(self) -> None:
        with self._slots.changed:
            try:
                with suppress(OSError, CheckpointError):  # the next look tries again
                    self._look()
            finally:
                self._looking_since = None
                self._slots.changed.notify_all()
