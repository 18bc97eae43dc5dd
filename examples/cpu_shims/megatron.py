"""Makes Megatron-Core take the CPU for its CUDA device, and work with torch's own Adam."""

import contextlib
import functools
import queue
import sys
from unittest.mock import MagicMock

import torch


def _on_the_cpu(make):
    @functools.wraps(make)
    def made(*arguments, **keywords):
        if str(keywords.get("device")) == "cuda":
            keywords["device"] = "cpu"
        return make(*arguments, **keywords)

    return made


def _type_name(tensor, *arguments, real=torch.Tensor.type, **keywords):
    """Megatron's optimizers tell dtypes apart by names such as `torch.cuda.FloatTensor`."""
    found = real(tensor, *arguments, **keywords)
    return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found


if not torch.cuda.is_available():
    sys.modules["megatron.core.transformer.moe.ops.paged_stash"] = MagicMock()  # it needs Triton
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.optimizer import DistributedOptimizer
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.is_current_stream_capturing = lambda: False
    for name in ("synchronize", "empty_cache", "Stream", "current_stream"):
        setattr(torch.cuda, name, MagicMock())
    for name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, _on_the_cpu(getattr(torch, name)))
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.Tensor.type = _type_name
    CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
    filesystem_async._results_queue = queue.Queue()  # its own would start a process

    def _set_state(
        optimizer, parameter, state, real=DistributedOptimizer._set_main_param_and_optimizer_states
    ):
        """torch's Adam has a `step` for each parameter, which Megatron loads apart."""
        step = optimizer._get_main_param_and_optimizer_states(parameter)["step"]
        real(optimizer, parameter, {**state, "step": step})

    DistributedOptimizer._set_main_param_and_optimizer_states = _set_state
