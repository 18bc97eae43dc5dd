"""Shared memory: segments, the budget that they count against, and their checksums."""
