"""Has the sealed slots scanned, in the background or for whoever needs the result, and tells the ledger."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING

from flashckpt_agent.ledger import Slot
from flashckpt_agent.memory.finite_scan import ScanPlan
from flashckpt_agent.scheduling import running_on
from flashckpt_proto.errors import DamagedError
from flashckpt_proto.findings import UNSCANNED
from flashckpt_proto.formats.index import Index
from flashckpt_proto.helper_threads import in_parallel
from flashckpt_proto.saves import SaveId

if TYPE_CHECKING:
    from flashckpt_agent.memory.slots import Slots

_HEAD_START = 0.002  # seconds for the seal's reply to leave before a scan wants the GIL
_THREADS = 8
_POOL = ThreadPoolExecutor(_THREADS, "scan")  # to start a thread would add to the time of each seal


class Scanner:
    """One run's scans. Its methods are called with the lock held, and a scan releases it."""

    def __init__(self, slots: "Slots") -> None:
        self._slots, self._ledger = slots, slots.ledger
        self._plans: dict[int, ScanPlan] = {}  # the last of each rank
        self._under_way: set[tuple[Slot, SaveId]] = set()
        self.is_running = False

    def wake(self) -> None:
        """Starts a thread if a verdict waits for a scan.

        Its priority is normal, as the next save waits too.
        """
        if not self.is_running and self._due():
            self.is_running = True
            _POOL.submit(self._work)

    def scan_rank(self, rank: int) -> bool:
        """Scans those of a rank's slots whose save awaits its verdict. Returns whether there were any."""
        own = [slot for slot in self._ledger.slots_to_scan() if slot.rank == rank]
        for slot in own:
            self.scan(slot)
        return bool(own)

    def scan(self, slot: Slot) -> None:
        """Returns once the slot's finding is in the ledger, or it has no need of one."""
        slots, save = self._slots, self._ledger.save_in(slot)
        if save is None:
            return
        slots.changed.wait_for(lambda: (slot, save.id) not in self._under_way)
        if (
            slot.rank in save.findings
            or not slots.holds(slot, save.id)
            or not slots.seal_of(slot).review.scan
        ):
            return
        segment, seal, finding = slots.segments[slot], slots.seal_of(slot), UNSCANNED
        self._under_way.add((slot, save.id))
        try:
            with suppress(DamagedError):  # whoever reads the slot reports that
                index = Index(str(segment.path), bytearray(segment.index(seal)), draft=True)
                with slots.unlocked():
                    plan = self._plans.get(slot.rank)
                    if plan is None or plan.layout != index.layout_digest:
                        plan = self._plans[slot.rank] = ScanPlan(index)
                    finding = plan.scan(segment.view, index)
        finally:
            self._under_way.discard((slot, save.id))
            slots.tickets.notice_claims()
            if slots.holds(slot, save.id):
                self._ledger.note_finding(save, slot.rank, finding)
            slots.publish()
            slots.on_verdict()

    def _due(self) -> list[Slot]:
        """While a rank of this node still copies, the memory bus is left to it."""
        return [
            s for s in self._ledger.slots_to_scan() if (save := self._ledger.save_in(s)) and save.node_sealed
        ]

    def _work(self) -> None:
        def scan(slot: Slot) -> None:
            with running_on(self._slots.job_cpus), self._slots.changed:
                self.scan(slot)

        time.sleep(_HEAD_START)
        with self._slots.changed:
            try:
                while due := self._due():
                    with self._slots.unlocked():
                        in_parallel(scan, due, _THREADS)
            finally:
                self.is_running = False
                self._slots.changed.notify_all()
