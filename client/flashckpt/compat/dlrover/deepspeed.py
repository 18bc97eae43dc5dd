"""The counterpart of DLRover's `DeepSpeedCheckpointer`, whose calls are those of a DeepSpeed engine."""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from flashckpt.adapters.deepspeed import EnginePart, is_engine
from flashckpt.checkpointer import Checkpointer
from flashckpt.compat.dlrover.checkpointers import BaseCheckpointer
from flashckpt.compat.dlrover.paths import Path
from flashckpt.compat.dlrover.strategies import Strategy
from flashckpt.compat.notices import no_effect
from flashckpt.options import DISK, StorageType
from flashckpt_proto import catalog
from flashckpt_proto.errors import AbsentError, UsageError
from flashckpt_proto.storage import open_folder

_CLIENT_STATE = "client_state"
_LATEST = "latest"  # the file in which DeepSpeed names its newest checkpoint


class DeepSpeedCheckpointer(BaseCheckpointer):
    """Saves an engine with no gather, and loads it on any number of ranks and under any ZeRO stage."""

    def __init__(
        self,
        engine: Any,
        checkpoint_dir: Path,
        comm_backend: str = "",
        deletion_strategy: Strategy | None = None,
        save_timeout: float = 600,
        *,
        allow_pickle: bool = False,
    ) -> None:
        if not is_engine(engine):
            raise UsageError(
                f"engine must be what deepspeed.initialize returns, not a {type(engine).__name__}."
            )
        super().__init__(
            checkpoint_dir,
            comm_backend,
            deletion_strategy,
            None,
            timeout=save_timeout,
            allow_pickle=allow_pickle,
        )
        self.engine = engine
        self._strict, self._loaded_from = True, ""

    def save_checkpoint(
        self,
        save_dir: Path,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        storage_type: StorageType = DISK,
    ) -> None:
        """Saves into the folder `tag` of `save_dir`, by default `global_stepN`."""
        if not save_latest:
            no_effect("save_latest", save_latest, "a load with no tag always takes the newest save")
        name = f"global_step{self.engine.global_steps}" if tag is None else str(tag)
        step = catalog.step_in(name)
        state = {"model": self.engine, _CLIENT_STATE: dict(client_state or {})}
        path = os.path.join(save_dir, name)
        self._save(self.engine.global_steps if step is None else step, state, path, storage_type)

    def load_checkpoint(
        self,
        load_dir: Path,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., object] | None = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Returns the save's folder and its `client_state`, or two Nones if nothing was ever saved."""
        if custom_load_fn is not None:
            raise UsageError(
                "custom_load_fn is not supported: the weights are read straight into the module."
            )
        trains = not load_module_only
        part = EnginePart(
            self.engine, trains and load_optimizer_states, trains and load_lr_scheduler_states, trains
        )
        state, self._strict = {"model": part, _CLIENT_STATE: None}, load_module_strict
        folder, absent = open_folder(load_dir), None
        stock_files = folder.list() if tag is None else folder.child(str(tag)).list()
        has_stock = any(name == _LATEST or name.endswith("_model_states.pt") for name in stock_files)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings(
                    "ignore", ".*a fresh start, but DeepSpeed has saved"
                )  # that is read below
                found = self._read_from(folder.location, tag, state)
            if found:
                return self._loaded_from, state[_CLIENT_STATE]  # type: ignore[return-value]
        except AbsentError as error:
            absent = error
        if not has_stock:
            if absent:
                raise absent
            return None, None
        if not self._options["allow_pickle"]:
            raise UsageError(
                f"DeepSpeed wrote the checkpoint in {folder.location} with pickle, and reading that runs "
                "code. If you trust it, pass allow_pickle=True."
            )
        options = (load_module_strict, load_optimizer_states, load_lr_scheduler_states, load_module_only)
        return tuple(self.engine.load_checkpoint(load_dir, tag, *options))

    def _read_from(self, location: str, tag: object, state: dict[str, Any]) -> bool:
        if tag is not None:
            return self._resume(state, f"{location}/{tag}") is not None
        if location == self._folder.location:
            return self._read(self._checkpointer, state, None, None) is not None
        if not catalog.is_run(location):
            return False
        with Checkpointer(location, rescue=False, **self._options) as other:
            return self._read(other, state, None, None) is not None

    def _read(self, checkpointer: Checkpointer, state: Any, step: int | None, name: str | None) -> Any:
        if (restored := checkpointer.restore(state, step, strict=self._strict, folder=name)) is None:
            return None
        self._loaded_from = f"{checkpointer.directory}/{restored.folder}"
        return state
