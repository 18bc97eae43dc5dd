"""Makes torchtitan's own Trainer run on the CPU, over gloo."""

import sys
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention.flex_attention import create_block_mask


class _Processor:
    """Answers what torchtitan asks of `torch.cuda`."""

    total_memory = 16 << 30

    def __getattr__(self, name):
        answers = {
            "device_count": 1,
            "get_device_name": "cpu",
            "get_device_properties": self,
            "memory_stats": {},
        }
        return lambda *_: answers.get(name, 0)


def _causal_attention(query, key, value, *, scale, enable_gqa, **_):
    """Stands in for flex attention, which has no backward pass on the CPU."""
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query, key, value, is_causal=True, scale=scale, enable_gqa=enable_gqa), None


def _divide_gradients(module, factor, real=FSDPModule.set_gradient_divide_factor):
    real(module, factor)
    module.set_force_sum_reduction_for_comms(True)  # gloo cannot multiply as it sums


if not torch.cuda.is_available():
    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", _Processor()
    sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = MagicMock()  # it needs Triton
    from torchtitan.models.common import attention

    attention._compiled_create_block_mask = create_block_mask
    attention.FlexAttention.compiled_flex_attn = staticmethod(_causal_attention)
    FSDPModule.set_gradient_divide_factor = _divide_gradients
    if not hasattr(dist, "set_timeout"):
        dist.set_timeout = lambda *_: None
