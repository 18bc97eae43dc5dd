"""Refuses objects whose `state_dict` lacks their tensors. A save of one would hold nothing to resume from."""

from typing import Any, NoReturn

from flashckpt.adapters.base import ObjectAdapter
from flashckpt_proto.errors import UnsupportedValueError
from flashckpt_proto.formats.tree import dotted


class MegatronOptimizerAdapter(ObjectAdapter):
    """Refuses Megatron's distributed optimizer, alone or in a chain."""

    priority = 1

    @classmethod
    def handles(cls, value: Any) -> bool:
        names = {base.__name__ for base in type(value).__mro__ if base.__module__.startswith("megatron.")}
        if "ChainedOptimizer" in names:
            return any(map(cls.handles, value.chained_optimizers))
        return "DistributedOptimizer" in names

    def read(self) -> NoReturn:
        raise UnsupportedValueError(
            f"{dotted(self.path)} is Megatron's distributed optimizer, whose `state_dict` lacks the moments "
            "and the master weights. Put its `sharded_state_dict()` in the state."
        )
