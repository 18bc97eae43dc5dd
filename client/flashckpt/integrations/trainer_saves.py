"""Keeps a Hugging Face Trainer's saves: `checkpoint-N` in `output_dir`, and the best weights apart."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from flashckpt.adapters.deepspeed import EnginePart, is_engine
from flashckpt.checkpointer import Checkpointer
from flashckpt.integrations.save_folders import AnyPath, make_folder, restore_folder
from flashckpt.integrations.user_errors import warn
from flashckpt.options import StorageType
from flashckpt.restore.restorer import Restored
from flashckpt.state.module_loading import ModuleLoader
from flashckpt.state.modules import ModuleState
from flashckpt_proto import catalog
from flashckpt_proto.errors import AbsentError
from flashckpt_proto.formats.folder import StepFolder
from flashckpt_proto.storage import open_folder

_BEST = "checkpoint-best"  # a push to the Hub leaves out folders with such a name


class TrainerSaves(ExitStack):
    """Holds the Checkpointers of one call of `train`.

    It closes them at the end of its `with` block. After an exception their memory stays for the restart.
    """

    def __init__(self, args: Any, options: dict[str, Any]) -> None:
        super().__init__()
        self._options = options
        limit = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
        self._checkpointer = self.enter_context(
            Checkpointer(args.output_dir, **{"keep_last": limit, **options})
        )
        self._best: Checkpointer | None = None
        self.directory = self._checkpointer.directory

    def find_stock_folder(self, resume_from_checkpoint: AnyPath | bool | None) -> str | None:
        """Returns the folder to resume from if the stock Trainer wrote it, and otherwise None.

        A job that switches to flashckpt in mid-run starts from such a folder. A flash save always wins.
        """
        if resume_from_checkpoint is True:
            found = [file.parent for file in Path(self.directory).glob(f"checkpoint-*/{TRAINER_STATE_NAME}")]
            if not found or self._checkpointer.restore({}):
                return None
            return str(max(found, key=lambda folder: catalog.step_in(folder.name) or 0))
        if resume_from_checkpoint is False or resume_from_checkpoint is None:
            return None
        if not Path(resume_from_checkpoint, TRAINER_STATE_NAME).is_file():
            return None
        has_flash_save = StepFolder.list(open_folder(resume_from_checkpoint)).committed
        return None if has_flash_save else os.fspath(resume_from_checkpoint)

    def make_folder(self, step: int) -> None:
        make_folder(f"{self.directory}/checkpoint-{step}")

    def save(self, step: int, state: Any, storage: StorageType) -> None:
        self._checkpointer.save_checkpoint(step, state, storage, folder=f"checkpoint-{step}")

    def wait(self) -> None:
        self._checkpointer.wait()

    def restore(self, state: Any, path: AnyPath | None) -> Restored | None:
        """Restores the save at `path`, which may be another run's. With None, it is the newest, if any."""
        strict = _is_strict(state["model"])
        if path is None:
            return self._checkpointer.restore(state, strict=strict)
        run, name = catalog.locate(path)
        if run == self.directory:
            restored = restore_folder(self._checkpointer, state, name, strict)
        else:
            with Checkpointer(run, **{**self._options, "rescue": False}) as other:
                restored = restore_folder(other, state, name, strict)
        if restored is None:
            raise AbsentError(f"{path} has no save to resume from.")
        return restored

    def save_best(self, step: int, model: Any) -> str:
        """Saves the weights as the best so far, and returns their folder.

        They are a run of their own, so that `save_total_limit` never prunes them.
        """
        self._best_checkpointer().save_checkpoint(step, _weights_alone(model))
        return os.path.join(self.directory, _BEST, f"step-{step}")

    def load_best(self, trainer_state: Any, model: Any) -> bool:
        """Restores the best weights. Returns False if they are in a folder that the stock Trainer wrote."""
        run = os.path.dirname(trainer_state.best_model_checkpoint)
        if os.path.basename(run) != _BEST:
            return False
        if run == os.path.join(self.directory, _BEST):
            restored = self._best_checkpointer().restore(_weights_alone(model), strict=_is_strict(model))
        else:  # the job was resumed from another job's folder
            restored = self.restore(_weights_alone(model), run)
        if restored is None:
            raise AbsentError(f"{trainer_state.best_model_checkpoint}, which had the best weights, is gone.")
        if restored.step != trainer_state.best_global_step:
            warn(
                f"Loaded the weights of step {restored.step}, which were the best before the job resumed, "
                f"in place of those of step {trainer_state.best_global_step}."
            )
        return True

    def _best_checkpointer(self) -> Checkpointer:
        if self._best is None:
            options: dict[str, Any] = {**self._options, "keep_last": 1, "keep_every": None}
            self._best = self.enter_context(Checkpointer(os.path.join(self.directory, _BEST), **options))
        return self._best


def _weights_alone(model: Any) -> dict[str, Any]:
    return {"model": EnginePart(model) if is_engine(model) else model}


def _is_strict(model: Any) -> bool:
    """Returns False for a model whose `state_dict` leaves weights out, which the stock Trainer resumes."""
    return is_engine(model) or isinstance(model, EnginePart) or not ModuleLoader(ModuleState(model)).omitted()
