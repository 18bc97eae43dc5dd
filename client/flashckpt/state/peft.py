"""What a save must know of a PEFT model.

It notes the configs, so that `export` can make an adapter folder.
"""

import json
from typing import Any

from flashckpt.torch_private.checks import LazyClass

MODEL = LazyClass("peft", "PeftModel", works_with="PEFT 0.22")
CONFIGS = (
    "peft"  # the note on a module: the text of each adapter's adapter_config.json, by the adapter's name
)


def is_model(module: Any) -> bool:
    return isinstance(module, MODEL.if_imported())


def is_replaced_module(key: str) -> bool:
    """Returns whether a weight is PEFT's frozen copy of a trained module. That of a new head is random."""
    return ".original_module." in key


def notes_of(module: Any) -> dict[str, Any]:
    if not is_model(module):
        return {}
    configs = {
        name: {**config.to_dict(), "inference_mode": True} for name, config in module.peft_config.items()
    }
    return {CONFIGS: {name: json.dumps(fields, indent=2, default=_plain) for name, fields in configs.items()}}


def _plain(value: Any) -> Any:
    return sorted(value, key=str) if isinstance(value, set) else str(value)
