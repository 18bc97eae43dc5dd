"""Where a Hugging Face Trainer's saves go: `checkpoint-N` in `output_dir`, and the best weights apart."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from flashckpt.checkpointer import Checkpointer
from flashckpt.integrations import settings
from flashckpt.options import StorageType
from flashckpt.restore.restorer import Restored
from flashckpt_proto import catalog
from flashckpt_proto.errors import AbsentError, UsageError
from flashckpt_proto.formats.folder import StepFolder
from flashckpt_proto.storage import open_folder

_BEST = "checkpoint-best"  # so named that a push to the Hub leaves it out
_REFUSED = {
    "save_only_model": "such a save could not be resumed. Call save_model for the weights alone",
    "save_on_each_node": "all nodes must share output_dir",
    "enable_jit_checkpoint": "the agent writes the newest save to disk by itself when the job is stopped",
}


def check_arguments(args: Any) -> None:
    for name, reason in _REFUSED.items():
        if getattr(args, name):
            raise UsageError(f"{name} cannot be used with flash checkpoints: {reason}.")
    if args.push_to_hub and args.hub_strategy != "end":
        settings.warn('Flash checkpoints are not pushed to the Hub, so hub_strategy is taken as "end".')


class TrainerSaves(ExitStack):
    """The runs of one call of `train`. Leaving it by an exception keeps their memory for the restart."""

    def __init__(self, args: Any, options: dict[str, Any]) -> None:
        super().__init__()
        self._options = options
        limit = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
        self._run = self.enter_context(Checkpointer(args.output_dir, **{"keep_last": limit, **options}))
        self._best: Checkpointer | None = None
        self.directory = self._run.directory

    def stock_folder(self, wanted: settings.Path | bool | None) -> str | None:
        """A job that switches in mid-run starts from a folder that the Trainer itself wrote."""
        if wanted is True:
            found = [file.parent for file in Path(self.directory).glob(f"checkpoint-*/{TRAINER_STATE_NAME}")]
            if not found or self._run.restore({}):
                return None
            return str(max(found, key=lambda folder: catalog.step_in(folder.name) or 0))
        if isinstance(wanted, bool | None) or not Path(wanted, TRAINER_STATE_NAME).is_file():
            return None
        saved_again = StepFolder.list(open_folder(wanted)).committed
        return None if saved_again else os.fspath(wanted)

    def make_folder(self, step: int) -> None:
        settings.make_folder(f"{self.directory}/checkpoint-{step}")

    def save(self, step: int, state: Any, storage: StorageType) -> None:
        self._run.save_checkpoint(step, state, storage, folder=f"checkpoint-{step}")

    def wait(self) -> None:
        self._run.wait()

    def restore(self, state: Any, path: settings.Path | None) -> Restored | None:
        """From the newest save, or from `path`, which may be another run's."""
        if path is None:
            return self._run.restore(state)
        run, name = catalog.locate(path)
        if run == self.directory:
            restored = settings.restore(self._run, state, name)
        else:
            with Checkpointer(run, **{**self._options, "rescue": False}) as other:
                restored = settings.restore(other, state, name)
        if restored is None:
            raise AbsentError(f"{path} has no save to resume from.")
        return restored

    def keep_best(self, step: int, model: Any) -> str:
        self._best_run().save_checkpoint(step, {"model": model})
        return os.path.join(self.directory, _BEST, f"step-{step}")

    def load_best(self, state: Any, model: Any) -> bool:
        """False if the best is in a folder that the Trainer itself wrote."""
        run, _ = os.path.split(state.best_model_checkpoint)
        if os.path.basename(run) != _BEST:
            return False
        if run != os.path.join(self.directory, _BEST):  # the job was resumed from another one's folder
            restored = self.restore({"model": model}, run)
        else:
            restored = self._best_run().restore({"model": model})
        if restored is None:
            raise AbsentError(f"{state.best_model_checkpoint}, which had the best weights, is gone.")
        if restored.step != state.best_global_step:
            settings.warn(
                f"Loaded the weights of step {restored.step}, which were the best before the job resumed, "
                f"in place of those of step {state.best_global_step}."
            )
        return True

    def _best_run(self) -> Checkpointer:
        if self._best is None:
            options: dict[str, Any] = {**self._options, "keep_last": 1, "keep_every": None}
            self._best = self.enter_context(Checkpointer(os.path.join(self.directory, _BEST), **options))
        return self._best
