"""The adapter for `DTensor`, which FSDP2 and tensor parallelism use."""

from typing import Any

from flashckpt.adapters.base import TensorAdapter
from flashckpt.state.sharding import dtensors
from flashckpt.state.sharding.shard_spec import Sharded


class DTensorAdapter(TensorAdapter):
    """Tells a DTensor as the boxes that this rank holds. It does not communicate."""

    @classmethod
    def handles(cls, value: Any) -> bool:
        return dtensors.is_dtensor(value)

    def read(self) -> Sharded:
        return dtensors.local_boxes(self.value)
