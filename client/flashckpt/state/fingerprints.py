"""Cheap summaries of a module and of an optimizer, which tell whether its last snapshot still holds.

A fingerprint is taken from the live object at every save. It covers everything that the object's adapter
would read, apart from the tensors' own properties, which the snapshot cache guards. Where an adapter would
run code that is not torch's own, there is no fingerprint, and the object is asked for its state each time.
"""

import weakref
from collections.abc import Iterator
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not, itemgetter, not_
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer

from flashckpt.state.containers import SCALARS
from flashckpt.state.sharding.shard_spec import group_ranks
from flashckpt.state.tensors import PLAIN
from flashckpt.torch_private import fsdp1, modules, optimizers
from flashckpt.torch_private.distributed import DTENSOR, dtensor_columns
from flashckpt.torch_private.module_tables import read_tables

_requires_grad = attrgetter("requires_grad")


class Fingerprint(NamedTuple):
    """An object as it is now.

    `structure` is kept until the next save and compared with `==`. It refers to no tensor and to no module,
    so it keeps no memory alive.
    """

    structure: list[Any]
    tensors: list[torch.Tensor]  # the plain tensors whose memory holds the state
    scalars: list[Any]  # the plain values among an optimizer's state, in the order of its parameters
    stepped: list[torch.Tensor]  # an optimizer's parameters and state tensors, as it holds them


def of_module(module: nn.Module) -> Fingerprint | None:
    """Returns the module's fingerprint, or None if only its `state_dict` can tell what it holds."""
    if (tables := read_tables(module)) is None:
        return None
    # Parameters go by identity, because that is how an optimizer's state gets their names.
    structure: list[Any] = [tables.structure, list(map(id, tables.parameters))]
    parameters = list(compress(tables.parameters, map(is_not, tables.parameters, repeat(None))))
    structure.append(list(map(_requires_grad, parameters)))
    # A buffer that is also a parameter is saved as one. With these classes apart, none can be both.
    if torch.Tensor in map(type, parameters) or nn.Parameter in map(type, tables.buffers):
        structure += [list(map(id, tables.buffers)), list(map(type, tables.buffers))]
    shards: list[torch.Tensor] = []
    for index, wrapper in _wrappers(tables.modules, tables.classes):
        structure.append((index, _describe_wrapper(wrapper, shards)))
    tensors = _local_tensors(parameters + tables.buffers, structure)
    return None if tensors is None else Fingerprint(structure, shards + tensors, [], [])


def of_optimizer(optimizer: Optimizer) -> Fingerprint | None:
    """Returns the fingerprint of a stock optimizer's per-parameter state, or None if that has unusual values.

    The settings of its groups, such as the learning rate, are not covered: they are read at every save.
    """
    if isinstance(optimizer, optimizers.ZERO_REDUNDANCY.if_imported()):  # its state is an inner optimizer's
        return None
    groups = list(map(itemgetter("params"), optimizer.param_groups))
    parameters = list(chain.from_iterable(groups))
    identities = list(map(id, parameters))
    # Looking a tensor up in `state` would call into Python for its hash.
    by_identity = dict(zip(map(id, optimizer.state), optimizer.state.values()))
    has_state = list(map(by_identity.__contains__, identities))
    states = list(map(by_identity.__getitem__, compress(identities, has_state)))
    if not {dict}.issuperset(map(type, states)):
        return None
    keys = list(chain.from_iterable(states))
    if not {str}.issuperset(map(type, keys)):  # 1 and True are equal, but are not saved alike
        return None
    structure: list[Any] = [list(map(len, groups)), identities, has_state, list(map(len, states)), keys]
    values = list(chain.from_iterable(map(dict.values, states)))
    scalars = []
    if not SCALARS.isdisjoint(map(type, values)):
        is_scalar = list(map(SCALARS.__contains__, map(type, values)))
        structure.append(is_scalar)
        scalars, values = list(compress(values, is_scalar)), list(compress(values, map(not_, is_scalar)))
    tensors = _local_tensors(values, structure)
    # A save notes which state is not sharded like its parameter, so the parameters' layouts count too.
    if tensors is None or _local_tensors(parameters, structure) is None:
        return None
    return Fingerprint(structure, tensors, scalars, parameters + values)


def _local_tensors(values: list[Any], structure: list[Any]) -> list[torch.Tensor] | None:
    """Returns the plain tensors that hold the values' memory, or None if a value is of another kind.

    The layouts of the DTensors among them are added to `structure`.
    """
    kinds = list(map(type, values))
    others = set(kinds) - PLAIN
    if not others:
        return values
    if others != set(DTENSOR.if_imported()):
        return None
    is_distributed = list(map(is_, kinds, repeat(others.pop())))
    meshes, layouts, local = dtensor_columns(list(compress(values, is_distributed)))
    mesh_ids = list(map(id, meshes))
    structure += [is_distributed, layouts, mesh_ids]
    structure += map(_identity, dict(zip(mesh_ids, meshes)).values())
    if not PLAIN.issuperset(map(type, local)):  # such as the result of an unfinished collective
        return None
    return [*compress(values, map(not_, is_distributed)), *local]


def _wrappers(submodules: list[nn.Module], classes: list[type]) -> Iterator[tuple[int, nn.Module]]:
    """Yields the wrappers that change a module's keys or its spread over ranks, each with its index."""
    found = {kind for kind in set(classes) if issubclass(kind, _wrapper_classes())}
    return compress(enumerate(submodules), map(found.__contains__, classes)) if found else iter(())


def _wrapper_classes() -> tuple[type, ...]:
    lazy = (modules.COMPILED, modules.ACTIVATION_WRAPPER, fsdp1.WRAPPER)
    return (DistributedDataParallel, DataParallel, *chain.from_iterable(kind.if_imported() for kind in lazy))


def _describe_wrapper(wrapper: nn.Module, shards: list[torch.Tensor]) -> list[Any]:
    """Returns what a save reads of a wrapper. The tensors that FSDP1 keeps aside are added to `shards`."""
    found: list[Any] = [_identity(type(wrapper))]
    if isinstance(wrapper, DistributedDataParallel):
        found += [group_ranks(wrapper.process_group), set(wrapper.parameters_to_ignore)]
    elif isinstance(wrapper, fsdp1.WRAPPER.if_imported()):
        found.append(wrapper.mixed_precision.buffer_dtype)  # type: ignore[union-attr]
        if handle := fsdp1.handle_of(wrapper):
            originals = handle.original_parameters or []
            found += [_identity(handle.raw), handle.is_summoned, handle.is_gathered()]
            found += [id(handle.flat_parameter), list(map(id, originals))]
            # An original whose `data` was replaced is newer than the shard. Its address shows that.
            found.append(list(map(torch.Tensor.data_ptr, originals)))
            shards.append(handle.local_shard())
    return found


def _identity(thing: Any) -> tuple[int, "weakref.ref[Any]"]:
    """Returns a value that is equal only for the same object, even if a later object gets its address."""
    return id(thing), weakref.ref(thing)
