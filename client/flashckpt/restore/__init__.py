"""The one reader: choose a save, match it to the state, read and verify, apply."""
