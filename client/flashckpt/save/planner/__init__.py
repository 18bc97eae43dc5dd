"""Decides what a save holds, and where each byte of it goes in the slot.

snapshot         is the state at one instant: its tree, tensors and plain values
tree_builder     walks the state to make that
snapshot_cache   spares that walk for the modules and optimizers that have not changed
omission         decides which frozen weights are left out
layout           gives each piece its place in the slot
ownership        decides which boxes of each tensor this rank saves
partitioner      shares replicated tensors out among their ranks, and samples them
value_records    encodes the plain values
save_plan        joins all that for one save
"""
