"""ByteCheckpoint's calls: `from flashckpt.compat import bytecheckpoint as bcp`."""

from flashckpt.compat.bytecheckpoint.calls import (
    DDPCheckpointer,
    FSDP2Checkpointer,
    FSDPCheckpointer,
    load,
    save,
)

__all__ = ["DDPCheckpointer", "FSDP2Checkpointer", "FSDPCheckpointer", "load", "save"]
