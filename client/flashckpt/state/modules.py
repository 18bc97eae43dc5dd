"""A live module's entries, under the names that it has without its wrappers."""

from collections import OrderedDict
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from flashckpt.state import optional
from flashckpt.state.sharding import fsdp1
from flashckpt.state.sharding.shard_spec import Ranks, Sharded, group_ranks

EXTRA_STATE = "_extra_state"


class ModuleState:
    def __init__(self, module: nn.Module) -> None:
        self.names: dict[int, str] = {}  # of the parameters, by their identity
        self.replicas: dict[int, Ranks] = {}  # likewise
        self.flats: dict[int, fsdp1.Flat] = {}  # likewise
        self._prefixes: dict[str, str] = {}  # as `state_dict` spells them, to ours
        self._fsdp = optional.classes(optional.FSDP)
        self._wrappers = (
            (DistributedDataParallel, "module"),
            (DataParallel, "module"),
            (optional.classes(optional.COMPILED), "_orig_mod"),
            (self._fsdp, fsdp1.WRAPPED),
        )
        self._any_wrapper = tuple(kind for kind, _ in self._wrappers)
        self._checkpointed = optional.classes(optional.CHECKPOINTED)
        modules = list(module.modules()) if self._fsdp else []
        self._muted = [inner for inner in modules if isinstance(inner, self._fsdp)]
        self._units: list[fsdp1.Unit] = []
        self._flattened: dict[int, list[tuple[str, fsdp1.Member, Sharded]]] = {}  # by their module's identity
        self._views: dict[str, tuple[Sharded, bool]] = {}  # and whether `state_dict` has such a key
        self._module = module
        while inner := self._wrapped(self._module):
            self._module = getattr(self._module, inner)
        # This comes first, because FSDP2 puts its sharded parameters back in a hook.
        plain = type(self._module).state_dict is nn.Module.state_dict
        with fsdp1.muted(self._muted):
            self._entries = self._module.state_dict(keep_vars=True) if plain else self._module.state_dict()
        self._visit(module, None, "")
        if fsdp1.any_managed(modules):
            fsdp1.check_whole(module, self._units)
        renames = any(theirs != ours for theirs, ours in self._prefixes.items())
        self._keys = list(map(self._rename, self._entries) if renames else self._entries)
        self.entries: dict[str, Any] = OrderedDict(zip(self._keys, self._entries.values()))
        if self._muted:
            self._unflatten()

    @property
    def metadata(self) -> dict[str, Any]:
        """The versions of the submodules, which `load_state_dict` reads."""
        found = getattr(self._entries, "_metadata", {})
        return {self._prefixes.get(f"{key}.", f"{key}.")[:-1]: value for key, value in found.items()}

    def load(self, entries: dict[str, Any]) -> None:
        """Most entries are the module's own tensors, already filled. Hooks and extra state need the call."""
        for theirs, ours in zip(list(self._entries), self._keys, strict=True):
            if ours in entries and ours not in self._views:
                self._entries[theirs] = entries[ours]
        with fsdp1.muted(self._muted):
            self._module.load_state_dict(self._entries)
        for unit in self._units:
            unit.settle()

    def _wrapped(self, module: nn.Module) -> str | None:
        if not isinstance(module, self._any_wrapper):
            return None
        return next(inner for kind, inner in self._wrappers if isinstance(module, kind))

    def _visit(self, module: nn.Module, theirs: str | None, ours: str) -> None:
        theirs = "" if module is self._module else theirs
        if theirs is not None:
            self._prefixes[theirs] = ours
        for name, member, value in self._flattened.get(id(module), ()):
            self._views[ours + name] = value, name in module._parameters
            self.names.setdefault(id(member), ours + name)
            self.names.setdefault(id(value), ours + name)
        for name, parameter in module._parameters.items():
            self.names.setdefault(id(parameter), ours + name)
        if not module._modules:
            return
        if inner := self._wrapped(module):
            self._enter(module, ours)
        hidden = isinstance(module, self._checkpointed)
        for name, child in module._modules.items():
            if child is None:
                continue
            if hidden:  # this wrapper takes its name out of `state_dict` by itself
                self._visit(child, theirs, ours)
            else:
                below = None if theirs is None else f"{theirs}{name}."
                self._visit(child, below, ours if name == inner else f"{ours}{name}.")

    def _enter(self, wrapper: nn.Module, ours: str) -> None:
        if isinstance(wrapper, DistributedDataParallel):
            ranks, ignored = group_ranks(wrapper.process_group), wrapper.parameters_to_ignore
            self.replicas.update(
                (id(p), ranks) for n, p in wrapper.module.named_parameters() if n not in ignored
            )
        elif isinstance(wrapper, self._fsdp) and fsdp1.has_parameters(wrapper):
            self._units.append(unit := fsdp1.Unit(wrapper, ours))
            self.flats.update(unit.flats())
            for module, name, member, value in unit.places():
                self._flattened.setdefault(id(module), []).append((name, member, value))

    def _unflatten(self) -> None:
        """Gives FSDP1's entries the keys, shapes and dtypes of the plain model's."""
        dtypes = {
            key: dtype for wrapper in self._muted for key, dtype in fsdp1.buffer_dtypes(wrapper).items()
        }
        for key, value in list(self.entries.items()):
            if key.rpartition(".")[2] == fsdp1.FLAT_PARAMETER:
                del self.entries[key]
            elif id(value) in dtypes:
                self.entries[key] = value.to(dtypes[id(value)])
        for key, (value, listed) in self._views.items():
            if key in self.entries or not listed:  # else a hook has left it out
                self.entries[key] = value

    def _rename(self, key: str) -> str:
        prefix = key
        while prefix:
            prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
            if prefix in self._prefixes:
                return self._prefixes[prefix] + key[len(prefix) :]
        return key
