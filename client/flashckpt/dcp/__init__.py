"""Storage plug-ins for code that already calls `torch.distributed.checkpoint`."""

from flashckpt.dcp.reader import FlashReader
from flashckpt.dcp.writer import FlashWriter

__all__ = ["FlashReader", "FlashWriter"]
