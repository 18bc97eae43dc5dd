"""Checkpoints that other tools wrote.

A format is a function in `formats.READERS` that lists a checkpoint as a tree of `contents`. That tree is then
indexed like a save of ours, so the one reader matches, reshards and copies it.
"""
