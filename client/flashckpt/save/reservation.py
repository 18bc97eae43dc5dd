"""Gets a save its slot: by the ticket that the agent has issued ahead of time, or else by a call."""

from contextlib import suppress
from functools import partial

from flashckpt import user_warnings
from flashckpt.save.planner.save_plan import SavePlan
from flashckpt.save.staging import page_locking
from flashckpt.save.staging.mappings import Mapping, Mappings
from flashckpt.session.run_session import RunSession
from flashckpt_proto import slot_tickets
from flashckpt_proto.errors import SlotLostError
from flashckpt_proto.helper_threads import shielded
from flashckpt_proto.rpc import agent_pb2 as pb

TRIES = 3  # for a slot that someone removes between the agent's answer and our use of it


class SlotReserver:
    """Reserves the slots of one rank. The agent chooses them, in `ledger/slot_choice.py`."""

    def __init__(self, session: RunSession, mappings: Mappings) -> None:
        self._session, self._mappings = session, mappings
        self._warned_of_page_locking = False

    def reserve(self, plan: SavePlan, *, allow_sparse: bool = True) -> Mapping:
        """Returns the slot for a save, ready to be copied into. Whatever save it held is gone."""
        device = plan.layout.accelerator
        ask_agent = partial(self._ask_agent, plan, allow_sparse and device is None)
        mapping = self._claim_ticket(plan) or shielded(ask_agent)
        if device is not None:
            self._mappings.page_lock(mapping, device)
        return mapping

    def warn_if_pageable(self, mapping: Mapping) -> None:
        """Warns, once, if a slot that a device copies into could not be page-locked."""
        if mapping.registration and mapping.registration.failure and not self._warned_of_page_locking:
            self._warned_of_page_locking = True
            user_warnings.warn(
                f"A slot could not be pinned ({mapping.registration.failure}), so saves will be about three "
                "times slower."
            )

    def _claim_ticket(self, plan: SavePlan) -> Mapping | None:
        seal = pb.Seal(attempt=plan.seal.attempt, sequence=plan.seal.sequence, rank=plan.seal.rank)
        record = pb.SlotRecord(run=self._session.trainer.run, seal=seal)
        for mapping in self._mappings.all():
            try:
                usable = mapping.file.capacity >= plan.needed and mapping.linked
                if usable and slot_tickets.claim(mapping.fd, record):
                    mapping.sparse = False  # a slot gets a ticket only once it has all its pages
                    return mapping
            except OSError as error:  # where the kernel has no such locks, the agent issues no tickets
                if error.errno is None:  # it is a signal handler's TimeoutError
                    raise
        return None

    def _ask_agent(self, plan: SavePlan, allow_sparse: bool) -> Mapping:
        request = pb.ReserveRequest(
            trainer=self._session.reference,
            sequence=plan.seal.sequence,
            needed=plan.needed,
            capacity=plan.capacity,
            near_cpus=page_locking.near_cpus(plan.layout.accelerator),
            allow_sparse=allow_sparse,
        )
        for _ in range(TRIES - 1):
            with suppress(SlotLostError):
                return self._map(self._session.agent.reserve(request))
        return self._map(self._session.agent.reserve(request))

    def _map(self, file: pb.SlotFile) -> Mapping:
        mapping = self._mappings.get(file)
        mapping.sparse = file.sparse
        return mapping
