"""Lets frameworks that assume a GPU train on the CPU. A job on GPUs needs none of this.

Import a module of this package before its framework. On a machine with CUDA it changes nothing.
"""
