"""Readies a rank's slots off the training thread: allocated near its device, faulted in and pinned."""

import threading
from contextlib import suppress

import torch

from flashckpt.save.planner.save_plan import SavePlan
from flashckpt.save.staging import pinning
from flashckpt.save.staging.deferral import sources_within
from flashckpt.save.staging.mappings import Mappings
from flashckpt.session.run_session import RunSession
from flashckpt.state.optimizers import OptimizerState
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.rpc import agent_pb2 as pb

_ENTRY_BYTES = 1024  # a frame and its share of the index


class SlotPreallocator:
    def __init__(self, session: RunSession, mappings: Mappings) -> None:
        self.capacity = 0
        self._session, self._mappings = session, mappings
        self._thread: threading.Thread | None = None
        self._closing = False

    def start(self, capacity: int, device: torch.device | None) -> None:
        request = pb.WarmRequest(
            trainer=self._session.reference, capacity=capacity, near_cpus=pinning.near_cpus(device)
        )
        thread = threading.Thread(
            target=self._work, args=(self._thread, request, device), name="flashckpt-warm", daemon=True
        )
        with suppress(RuntimeError):  # Python is exiting, so there will be no next save
            thread.start()
            self.capacity, self._thread = capacity, thread

    def wait(self) -> None:
        if self._thread:
            self._thread.join(self._session.timeout)

    def close(self) -> None:
        self._closing = True
        self.wait()

    def _work(
        self, earlier: threading.Thread | None, request: pb.WarmRequest, device: torch.device | None
    ) -> None:
        if earlier:
            earlier.join()
        with suppress(CheckpointError, OSError):  # the save that needs the slot will say so
            for file in self._session.agent.warm(request).slots if not self._closing else ():
                self._mappings.get(file).warm(device, lambda: self._closing)


def growth(plan: SavePlan) -> int:
    """The bytes that the first step of Adam or SGD will add to this rank's part."""
    by_moments: dict[int, list[torch.Tensor]] = {}
    for content in plan.snapshot.live.contents.values():
        if isinstance(content, OptimizerState) and not content.partial and not content.states():
            for group, settings in zip(content.groups, content.settings()):
                adam = isinstance(content.optimizer, torch.optim.Adam)
                moments = 2 + bool(settings.get("amsgrad")) if adam else int(bool(settings.get("momentum")))
                by_moments.setdefault(moments, []).extend(p for p in group if p.requires_grad)
    total = 0
    for moments, parameters in by_moments.items():
        sources = sources_within(plan.snapshot, parameters)
        total += moments * sum(piece.nbytes for piece in plan.layout.pieces if piece.tensor_index in sources)
        total += (moments + 1) * len(parameters) * _ENTRY_BYTES
    return total
