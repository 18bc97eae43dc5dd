"""The contenders' names, which are also their keys in the results."""

BARE = "bare copy"
RAW = "bare copy, raw write"
OURS = "flashckpt"
BASELINE = "baseline"
TORCH_CHECKPOINTING = "torch-checkpointing"
DLROVER = "DLRover"
DCP_ASYNC_SAVE = "dcp.async_save"
DCP_SAVE = "dcp.save"
TORCH_SAVE = "torch.save"
PEERS = (TORCH_CHECKPOINTING, DLROVER, DCP_ASYNC_SAVE, DCP_SAVE, TORCH_SAVE)

NOT_INSTALLED = "not installed"  # the error of a peer that could not be imported


def with_overlap(name: str) -> str:
    return f"{name}, overlap"
