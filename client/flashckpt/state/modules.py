"""Reads a live module's entries, under the keys that it would have without its wrappers."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from flashckpt.state.sharding import fsdp1
from flashckpt.state.sharding.flat_ranges import Flat, Member
from flashckpt.state.sharding.shard_spec import Ranks, Sharded, group_ranks
from flashckpt.torch_private import deepspeed
from flashckpt.torch_private import fsdp1 as fsdp1_private
from flashckpt.torch_private import modules as private
from flashckpt_proto.errors import UnsupportedValueError


class ModuleState:
    """One module's `state_dict`, taken without gathering any sharded parameter.

    Parameters that ZeRO-3 has partitioned are refused, unless `boxes_of_partitioned` describes them.

    Attributes:
        entries: the state dict under plain keys. Its tensors are the module's own, or views of them.
        names: each parameter's plain key, by its `id`.
        replicas: the ranks on which DDP keeps a parameter equal, by its `id`.
        flats: what a parameter that FSDP1 has flattened stands for, by its `id`.
        copies: the entries that had to be copied, each with its original.
    """

    def __init__(
        self, module: nn.Module, boxes_of_partitioned: Callable[[Any], Sharded] | None = None
    ) -> None:
        self._boxes_of_partitioned = boxes_of_partitioned
        self.names: dict[int, str] = {}
        self.replicas: dict[int, Ranks] = {}
        self.flats: dict[int, Flat] = {}
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._frozen_keys: set[str] = set()
        self._frozen_members: set[Member] = set()  # of FSDP1's flat parameters
        self._plain_prefixes: dict[str, str] = {}  # by the prefix that `state_dict` gives the same module
        self._fsdp_class = fsdp1_private.WRAPPER.if_imported()
        self._child_of_wrapper = (
            (DistributedDataParallel, "module"),
            (DataParallel, "module"),
            (private.COMPILED.if_imported(), private.COMPILED_CHILD),
            (self._fsdp_class, fsdp1_private.WRAPPED_CHILD),
        )
        self._wrapper_classes = tuple(kind for kind, _ in self._child_of_wrapper)
        self._activation_wrapper_class = private.ACTIVATION_WRAPPER.if_imported()
        submodules = list(module.modules()) if self._fsdp_class else []
        self._fsdp_wrappers = [inner for inner in submodules if isinstance(inner, self._fsdp_class)]
        self._units: list[fsdp1.Unit] = []
        self._flattened: dict[int, list[tuple[str, Member, Sharded]]] = {}  # by their module's `id`
        # Each with the parameter that the module still lists under that key, if any.
        self._flat_views: dict[str, tuple[Sharded, nn.Parameter | None]] = {}
        self.unwrapped = module
        while child := self._wrapped_child(self.unwrapped):
            self.unwrapped = getattr(self.unwrapped, child)

        # This comes before the walk, because FSDP2 puts its sharded parameters back in a hook.
        is_stock = getattr(self.unwrapped.state_dict, "__func__", None) is nn.Module.state_dict
        try:
            with fsdp1_private.without_gathering_hooks(self._fsdp_wrappers):
                self._state_dict = (
                    self.unwrapped.state_dict(keep_vars=True) if is_stock else self.unwrapped.state_dict()
                )
        except KeyError as error:
            if self._fsdp_wrappers:  # a hook has looked for a parameter that is flattened
                raise _converts_flat_parameter(str(error)) from error
            raise
        self._keeps_parameters = is_stock
        self._visit(module, None, "")
        if submodules and fsdp1_private.any_managed(submodules):
            fsdp1.check_not_inside_wrapper(module, self._units)
        renames = any(prefix != plain for prefix, plain in self._plain_prefixes.items())
        self._plain_keys = list(map(self.plain_key, self._state_dict) if renames else self._state_dict)
        self.entries: dict[str, Any] = OrderedDict(zip(self._plain_keys, self._state_dict.values()))
        if self._fsdp_wrappers or self._flat_views:
            self._unflatten()

    @property
    def parameter_names(self) -> dict[int, str]:
        """`names` without the views of flattened parameters, which are new objects each time."""
        views = {id(view) for view, _ in self._flat_views.values()}
        return {identity: name for identity, name in self.names.items() if identity not in views}

    @property
    def metadata(self) -> dict[str, Any]:
        """The versions of the submodules, which `load_state_dict` reads, by their plain names."""
        found = private.metadata_of(self._state_dict)
        prefixes = (f"{private.without_activation_wrappers(name)}." for name in found)
        return {
            self._plain_prefixes.get(key, key)[:-1]: value for key, value in zip(prefixes, found.values())
        }

    def is_frozen(self, key: str) -> bool:
        """Returns whether the entry is a frozen parameter, or belongs to one as `weight.absmax` does."""
        while key and self._frozen_keys:
            if key in self._frozen_keys:
                return True
            key = key.rpartition(".")[0]
        return False

    def is_flattened(self, key: str) -> bool:
        """Returns whether the entry is a part of an FSDP1 flat parameter, which no loader can be given."""
        return key in self._flat_views

    def is_wrapped(self, module: nn.Module, child_name: str) -> bool:
        """Returns whether `module` is a wrapper around this child, whose name is then in no plain key."""
        if isinstance(module, self._activation_wrapper_class):
            return child_name == private.ACTIVATION_WRAPPER_CHILD
        return child_name == self._wrapped_child(module)

    def to_state_dict(self, values: dict[str, Any]) -> dict[str, Any]:
        """Returns these values under the keys that `load_state_dict` expects. FSDP1's stay as they are."""
        state_dict: dict[str, Any] = OrderedDict()
        for (key, own), plain in zip(self._state_dict.items(), self._plain_keys, strict=True):
            if plain in self._flat_views or plain not in self.entries:
                state_dict[key] = own
            elif plain in values:
                state_dict[key] = values[plain]
        wrapped = {plain: prefix for prefix, plain in self._plain_prefixes.items()}
        state_dict.update((_renamed(key, wrapped), values[key]) for key in values if key not in self.entries)
        return state_dict

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Keeps FSDP1 from gathering while the block loads, and afterwards tells it of the new values."""
        with fsdp1_private.without_gathering_hooks(self._fsdp_wrappers):
            yield
        for unit in self._units:
            unit.finish_restore()

    def _wrapped_child(self, module: nn.Module) -> str | None:
        """Returns the name of the module that a wrapper wraps, or None if this is no wrapper."""
        if not isinstance(module, self._wrapper_classes):
            return None
        return next(child for kind, child in self._child_of_wrapper if isinstance(module, kind))

    def _visit(self, module: nn.Module, prefix: str | None, plain: str) -> None:
        """Names the parameters below a module. `prefix` is None above the module whose state dict we have."""
        prefix = "" if module is self.unwrapped else prefix
        if prefix is not None:
            self._plain_prefixes[prefix] = plain
        parameters, children = private.parameters_of(module), private.children_of(module)
        for name, member, view in self._flattened.get(id(module), ()):
            self._flat_views[plain + name] = view, parameters.get(name)
            self.names.setdefault(id(member), plain + name)
            self.names.setdefault(id(view), plain + name)
            if member in self._frozen_members:
                self._frozen_keys.add(plain + name)
        for name, parameter in parameters.items():
            if parameter is not None and not parameter.requires_grad:
                self._frozen_keys.add(plain + name)
            if deepspeed.is_partitioned(parameter):
                self._note_partitioned(parameter, plain + name)
            self.names.setdefault(id(parameter), plain + name)
        if not children:
            return
        if wrapped := self._wrapped_child(module):
            self._note_wrapper(module, plain)
        hides_itself = isinstance(module, self._activation_wrapper_class)  # its own hook renames the keys
        for name, child in children.items():
            if child is None:
                continue
            if hides_itself:
                self._visit(child, prefix, plain)
            else:
                below = None if prefix is None else f"{prefix}{name}."
                self._visit(child, below, plain if name == wrapped else f"{plain}{name}.")

    def _note_partitioned(self, parameter: Any, key: str) -> None:
        if self._boxes_of_partitioned is None:
            raise UnsupportedValueError(
                f"DeepSpeed's ZeRO-3 has partitioned {key}, so a state dict has none of its values. Put the "
                "engine in the state, and not its module."
            )
        view = self._boxes_of_partitioned(parameter)
        self._flat_views[key] = view, parameter
        self.names[id(view)] = self.names.get(id(parameter), key)

    def _note_wrapper(self, wrapper: nn.Module, plain: str) -> None:
        """Records how a DDP or FSDP1 wrapper spreads its parameters over the ranks."""
        if isinstance(wrapper, DistributedDataParallel):
            ranks, ignored = group_ranks(wrapper.process_group), wrapper.parameters_to_ignore
            self.replicas.update(
                (id(p), ranks) for name, p in wrapper.module.named_parameters() if name not in ignored
            )
        elif isinstance(wrapper, self._fsdp_class) and (handle := fsdp1_private.handle_of(wrapper)):
            self._units.append(unit := fsdp1.Unit(handle, plain))
            self.flats.update(unit.flats())
            for module, name, member, view in unit.parameters():
                self._flattened.setdefault(id(module), []).append((name, member, view))
                if not handle.flat_parameter.requires_grad:
                    self._frozen_members.add(member)

    def _unflatten(self) -> None:
        """Gives FSDP1's entries the keys, shapes and dtypes of the plain model's."""
        dtypes: dict[int, torch.dtype] = {}
        for wrapper in self._fsdp_wrappers:
            dtypes.update(fsdp1_private.uncast_buffer_dtypes(wrapper))
        for key, value in list(self.entries.items()):
            if key.rpartition(".")[2] == fsdp1_private.FLAT_PARAMETER:
                del self.entries[key]
            elif id(value) in dtypes and dtypes[id(value)] != value.dtype:
                self.entries[key] = value.to(dtypes[id(value)])
                self.copies.append((self.entries[key], value))
        for key, (view, listed) in self._flat_views.items():
            if listed is not None and key in self.entries and not self._is_itself(self.entries[key], listed):
                raise _converts_flat_parameter(key, listed)
            if key not in self.entries and deepspeed.is_partitioned(listed):  # it may be under another key
                raise _converts_flat_parameter(key, listed)
            if key in self.entries or listed is None:  # otherwise a hook has left it out
                self.entries[key] = view

    def _is_itself(self, entry: Any, parameter: nn.Parameter) -> bool:
        if self._keeps_parameters or not isinstance(entry, torch.Tensor):
            return entry is parameter
        return (entry.data_ptr(), entry.dtype) == (parameter.data_ptr(), parameter.dtype)

    def plain_key(self, key: str) -> str:
        """Returns a key of the state dict without the names of wrappers."""
        return _renamed(key, self._plain_prefixes)


def _converts_flat_parameter(key: str, parameter: Any = None) -> UnsupportedValueError:
    if deepspeed.is_partitioned(parameter):
        return UnsupportedValueError(
            f"The module's `state_dict` converts, renames or omits {key}, which ZeRO-3 has partitioned."
        )
    return UnsupportedValueError(
        f"The module's `state_dict` converts {key}, of which FSDP1 leaves each rank only a flat part. Use "
        "`fully_shard`, or put an object in the state whose two methods call the wrapper's own."
    )


def _renamed(key: str, new_prefixes: dict[str, str]) -> str:
    """Replaces the longest prefix of the key that has a new one."""
    prefix = key
    while prefix:
        prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
        if prefix in new_prefixes:
            return new_prefixes[prefix] + key[len(prefix) :]
    return key
