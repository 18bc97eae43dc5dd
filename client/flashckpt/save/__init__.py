"""From a state to a sealed slot: snapshot, layout, copy, seal, and the wait for its outcome."""
