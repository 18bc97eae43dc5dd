"""A save's way back into a state. `restorer` takes all ranks through three stages; `load` does so alone.

find      the save's parts in memory, on peers or on disk, and what they hold
match     that against the live state, as a plan that has changed nothing yet
read      the plan's bytes, verified as they are copied
foreign   other tools' checkpoints, made to look like what `find` gives
"""
