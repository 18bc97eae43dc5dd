"""Keeps a Hugging Face Trainer's saves, each as `checkpoint-N` in `output_dir`."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from flashckpt import options
from flashckpt.adapters.deepspeed import EnginePart, is_engine
from flashckpt.checkpointer import Checkpointer
from flashckpt.integrations.save_folders import AnyPath, make_folder, restore_folder
from flashckpt.integrations.user_errors import warn
from flashckpt.options import StorageType
from flashckpt.restore.records import Request, Restored
from flashckpt.save.folder_terms import FolderTerms
from flashckpt.state.module_loading import ModuleLoader
from flashckpt.state.modules import ModuleState
from flashckpt_proto import catalog
from flashckpt_proto.errors import AbsentError, UsageError
from flashckpt_proto.formats.folder import StepFolder
from flashckpt_proto.storage import open_folder

_BEST = "checkpoint-best"  # the run in which the first release kept the best weights


class TrainerSaves(ExitStack):
    """Holds the Checkpointer of one call of `train`.

    It closes that at the end of its `with` block. After an exception the memory stays for the restart.
    """

    def __init__(self, args: Any, keywords: dict[str, Any]) -> None:
        super().__init__()
        self._options, self._output_dir = keywords, args.output_dir
        limit = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
        keywords = {"keep_last": limit, **keywords}
        checkpointer = Checkpointer(args.output_dir, **keywords)
        if (
            keywords["keep_last"]
            and args.metric_for_best_model
            and not checkpointer.internals.has_current_agents
        ):
            checkpointer.close()
            keywords["keep_last"] = None
            checkpointer = Checkpointer(args.output_dir, **keywords)
            warn(
                "No checkpoint is pruned, because the running agent is too old to keep the best one. "
                "Restart it."
            )
        self._checkpointer = self.enter_context(checkpointer)
        self._prunes_whole_folders = limit is not None
        self.directory, self.internals = checkpointer.directory, checkpointer.internals
        self.omits_frozen = keywords.get("frozen") == "omit"

    def find_stock_folder(self, resume_from_checkpoint: AnyPath | bool | None) -> str | None:
        """Returns the folder to resume from if the stock Trainer wrote it, and otherwise None.

        A job that switches to flashckpt in mid-run starts from such a folder. A flash save always wins.
        """
        if resume_from_checkpoint is True:
            found = [file.parent for file in Path(self.directory).glob(f"checkpoint-*/{TRAINER_STATE_NAME}")]
            found = [folder for folder in found if not _has_flash_save(folder)]
            if not found or self._checkpointer.restore({}):
                return None
            return str(max(found, key=lambda folder: catalog.step_in(folder.name) or 0))
        if resume_from_checkpoint is False or resume_from_checkpoint is None:
            return None
        if not Path(resume_from_checkpoint, TRAINER_STATE_NAME).is_file():
            return None
        return None if _has_flash_save(resume_from_checkpoint) else os.fspath(resume_from_checkpoint)

    def make_folder(self, step: int) -> str:
        """Makes a checkpoint's folder, and returns its path as the stock Trainer spells it."""
        make_folder(f"{self.directory}/checkpoint-{step}")
        return os.path.join(self._output_dir, f"checkpoint-{step}")

    def save(self, trainer_state: Any, state: Any, storage: StorageType, files: Mapping[str, bytes]) -> None:
        step, best = trainer_state.global_step, trainer_state.best_model_checkpoint
        best_step = catalog.step_in(os.path.basename(best)) if best else None
        self.internals.set_folder_terms(FolderTerms(files, self._prunes_whole_folders, best_step))
        metrics = _evaluation_at(step, trainer_state.log_history)
        self._checkpointer.save_checkpoint(step, state, storage, folder=f"checkpoint-{step}", metrics=metrics)

    def wait(self) -> None:
        """Waits until the DISK saves are whole Hugging Face folders. Collective."""
        self._checkpointer.wait()
        group = self.internals.group
        self.internals.collective(
            lambda: group.agree("train()", lambda: None if group.rank else self.internals.wait_for_files())
        )

    def restore(self, state: Any, path: AnyPath | None) -> Restored | None:
        """Restores the save at `path`, which may be another run's. With None, it is the newest, if any."""
        strict = _is_strict(state["model"])
        if path is None:
            return self._checkpointer.restore(state, strict=strict)
        run, name = catalog.locate(path)

        def restore_in(checkpointer: Checkpointer) -> Restored | None:
            return restore_folder(
                checkpointer, lambda its: checkpointer.restore(state, strict=strict, folder=its), name
            )

        if run == self.directory:
            restored = restore_in(self._checkpointer)
        else:
            with Checkpointer(run, **{**self._options, "rescue": False}) as other:
                restored = restore_in(other)
        if restored is None:
            raise AbsentError(f"{path} has no save to resume from.")
        return restored

    def find_best(self, path: str) -> str | None:
        """Returns where a resumed run's best checkpoint is now, or None with a warning if it is gone."""
        here = os.path.join(self._output_dir, os.path.basename(path))  # the run may have been moved
        found = next(filter(os.path.isdir, (path, here)), None)
        if found is None:
            warn(f"{path}, which was the best checkpoint, is gone. The next best one takes its place.")
        return found

    def load_best(self, path: str, model: Any) -> bool:
        """Restores the best weights. Returns False if that folder has no save of ours."""
        state, (run, name) = _weights_alone(model), os.path.split(open_folder(path).location)
        try:
            if run == self.directory:  # this is no resume, so the journal does not hear of it
                request = Request(
                    state, strict=_is_strict(model), allow_pickle=self.internals.allow_pickle, folder=name
                )
                return self.internals.read(request) is not None
            if os.path.basename(run) == _BEST:
                return self.restore(state, run) is not None
            return bool(StepFolder.list(open_folder(path)).committed and self.restore(state, path))
        except AbsentError:
            return False


def _has_flash_save(path: AnyPath) -> bool:
    """Returns whether a folder is ours, even if its save is damaged. Ours have `trainer_state.json` too."""
    listing = StepFolder.list(open_folder(path))
    return bool(listing.committed or listing.has_pending or (listing.files and listing.has_metadata))


def _evaluation_at(step: int, log_history: list[dict[str, Any]]) -> dict[str, float]:
    """Returns the results of this step's evaluation, as far as they can be a save's metrics."""
    found: dict[str, float] = {}
    for entry in takewhile(lambda entry: entry.get("step") == step, reversed(log_history)):
        for name, value in entry.items():
            is_result = name.startswith("eval_") and not name.endswith(("_runtime", "_per_second"))
            if is_result and isinstance(value, int | float) and len(found) < options.MAX_METRICS:
                with suppress(UsageError):
                    found.setdefault(options.metric_name("A metric's name", name), value)
    return found


def _weights_alone(model: Any) -> dict[str, Any]:
    return {"model": EnginePart(model) if is_engine(model) else model}


def _is_strict(model: Any) -> bool:
    """Returns False for a model whose `state_dict` leaves weights out, which the stock Trainer resumes."""
    return is_engine(model) or isinstance(model, EnginePart) or not ModuleLoader(ModuleState(model)).omitted()
