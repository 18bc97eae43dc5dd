"""Gives each of a Trainer's checkpoints the files of a stock one: weights, configs, tokenizer and state."""

import os
import pickle
import tempfile
from contextlib import suppress
from typing import Any

import torch
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from flashckpt.integrations import pretrained_files
from flashckpt.integrations.private import transformers as private
from flashckpt.integrations.user_errors import warn
from flashckpt.internals import CheckpointerInternals
from flashckpt.state.sharding.dtensors import is_dtensor
from flashckpt_proto.catalog import attached_files
from flashckpt_proto.formats import attachments
from flashckpt_proto.formats.folder import StepFolder
from flashckpt_proto.storage import open_folder


class TrainerFiles:
    """Rank 0 attaches the files to each save, for the agent to write. Making one is collective.

    Where only the script's own code can write the weights, the Trainer does that at each DISK save instead,
    on the training thread.
    """

    def __init__(self, trainer: Any, internals: CheckpointerInternals, *, omits_frozen: bool) -> None:
        self._trainer, self._is_first = trainer, internals.group.rank == 0
        self._model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        self._is_sharded = (
            trainer.is_fsdp_enabled
            or trainer.is_deepspeed_enabled
            or any(map(is_dtensor, self._model.parameters()))
        )
        self._files: pretrained_files.PretrainedFiles | None = None
        self._configuration, self._has_warned = "", False
        self._others: dict[str, bytes] = {}
        self._folder: str | None = None  # of the DISK save that is about to be made
        self._before_callbacks: dict[str, int] = {}  # its files, with their times
        self._agent_writes = internals.has_current_agents
        self._has_written = False
        keys, is_adapter = internals.collective(
            lambda: internals.group.agree("train()", self._describe, lambda found: found[0])
        )
        self._has_own_saving = private.overrides_saving(trainer)
        self._trainer_writes = not keys or self._has_own_saving or not self._agent_writes
        self._may_omit_weights = omits_frozen and not is_adapter
        if is_adapter:
            internals.never_omit(keys)
        if self._omits_weights() and not self._trainer_writes:
            warn(
                'While some of this model is frozen, a checkpoint with frozen="omit" lacks that and so gets '
                "no model.safetensors. `save_model` writes a whole one."
            )

    def begin(self, folder: str) -> None:
        """Readies the folder of a DISK save. It is cleared now, so that all the callbacks put there stays."""
        self._refresh()
        self._folder = folder
        if self._is_first:
            listing = StepFolder.list(open_folder(folder))
            attached_files.remove_made(listing, listing.save_ids)
            attached_files.remove_stock_checkpoint(listing)
            self._before_callbacks = _times_in(folder)
        self._has_written = self._trainer_writes or (self._is_first and not (self._files or self._is_sharded))
        if self._has_written:
            self._write_now(folder)

    def attachments(self, trainer_state: str) -> dict[str, bytes]:
        """Returns those of the save that is about to be made.

        The Trainer's state is always among them, since a folder that had it before the commit would pass for
        a stock checkpoint.
        """
        folder, has_written = self._folder, self._has_written
        self._folder, self._has_written = None, False
        if not (self._is_first and self._agent_writes):
            return {}
        found = {attachments.FILE + TRAINER_STATE_NAME: attachments.pack(trainer_state.encode())}
        if has_written:
            return found
        self._refresh()
        others = dict(self._others)
        if self._files and not (self._has_own_saving or self._omits_weights()):
            others |= self._files.attachments
        if folder:  # a callback's version of a file stays
            for name, _ in _times_in(folder).items() - self._before_callbacks.items():
                others.pop(attachments.FILE + name, None)
                others.pop(attachments.WEIGHTS + name, None)
        return found | others

    def _omits_weights(self) -> bool:
        return self._may_omit_weights and not all(each.requires_grad for each in self._model.parameters())

    def _describe(self) -> tuple[list[str], bool]:
        if not self._is_first:
            return [], False
        self._refresh()
        trainer = self._trainer
        with tempfile.TemporaryDirectory() as scratch:
            processor = trainer.processing_class
            if processor is None:
                processor = getattr(trainer.data_collator, "tokenizer", None)
            if hasattr(processor, "save_pretrained"):
                processor.save_pretrained(scratch)
            try:
                torch.save(trainer.args, os.path.join(scratch, TRAINING_ARGS_NAME))
            except (pickle.PicklingError, AttributeError, TypeError):  # such as those of a local class
                os.remove(os.path.join(scratch, TRAINING_ARGS_NAME))
            self._others = pretrained_files.files_in(scratch)
        return (self._files.keys, self._files.is_adapter) if self._files else ([], False)

    def _refresh(self) -> None:
        if self._is_first and pretrained_files.configuration_of(self._model) != self._configuration:
            self._files = pretrained_files.describe(self._trainer.model_wrapped, self._model)
            self._configuration = pretrained_files.configuration_of(self._model)  # which that has completed

    def _write_now(self, folder: str) -> None:
        """Has the Trainer write the files. If it cannot, the save is still made, as it needs none of them."""
        try:
            private.save_model_for_checkpoint(self._trainer, folder)
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                warn(f"{folder} can be resumed, but lacks its Hugging Face files: {error!r}")


def _times_in(folder: str) -> dict[str, int]:
    with suppress(OSError), os.scandir(folder) as entries:
        return {entry.name: entry.stat().st_mtime_ns for entry in entries}
    return {}
