"""Brings a restored `ModelCheckpoint` up to date with the files that it wrote after the save."""

import os
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from flashckpt.integrations.user_errors import warn


def follow_replaced_files(trainer: Any) -> None:
    """Has each callback that names a deleted file take its state from the file that replaced that one."""
    for callback in trainer.checkpoint_callbacks:
        is_local = isinstance(callback, ModelCheckpoint) and "://" not in str(callback.dirpath)
        if not is_local or not (gone := _missing(callback.state_dict())):
            continue
        files = Path(callback.dirpath).rglob(f"*{callback.FILE_EXTENSION}")
        states = (_state_in(file, callback) for file in sorted(files, key=os.path.getmtime, reverse=True))
        if state := next((state for state in states if state and not _missing(state)), None):
            callback.load_state_dict(state)
        else:
            warn(f"ModelCheckpoint's {gone[0]} is gone, so it chooses its best files anew.")
            callback.best_k_models, callback.best_model_score = {}, None
            callback.best_model_path = callback.kth_best_model_path = ""


def _missing(state: dict[str, Any]) -> list[str]:
    paths = [state["best_model_path"], *state.get("best_k_models", ())]
    return [path for path in paths if path and not os.path.exists(path)]


def _state_in(file: Path, callback: Any) -> dict[str, Any] | None:
    """Returns the callback's state in a Lightning checkpoint. It reads no weight and runs no code."""
    with suppress(OSError, RuntimeError, pickle.UnpicklingError, KeyError):
        path = file / "meta.pt" if file.is_dir() else file
        state: dict[str, Any] = torch.load(path, "cpu", weights_only=True, mmap=True)["callbacks"][
            callback.state_key
        ]
        return state if state["best_model_path"] else None
    return None
