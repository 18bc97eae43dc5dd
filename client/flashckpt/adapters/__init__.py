"""Adapters convert each kind of live object to tensors and plain values, and back.

A save and a restore understand only containers, plain values, plain tensors and `Sharded` boxes. For anything
else they ask the registry. Every module in this package is imported for it, so a new kind is one new file.
docs/adapters.md shows how to write one.

base          the classes to derive from, and the registry
interfaces    what a save and a restore offer to an adapter
live_state    finds the objects in a state, and gives each its adapter

Tensors:      dtensor, sharded_tensor, tensor_subclass, sparse_tensor, quantized_tensor, numpy_array
Objects:      module, optimizer, stateful_loader, stateful_object, unsupported_engines
Frameworks:   deepspeed, deepspeed_optimizer, megatron, torchtitan_optimizers
Their parts:  module_restore; optimizer_restore, optimizer_checks, parameter_state
"""
