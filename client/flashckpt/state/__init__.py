"""Reads and sets the parts of a training state: tensors, plain values, modules, optimizers and generators.

The adapters are built on these.
"""
