"""The private names of DeepSpeed: where each of its optimizers keeps the master weights, and how they lie."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from flashckpt.torch_private.checks import LazyClass, require

SUPPORTED = "DeepSpeed 0.19"


def _lazy(module: str, name: str) -> LazyClass:
    return LazyClass(f"deepspeed.runtime.{module}", name, works_with=SUPPORTED)


ENGINE = _lazy("engine", "DeepSpeedEngine")
ZERO_OPTIMIZER = _lazy("base_optimizer", "ZeROOptimizer")
_STAGE_1_AND_2 = _lazy("zero.stage_1_and_2", "DeepSpeedZeroOptimizer")
_STAGE_3 = _lazy("zero.stage3", "DeepSpeedZeroOptimizer_Stage3")
_BF16 = _lazy("bf16_optimizer", "BF16_Optimizer")
_FUSED = _lazy("fp16.fused_optimizer", "FP16_Optimizer")
_UNFUSED = _lazy("fp16.unfused_optimizer", "FP16_UnfusedOptimizer")
_NO_OPTIMIZER = _lazy("utils", "DummyOptim")

_ENGINE_NAMES = (
    *("basic_optimizer", "has_moe_layers", "mp_world_size", "pipeline_parallelism", "zenflow"),
    *("seq_data_parallel_group", "torch_autocast_z0_gradscaler", "_is_gradient_accumulation_boundary"),
)
_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class Range(NamedTuple):
    """The elements of one parameter that a master tensor holds."""

    parameter: nn.Parameter
    start: int  # in the parameter, in row-major order
    length: int
    offset: int  # in the master


def is_partitioned(parameter: Any) -> bool:
    """Returns whether ZeRO-3 has left this rank only a part of the parameter."""
    return hasattr(parameter, "ds_id")


def shape_of(parameter: Any) -> tuple[int, ...]:
    return tuple(parameter.ds_shape if is_partitioned(parameter) else parameter.shape)


def partition_of(parameter: Any) -> torch.Tensor:
    """Returns this rank's flat part of a ZeRO-3 parameter, with its padding."""
    partition: torch.Tensor = parameter.ds_tensor
    return partition


def range_of(parameter: Any, offset: int = 0) -> Range:
    """Returns the elements of a ZeRO-3 parameter that this rank has."""
    size = partition_of(parameter).numel()
    start = size * dist.get_rank(parameter.ds_process_group)
    return Range(parameter, start, max(0, min(size, parameter.ds_numel - start)), offset)


class Engine:
    """One DeepSpeed engine.

    Attributes:
        wrapper: DeepSpeed's optimizer, which has the master weights. It may be `optimizer` itself.
        optimizer: the torch optimizer inside it, or None if the engine does not train.
    """

    def __init__(self, engine: Any) -> None:
        # The engine forwards unknown names to its module, which `hasattr` would find too.
        require(_Own(engine), *_ENGINE_NAMES, works_with=SUPPORTED)
        self.raw, self.wrapper = engine, engine.optimizer
        inner = (
            self.wrapper if isinstance(self.wrapper, Optimizer) else getattr(self.wrapper, "optimizer", None)
        )
        trains = inner is not None and not isinstance(inner, _NO_OPTIMIZER.if_imported())
        self.optimizer: Optimizer | None = inner if trains else None
        self.stage = int(engine.zero_optimization_stage())
        self.group = engine.seq_data_parallel_group

    def _is(self, *kinds: LazyClass) -> bool:
        return any(isinstance(self.wrapper, kind.if_imported()) for kind in kinds)

    def unsupported_mode(self) -> str | None:
        """Returns the name of a mode in which some of the state is out of our reach, if it is in one."""
        engine, wrapper = self.raw, self.wrapper
        offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
        wrappers = (_STAGE_1_AND_2, _STAGE_3, _BF16, _FUSED, _UNFUSED)
        is_known = wrapper is self.optimizer or any(type(wrapper) in kind.if_imported() for kind in wrappers)
        modes = {
            "NVMe offload": any(offload is not None and offload.device == "nvme" for offload in offloads),
            "partial offload": self.stage == 3 and offloads[0] is not None and offloads[0].ratio < 1,
            "pipeline parallelism": engine.pipeline_parallelism,
            "tensor parallelism": engine.mp_world_size > 1 or engine.autotp_size() > 1,
            "expert parallelism": engine.has_moe_layers,
            "ZenFlow": engine.zenflow,
            "quantized frozen weights": engine.zero_quantized_nontrainable_weights(),
            "offloaded states, until `reload_states`": getattr(wrapper, "offloaded_states", None),
            "Muon": "Muon" in type(self.optimizer).__name__,
            type(wrapper).__name__: self.optimizer is not None and not is_known,
        }
        return next((name for name, is_on in modes.items() if is_on), None)

    @property
    def is_flat(self) -> bool:
        """Whether the masters are flat tensors of several parameters."""
        return self.wrapper is not self.optimizer and not self._is(_UNFUSED)

    def masters(self) -> list[torch.Tensor]:
        """Returns the tensors that the optimizer steps in place of the module's parameters."""
        wrapper = self.wrapper
        if self.optimizer is None or wrapper is self.optimizer:
            return []
        if self._is(_STAGE_3):
            return list(wrapper.fp32_partitioned_groups_flat)
        return [master for group in self.optimizer.param_groups for master in group["params"]]

    def ranges(self) -> list[list[Range]]:
        """Returns what each of `masters` holds. A parameter that other ranks hold has an empty range."""
        wrapper, masters = self.wrapper, self.masters()
        if not masters:
            return []
        if self._is(_STAGE_3):
            return [
                list(map(range_of, group, accumulate((partition_of(p).numel() for p in group), initial=0)))
                for group in wrapper.fp16_groups
            ]
        if not self.is_flat:
            return [[Range(p, 0, p.numel(), 0)] for group in wrapper.fp16_groups for p in group]
        if self._is(_STAGE_1_AND_2):
            groups, offsets = wrapper.round_robin_bit16_groups, wrapper.round_robin_bit16_offsets
        else:
            groups = wrapper.bf16_groups if self._is(_BF16) else wrapper.fp16_groups
            offsets = [accumulate((p.numel() for p in group), initial=0) for group in groups]
        rank = dist.get_rank(self.group) if self.stage else 0
        return [
            [_cut(p, at - rank * master.numel(), master.numel()) for p, at in zip(group, its_offsets)]
            for master, group, its_offsets in zip(masters, groups, offsets, strict=True)
        ]

    def masters_are_the_weights(self) -> bool:
        """Returns whether the optimizer steps the weights' own memory, as ZeRO-3 does in fp32."""
        weights = self.wrapper.fp16_partitioned_groups_flat if self.stage == 3 and self.optimizer else []
        return all(master is weight for master, weight in zip(self.masters(), weights or [None]))

    def list_masters(self, are_listed: bool) -> None:
        """Puts ZeRO-3's masters into the optimizer's groups, or takes them out as between steps."""
        if self.stage == 3 and self.optimizer:
            self.wrapper._clear_fp32_optimizer_param_groups()
            if are_listed:
                self.wrapper._set_fp32_optimizer_param_groups()

    @contextmanager
    def masters_listed(self) -> Iterator[None]:
        try:
            self.list_masters(True)
            yield
        finally:
            self.list_masters(False)

    def drop_gathered_weights(self) -> None:
        """Makes ZeRO-3 gather the persistent parameters anew now, and the others at their next use."""
        if self.stage == 3:
            offload = getattr(self.wrapper, "parameter_offload", self.wrapper)
            offload.partition_all_parameters()
            for parameter in self.raw.module.parameters():
                parameter.ds_secondary_tensor = None
            if persistent := offload.persistent_parameters:
                persistent[0].all_gather(persistent)

    def relink_optimizer_state(self) -> None:
        """Points DeepSpeed's views for `safe_get_full_optimizer_state` at the restored state."""
        if self._is(_STAGE_1_AND_2, _BF16):
            self.wrapper._hp_optimizer_states_linked = False
            if self.optimizer and self.optimizer.state:
                self.wrapper._lazy_init_hp_params_optimizer_state()

    def loss_scale(self) -> dict[str, Any]:
        """Returns the running values of a dynamic loss scaler, which has one of two classes."""
        scaler = self._dynamic_scaler()
        return {name: getattr(scaler, name) for name in _SCALER_STATE if hasattr(scaler, name)}

    def set_loss_scale(self, saved: dict[str, Any]) -> None:
        for name in self.loss_scale().keys() & saved.keys():
            setattr(self._dynamic_scaler(), name, saved[name])

    def helpers(self) -> dict[str, Any]:
        """Returns the engine's other objects that have a state of their own."""
        engine = self.raw
        has_curriculum = engine.training_dataloader is not None and engine.curriculum_learning_enabled()
        found = {
            "lr_scheduler": engine.lr_scheduler,
            "grad_scaler": engine.torch_autocast_z0_gradscaler
            or getattr(self.wrapper, "torch_autocast_gradscaler", None),
            "data_sampler": engine.training_dataloader.data_sampler if has_curriculum else None,
            "random_ltd": engine.random_ltd_scheduler if engine.random_ltd_enabled() else None,
        }
        return {name: helper for name, helper in found.items() if helper is not None}

    def accumulation_steps(self) -> int:
        """Returns how many micro steps make one step, or 1 if the script decides that, as Accelerate does."""
        engine = self.raw
        counts = engine._is_gradient_accumulation_boundary is None and engine.managed_gradient_accumulation()
        return int(engine.gradient_accumulation_steps()) if counts else 1

    def _dynamic_scaler(self) -> Any:
        if config := getattr(self.wrapper, "loss_scale_config", None):
            return config if config.dynamic_loss_scale else None
        scaler = getattr(self.wrapper, "loss_scaler", None)
        return scaler if scaler is not None and scaler.dynamic else None


class _Own:
    """An object's own attributes, without those that its `__getattr__` would find."""

    def __init__(self, owner: Any) -> None:
        vars(self).update(vars(owner), __name__=type(owner).__name__)


def _cut(parameter: nn.Parameter, position: int, size: int) -> Range:
    """Returns the range of a parameter that starts at `position` of a master with `size` elements."""
    first, last = max(position, 0), min(position + parameter.numel(), size)
    return (
        Range(parameter, first - position, last - first, first) if first < last else Range(parameter, 0, 0, 0)
    )
