"""Reads a save back into a state.

`restorer` takes all ranks through the stages below together, and `load` runs it in one process with no agent.
`records` has their requests and results.

find      Finds each rank's part of a save, in memory, on a peer or on disk, and tells what it holds.
match     Matches that to the live state. The result is a plan, and nothing has been changed yet.
read      Copies the plan's bytes into their tensors, and verifies them on the way.
foreign   Presents other tools' checkpoints as `find` presents ours, so that the later stages serve both.
"""
