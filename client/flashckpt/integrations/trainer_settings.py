"""Lists what tells one experiment of a Hugging Face Trainer from another."""

import os
import re
from collections.abc import Sized
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from flashckpt.integrations import experiments

AFRESH = "give it another output_dir, or call train(resume_from_checkpoint=False)"
# The length of the run and the size of a batch are left out, since a restart may well change those.
_ARGUMENTS = (
    "learning_rate",
    "lr_scheduler_type",
    "warmup_steps",
    "optim",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "max_grad_norm",
    "label_smoothing_factor",
    "seed",
    "data_seed",
)
# The libraries fill these in as they go.
_NOT_SETTINGS = re.compile(
    r"name_or_path|_version|token_id|dtype|architectures|use_cache|inference_mode|problem_type"
)


def settings_of(trainer: Any) -> str:
    """Returns them as `experiments.encode` does. The model must not have been restored yet."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    settings = {name: getattr(trainer.args, name) for name in _ARGUMENTS}
    base = str(getattr(model, "name_or_path", ""))
    if not Path(os.path.realpath(base)).is_relative_to(os.path.realpath(trainer.args.output_dir)) or not base:
        settings["the base model"] = base
    if isinstance(config := getattr(model, "config", None), PreTrainedConfig):
        fields = config.to_dict().items()
        settings |= {f"config.{name}": its for name, its in fields if not _NOT_SETTINGS.search(name)}
    settings[experiments.FROZEN] = None if trainer.is_fsdp_enabled else experiments.hash_frozen(model)
    if isinstance(trainer.train_dataset, Sized) and trainer.args.max_steps <= 0:
        settings["the number of samples"] = len(trainer.train_dataset)
    for adapter, config in getattr(model, "peft_config", {}).items():
        fields = config.to_dict().items()
        settings |= {
            f"{name} of the adapter {adapter}": its for name, its in fields if not _NOT_SETTINGS.search(name)
        }
    return experiments.encode(settings)
