"""Live training state as a tree of tensors and plain values."""
