"""A rank's part in the review of its saves: the scan for NaNs and infinities, and `disk_interval`.

The agent scans. The rank tells it in each seal what to tolerate, which it has learnt from the last scan.
"""

import time
from contextlib import suppress

from flashckpt import user_warnings
from flashckpt.session.restorable import Candidate
from flashckpt.session.run_session import RunSession
from flashckpt_proto.errors import CheckpointError, OutdatedAgentError, UnavailableError
from flashckpt_proto.findings import Finding
from flashckpt_proto.formats.index import Index, PackedLayout
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId


class Reviews:
    """Sets the terms of each save's review, and passes the agent's news on to the script."""

    def __init__(self, session: RunSession, check_finite: bool, disk_interval: float | None) -> None:
        self.check_finite, self.disk_interval = check_finite, disk_interval
        self.is_on = check_finite or disk_interval is not None
        self._session = session
        self._last_to_disk = time.monotonic()
        self._tolerated = session.baseline
        self._returned_to: Candidate | None = None  # an older save that is only in memory
        self._newest_step = 0  # at that time. A next save above it shows that the script has only looked.
        self._baseline_sequence = 0  # of the save that `_tolerated` is from
        self._pieces = 0  # the digest of the piece table that it is for
        self._awaited: tuple[int, int] | None = None  # a save that sets a new baseline, and its pieces
        self._news = pb.News()
        self._warned_sequence = self._raised_sequence = 0

    def start_from(self, restored: Candidate, own_part: Index, listed: list[Candidate]) -> None:
        """Takes the baseline of a save that the job has restored. `listed` are the run's, newest first."""
        newest_step = next((save.step for save in listed if not self._is_torn(save)), 0)
        self._tolerated, self._pieces, self._awaited = (
            restored.finding.tolerated,
            own_part.layout_digest[1],
            None,
        )
        self._baseline_sequence = self._session.last_sequence
        self._returned_to = (
            restored if restored.whole and restored.folder is None and restored.step < newest_step else None
        )
        self._newest_step = newest_step

    def _is_torn(self, save: Candidate) -> bool:
        """Returns whether a lost node has taken a part of a save along, so that the agents disregard it."""
        trainer = self._session.trainer
        if save.folder is not None or not trainer.HasField("newest_whole"):
            return False
        return SaveId.of(trainer.newest_whole) < save.id < SaveId(trainer.attempt, 0)

    def add_terms(self, seal: pb.Seal, layout: PackedLayout) -> None:
        """Puts the terms into a seal."""
        review = seal.review
        if self.disk_interval is not None:
            review.SetInParent()
            is_due = seal.rank == 0 and time.monotonic() >= self._last_to_disk + self.disk_interval
            review.to_disk = is_due and seal.storage == pb.MEMORY
            if seal.sequence and (is_due or seal.storage == pb.DISK):
                self._last_to_disk = time.monotonic()
        if not self.check_finite:
            return
        if seal.sequence:
            self._keep_way_back(seal.step)
        if self._awaited:
            self.ask()
        review.scan, review.is_baseline = True, self._tolerated is None
        review.has_moved = self._pieces != layout.pieces_digest
        review.tolerated.extend(self._tolerated or ())
        if seal.sequence and (review.is_baseline or review.has_moved):
            self._awaited = seal.sequence, layout.pieces_digest

    def _keep_way_back(self, step: int) -> None:
        """Sends the save that the job has gone back to to disk, as this one would take its slot."""
        save, self._returned_to = self._returned_to, None
        if save and step <= self._newest_step:
            with suppress(UnavailableError, OutdatedAgentError):
                request = pb.PersistRequest(trainer=self._session.reference, save=save.id.message())
                self._session.agent.promote(request)

    def ask(self, *, until_written: bool = False) -> None:
        """Waits for the scans of this rank's saves, and perhaps for the disk to have the promoted saves."""
        if self.is_on and self._session.last_sequence:
            request = pb.NewsRequest(trainer=self._session.reference, until_written=until_written)
            with suppress(OutdatedAgentError):  # it scans nothing
                self.hear(self._session.agent.news(request))
            self._awaited = None

    def hear(self, news: pb.News) -> None:
        self._news = news
        if news.scanned_sequence > self._baseline_sequence:
            self._tolerated, self._baseline_sequence = (
                Finding.of(news.finding).tolerated,
                news.scanned_sequence,
            )
        if (awaited := self._awaited) and self._baseline_sequence >= awaited[0]:
            self._pieces, self._awaited = awaited[1], None

    def report(self) -> None:
        """Warns of a save that has turned bad, and raises for a promoted one that failed, once each."""
        news = self._news
        if news.alarm_sequence > self._warned_sequence:
            self._warned_sequence = news.alarm_sequence
            user_warnings.warn(news.alarm)
        if news.failed_sequence > self._raised_sequence:
            self._raised_sequence = news.failed_sequence
            raise CheckpointError(news.disk_error)
