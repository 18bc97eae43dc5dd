"""Holds what the trainer and the agent share: messages, formats, the catalog, storage and errors."""
