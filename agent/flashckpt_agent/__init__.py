"""The daemon that owns a node's slots and moves their bytes. It knows nothing of torch."""
