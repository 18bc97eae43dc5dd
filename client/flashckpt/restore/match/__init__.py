"""Matches a save to the live state, which decides what to read and what to do afterwards.

key_mapping   respells the keys of a save that did not come from a live state
plan          walks the saved tree and the live one together
saved_node    lets an adapter plan the restore of its object
targets       finds the reads that fill each tensor
tensor_dicts  does that for a whole dict of tensors at once
refilling     puts plain values into the live ones
"""
