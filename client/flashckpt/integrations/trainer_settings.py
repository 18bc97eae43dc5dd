"""Lists what tells one experiment of a Hugging Face Trainer from another."""

from collections.abc import Sized
from typing import Any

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
_NOT_SETTINGS = ("inference_mode", "peft_version", "base_model_name_or_path", "auto_mapping")


def settings_of(trainer: Any) -> str:
    """Returns them as `experiments.encode` does. The model must not have been restored yet."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    settings = {name: getattr(trainer.args, name) for name in _ARGUMENTS}
    settings["the base model"] = getattr(model, "name_or_path", None)
    settings[experiments.FROZEN] = None if trainer.is_fsdp_enabled else experiments.sample_frozen(model)
    if isinstance(trainer.train_dataset, Sized) and trainer.args.max_steps <= 0:
        settings["the number of samples"] = len(trainer.train_dataset)
    for adapter, config in getattr(model, "peft_config", {}).items():
        fields = config.to_dict().items()
        settings |= {
            f"{name} of the adapter {adapter}": its for name, its in fields if name not in _NOT_SETTINGS
        }
    return experiments.encode(settings)
