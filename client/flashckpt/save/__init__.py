"""A state's way into a slot. `saver` takes each save through three stages.

arrange   the state as pieces, and their places in a slot
copy      the pieces into the slot, in the call or beside the training
follow    the sealed save, until it is complete, replicated or committed
"""
