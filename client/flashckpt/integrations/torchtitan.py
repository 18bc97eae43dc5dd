"""A checkpoint manager for torchtitan: `config.checkpoint = CheckpointManager.Config(enable=True)`."""

import sys
import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torchtitan.components import checkpointer as stock
from torchtitan.components.checkpointer import DATALOADER, MODEL, OPTIMIZER
from torchtitan.tools.logging import logger

from flashckpt import options
from flashckpt.checkpointer import Checkpointer
from flashckpt.integrations.private.torchtitan import HookedManager
from flashckpt.integrations.stock_saves import StockSaves
from flashckpt.integrations.torchtitan_loader import CheckedLoader
from flashckpt.integrations.torchtitan_weights import load_weights, weights_of
from flashckpt.integrations.user_errors import warn
from flashckpt.options import DISK, MEMORY
from flashckpt.restore.match.plan import Plan
from flashckpt.restore.records import Request, Restored
from flashckpt.state.rng import RngState
from flashckpt_proto.errors import CheckpointWarning, MismatchError, UsageError
from flashckpt_proto.formats import names

_RNG = "flashckpt_rng"  # torchtitan itself saves no random state, and passes over this key


class _Found(NamedTuple):
    """What a restore would find."""

    step: int
    keys: set[Any]
    has_same_ranks: bool


class CheckpointManager(HookedManager):
    """Saves to memory after every step, and to disk when torchtitan's own manager would."""

    @dataclass(kw_only=True, slots=True)
    class Config(stock.CheckpointManager.Config):  # type: ignore[misc]
        memory_interval: int = 1
        """The number of steps between saves to memory."""

        overlap: bool = False
        """Copy the parameters and the optimizer's state while the next forward and backward passes run."""

        replicas: int = 0
        """How many other nodes keep a copy of each save in their memory."""

        check_finite: bool = True
        """Keep the last save that has no new NaN or infinity."""

        allow_pickle: bool = False
        """Save and read values that only pickle can hold. Reading those runs code."""

    resumed: Restored | None = None  # what `load` has restored

    def __init__(self, config: Any, *, model_parts: list[torch.nn.Module], **parts: Any) -> None:
        self._checkpointer: Checkpointer | None = None
        # The agent writes and prunes, so the stock manager needs no thread and no process group.
        super().__init__(
            replace(config, keep_latest_k=0, async_mode="disabled"), model_parts=model_parts, **parts
        )
        if not self.enable:
            return
        self._model_parts = model_parts
        self._memory_interval = options.whole_number("memory_interval", config.memory_interval, 1)
        if self.states[DATALOADER] is not None:
            self.states[DATALOADER] = CheckedLoader(self.states[DATALOADER], config.allow_pickle)
        self._checkpointer = Checkpointer(
            self.folder,
            keep_last=config.keep_latest_k or None,
            overlap=config.overlap,
            replicas=config.replicas,
            rescue=not config.load_only,
            check_finite=config.check_finite,
            allow_pickle=config.allow_pickle,
        )
        self._stock_saves = StockSaves(self._checkpointer)

    def __del__(self) -> None:
        """Does nothing. The stock manager closes here, which would wait for other ranks at any moment."""

    @property
    def checkpointer(self) -> Checkpointer:
        if self._checkpointer is None:
            raise UsageError("Checkpoints are not enabled in this job's config.")
        return self._checkpointer

    @torch.no_grad()
    def save_step(self, step: int, is_due: bool, is_last: bool) -> bool:
        self._stock_saves.make_way(names.step_folder(step))
        if is_last and self.last_save_in_hf:
            self.save_last_step_as_stock(step)
        elif is_last and self.last_save_model_only:
            self._save_weights_alone(step)
        elif is_due or step % self._memory_interval == 0:
            state = {**self._objects(), _RNG: RngState(), **weights_of(self._model_parts)}
            self.checkpointer.save_checkpoint(step, state, DISK if is_due else MEMORY)
        if is_last:
            self.checkpointer.wait()
        return is_due

    def maybe_wait_for_saving(self) -> None:
        if self.enable:
            self.checkpointer.wait()

    @torch.no_grad()
    def resume(self, step: int | None) -> bool:
        is_newest = step is None
        if is_newest and self._stock_saves.names:
            step = self._step_of_newer_stock_save()
        if (found := self._look_at(step)) is None:
            return False
        objects = self._objects()
        if unknown := set(self.exclude_from_loading) - objects.keys():
            raise UsageError(f"exclude_from_loading names {unknown.pop()}, which is not in the state.")
        objects = {key: value for key, value in objects.items() if key not in self.exclude_from_loading}
        if is_newest and found.step and OPTIMIZER in objects and OPTIMIZER not in found.keys:
            found = self._before_last_save(found)
            step = found.step
        if not found.step:  # a seed checkpoint
            objects = {}
        elif _RNG in found.keys and found.has_same_ranks:
            objects[_RNG] = RngState()
        state = {**objects, **weights_of(self._model_parts)}
        self.resumed = self.checkpointer.restore(state, step)
        assert self.resumed
        load_weights(self._model_parts, {key: value for key, value in state.items() if key not in objects})
        logger.info(f"Resumed step {self.resumed.step} from {self.resumed.source}.")
        return True

    def finish(self) -> None:
        """Closes the run. If torchtitan is handling an error, the memory stays warm for the restart."""
        if self._checkpointer and sys.exc_info()[1] is not None:
            self._checkpointer.abort()
        elif self._checkpointer:
            self._checkpointer.close()

    def _objects(self) -> dict[str, Any]:
        return {key: value for key, value in self.states.items() if key != MODEL and value is not None}

    def _save_weights_alone(self, step: int) -> None:
        def exported(value: Any) -> Any:
            is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
            return value.to(self.export_dtype) if is_float else value

        weights = self.states[MODEL].state_dict()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "overlap=True cannot")  # no step follows
            self.checkpointer.save_checkpoint(step, {key: exported(value) for key, value in weights.items()})

    def _step_of_newer_stock_save(self) -> int | None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CheckpointWarning)  # the restore will tell what it passes over
            newest = self.checkpointer.latest()
        name = self._stock_saves.newest_above(newest.step) if newest else None
        return names.parse_step(name) if name else None

    def _look_at(self, step: int | None) -> _Found | None:
        """Returns the top-level keys of the save that a restore would pick, without reading a tensor."""
        seen: list[tuple[set[Any], bool]] = []

        def look(plan: Plan) -> None:
            seen.append((set(plan.saved.children(plan.saved.root)), plan.saved.same_world))

        internals = self.checkpointer.internals
        outcome = internals.read(Request({}, step=step, allow_pickle=internals.allow_pickle, extend=look))
        if outcome is None and step is None:
            internals.resume(Request({}))  # it tells the launcher of the fresh start, and warns of lost saves
        return _Found(outcome.restored.step, *seen[-1]) if outcome else None

    def _before_last_save(self, last: _Found) -> _Found:
        """Returns the save before one that has only the weights, which is all that a finished job leaves."""
        earlier = [step for step in self.checkpointer.steps() if step < last.step]
        found = self._look_at(earlier[-1]) if earlier else None
        if found is None:
            raise MismatchError(
                f"Step {last.step} in {self.folder} has only the model, and there is no earlier save to "
                "resume from. Name it as initial_load_path of a job with another folder."
            )
        warn(
            f"Step {last.step} in {self.folder} has only the model, so the job resumes from step "
            f"{found.step}."
        )
        return found
