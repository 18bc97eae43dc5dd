"""The agent issues and revokes tickets, with which a trainer takes its next slot without a call.

The ledger decides which slot gets a ticket, and `flashckpt_proto.slot_tickets` has the protocol. A claim
sends no message, so the agent learns of it from the slot's header, at the latest when the slot is sealed.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from flashckpt_agent.ledger import Ledger, Slot, slot_choice
from flashckpt_agent.memory.segments import Segment
from flashckpt_proto import slot_tickets
from flashckpt_proto.formats import slot as header

_CLAIM_TIMEOUT = 0.1  # seconds; a claim takes microseconds, unless its trainer is suspended
_CLAIM_POLL = 0.0002


class Tickets:
    """One run's tickets. Its methods are called with the lock held."""

    def __init__(
        self, ledger: Ledger, segments: Mapping[Slot, Segment], discard: Callable[[Slot], None]
    ) -> None:
        self._ledger = ledger
        self._segments = segments
        self._discard = discard

    def issue(self) -> None:
        """Issues a ticket to each rank that wants one and has a slot to reuse."""
        for slot in slot_choice.slots_for_tickets(self._ledger):
            segment = self._segments[slot]
            if segment.sparse:
                continue  # Reserve has to allocate its pages first
            if not slot.sealed:
                header.clear(segment.view)  # an abandoned reservation must not look like a claim
            with suppress(OSError):  # where the kernel has no such locks, trainers call Reserve
                slot_tickets.issue(segment.fd, self._ledger.tickets_wanted[slot.rank])
                self._ledger.issue_ticket(slot)

    def revoke(self, slot: Slot) -> None:
        """Ends a slot's ticket, if it has one. The slot is then as it was, reserved, or discarded.

        It is discarded if its trainer is stuck inside the claim, and so may write the header at any time.
        """
        if slot.ticket is None:
            return
        segment = self._segments[slot]
        slot_tickets.withdraw(segment.fd, slot.ticket)
        if _wait_for_claim_to_end(segment):
            self._ledger.end_ticket(slot, claimed=self._header_has_changed(slot))
        else:
            self._ledger.end_ticket(slot, claimed=True)
            self._discard(slot)

    def revoke_all(self) -> None:
        """Ends every ticket. Those that are still wanted are issued again at the next `Slots.publish`."""
        for slot in self._ledger.slots:
            self.revoke(slot)

    def revoke_outdated(self) -> None:
        """Ends the tickets that the ledger would not issue now."""
        for slot in slot_choice.tickets_to_revoke(self._ledger):
            self.revoke(slot)

    def notice_claims(self) -> None:
        """Tells the ledger of the slots that trainers have claimed, and leaves the other tickets valid.

        A claim that is still under way has written only the header, and would fail if its ticket ended now.
        So it is left for a later call. The header is read first, because a claim locks before it writes.
        """
        for slot in self._ledger.slots:
            if (
                slot.ticket
                and self._header_has_changed(slot)
                and not slot_tickets.claim_is_under_way(self._segments[slot].fd)
            ):
                self.revoke(slot)

    def _header_has_changed(self, slot: Slot) -> bool:
        expected = header.State.SEALED if slot.sealed else header.State.EMPTY
        return not header.has_state(self._segments[slot].view, expected)


def _wait_for_claim_to_end(segment: Segment) -> bool:
    """Returns True as soon as no trainer is inside a claim of the segment, or False after a short time."""
    deadline = time.monotonic() + _CLAIM_TIMEOUT
    while slot_tickets.claim_is_under_way(segment.fd):
        if time.monotonic() > deadline:
            return False
        time.sleep(_CLAIM_POLL)
    return True
