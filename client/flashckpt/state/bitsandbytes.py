"""Loads bitsandbytes' 4-bit layers. Their state dict has the scales, but their loader does not take them."""

import sys
from typing import Any

from torch import nn

from flashckpt.torch_private.checks import LazyClass

LINEAR_4BIT = LazyClass("bitsandbytes.nn", "Linear4bit", works_with="bitsandbytes 0.51")


def load_quantization(layer: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A load pre-hook that gives a layer the saved scales, without which its codes would mean nothing."""
    weight: Any = layer.weight
    key = f"{prefix}weight"
    scale_keys = [name for name in state_dict if name.startswith(f"{key}.")]
    if not scale_keys or key not in state_dict:
        return
    parts = {name.removeprefix(f"{key}."): state_dict.pop(name) for name in scale_keys}
    saved = sys.modules["bitsandbytes.functional"].QuantState.from_dict(parts, device=weight.device)
    shape = weight.quant_state.shape if weight.bnb_quantized else weight.shape
    if tuple(saved.shape) != tuple(shape):
        raise ValueError(f"{key} is {list(saved.shape)} in the checkpoint and {list(shape)} here")
    if not weight.bnb_quantized:
        weight.data = state_dict[key].to(weight.device)
    weight.quant_state, weight.bnb_quantized = saved, True
    weight.blocksize, weight.quant_type = saved.blocksize, saved.quant_type
    weight.compress_statistics = saved.nested
    layer.quant_state = saved
