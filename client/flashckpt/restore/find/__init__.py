"""Finds the save to restore, and where the bytes of each of its tensors are.

fallback            Decides which save to try next.
pinned_saves        Lists the saves in memory, and keeps the agents from reusing their slots.
peers               Reads from the memory of another node.
parts               Opens one rank's index and data file, wherever they are.
rank_groups         Looks up what the ranks saved at one path of the tree.
checkpoint_reader   Decides which rank's version of an entry this rank gets, and which pieces hold it.
"""
