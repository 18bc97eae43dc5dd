"""Other checkpoint tools' calls, on top of `Checkpointer`."""
