"""Readies a rank's slots off the training thread: allocated near its device, faulted in and page-locked."""

from contextlib import suppress
from functools import partial

import torch

from flashckpt.save.planner.save_plan import SavePlan
from flashckpt.save.staging import page_locking
from flashckpt.save.staging.deferral import tensors_within
from flashckpt.save.staging.mappings import Mappings
from flashckpt.session.run_session import RunSession
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.helper_threads import Task
from flashckpt_proto.rpc import agent_pb2 as pb

_OVERHEAD_PER_TENSOR = 1024  # the bytes of a frame and of its share of the index


class SlotPreallocator:
    """Asks the agent for both of a rank's slots and warms their mappings, on a background thread."""

    def __init__(self, session: RunSession, mappings: Mappings) -> None:
        self.capacity = 0  # the size that was last asked for
        self._session, self._mappings = session, mappings
        self._task: Task[None] | None = None
        self._closing = False

    def start(self, capacity: int, device: torch.device | None) -> None:
        """Begins to ready slots of this size, after any earlier request has been served."""
        request = pb.WarmRequest(
            trainer=self._session.reference, capacity=capacity, near_cpus=page_locking.near_cpus(device)
        )
        self._task = Task(partial(self._warm_slots, self._task, request, device)).start()
        self.capacity = capacity

    def wait(self, timeout: float) -> bool:
        """Waits for the background work, and returns whether it has ended."""
        return self._task is None or self._task.ended.wait(timeout)

    def cancel(self) -> None:
        """Makes the background work end at its next chance."""
        self._closing = True

    def _warm_slots(
        self, earlier: Task[None] | None, request: pb.WarmRequest, device: torch.device | None
    ) -> None:
        if earlier:
            earlier.ended.wait()
        if self._closing:
            return
        with suppress(CheckpointError, OSError):  # the save that needs the slot will report the cause
            for file in self._session.agent.warm(request).slots:
                if not file.sparse:  # a save is filling it, and will ask again afterwards
                    self._mappings.get(file).warm(device, lambda: self._closing)


def expected_growth(plan: SavePlan) -> int:
    """Returns the bytes that the first step of the state's fresh optimizers will add to this rank's part."""
    by_count: dict[int, list[torch.Tensor]] = {}
    for adapter in plan.snapshot.live.adapters.values():
        for parameters, count in adapter.expected_state():
            by_count.setdefault(count, []).extend(parameters)
    total = 0
    for count, parameters in by_count.items():
        numbers = tensors_within(plan.snapshot, parameters)
        total += count * sum(piece.nbytes for piece in plan.layout.pieces if piece.tensor_index in numbers)
        total += (count + 1) * len(parameters) * _OVERHEAD_PER_TENSOR
    return total
