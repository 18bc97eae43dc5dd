"""Provides a Hugging Face `Trainer` whose checkpoints are flash checkpoints. `save_model` stays as it is."""

from collections.abc import Mapping
from typing import Any

import transformers

from flashckpt import options
from flashckpt.integrations.accelerate import check_supported
from flashckpt.integrations.private.transformers import HookedTrainer
from flashckpt.integrations.save_folders import AnyPath
from flashckpt.integrations.trainer_loop import TrainerLoop
from flashckpt.integrations.trainer_saves import TrainerSaves
from flashckpt.integrations.user_errors import check_pickle_allowed, checked_options, warn
from flashckpt.restore.records import Restored
from flashckpt_proto.errors import UsageError

_REFUSED_ARGUMENTS = {
    "save_only_model": "such a save could not be resumed. Call save_model for the weights alone",
    "save_on_each_node": "all nodes must share output_dir",
    "enable_jit_checkpoint": "the agent writes the newest save to disk by itself when the job is stopped",
}


class Trainer(HookedTrainer):
    """A `transformers.Trainer` that saves flash checkpoints. It takes all of that one's arguments, and these.

    For another Trainer class, inherit from both: `class Mine(Trainer, SFTTrainer)`.

    Args:
        memory_every: the number of optimizer steps between saves to memory. `save_strategy` says when to
            save to disk.
        checkpointer_options: keywords for `flashckpt.Checkpointer`.
    """

    resumed: Restored | None = None  # what the last `train` started from

    def __init__(
        self,
        *args: Any,
        memory_every: int = 10,
        checkpointer_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        # Two underscores keep these names apart from those of the Trainer's many subclasses.
        self.__memory_every = options.whole_number("memory_every", memory_every, 1)
        self.__options = checked_options(checkpointer_options)
        self.__has_trained = self.__may_have_unsaved_steps = False
        super().__init__(*args, **kwargs)

    def _flashckpt_validate(self) -> None:
        check_supported(self.accelerator)
        for name, reason in _REFUSED_ARGUMENTS.items():
            if getattr(self.args, name):
                raise UsageError(f"{name} cannot be used with flash checkpoints: {reason}.")
        if self.args.push_to_hub and self.args.hub_strategy != "end":
            warn('Flash checkpoints are not pushed to the Hub, so hub_strategy is taken as "end".')

    def train(
        self,
        resume_from_checkpoint: AnyPath | bool | None = None,
        trial: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Train from the newest save in `output_dir` if there is one, unless given False or a folder."""
        if trial is not None:
            warn("The trials of a hyperparameter search get the Trainer's own checkpoints.")
            return super().train(resume_from_checkpoint, trial, *args, **kwargs)
        resume = resume_from_checkpoint
        if resume is None:  # a call after one that has ended goes on from what the process has
            resume = not self.__has_trained
            if self.__may_have_unsaved_steps and self.state.global_step and self.model_init is None:
                warn(
                    f"The last call of train ended at step {self.state.global_step}, before its first "
                    "save. This one counts from 0, on weights that have been trained that far."
                )
        self.resumed = None
        with TrainerSaves(self.args, self.__options) as saves:
            stock_folder = saves.find_stock_folder(resume_from_checkpoint)
            if stock_folder is not None:
                resume = False  # the Trainer loads that folder itself
                if self.is_fsdp_enabled or self.is_deepspeed_enabled:
                    check_pickle_allowed("The Trainer", stock_folder, self.__options)
            self._flashckpt_hooks = loop = TrainerLoop(self, saves, self.__memory_every, resume)
            self.__has_trained, self.__may_have_unsaved_steps = True, False
            try:
                return super().train(stock_folder, None, *args, **kwargs)
            except BaseException:  # the next call resumes, unless the folder's saves are not this call's
                self.__has_trained = not (loop.has_save or resume is True)
                self.__may_have_unsaved_steps = not loop.has_save
                raise
            finally:
                self._flashckpt_hooks = None


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """A `transformers.Seq2SeqTrainer` that saves flash checkpoints."""
