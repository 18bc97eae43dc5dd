"""What a save (`TreeWriter`) and a restore (`SavedValue`) offer to an adapter."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from flashckpt.state.classes import ClassFinder
from flashckpt.state.fingerprints import Fingerprint
from flashckpt.state.module_metadata import Metadata
from flashckpt.state.sharding.shard_spec import Ranks, ShardSpec
from flashckpt_proto.formats.schema import TensorHint, TensorType
from flashckpt_proto.formats.tree import Branch, Key, KeyPath, Node

Result = TypeVar("Result")


class TensorEntry(NamedTuple):
    """What a save knows of one tensor of the state, besides its bytes."""

    form: str = "tensor"  # what it comes back as without a live one to fill: or "parameter", or "numpy"
    trained: bool = False  # it is a parameter or optimizer state, so it may not differ between replicas
    replicas: Ranks | None = None  # the ranks that are known to hold the same values
    spec: ShardSpec | None = None  # if it is sharded; then this rank has one local tensor for each box
    dtype: torch.dtype | None = None  # if it is sharded, because this rank may have no box of it
    wrapper: str | None = None  # the encoded description of the tensor subclass around it
    uneven_stays_local: bool = False  # other ranks may have quantized their larger shards of it
    is_buffer: bool = False  # a module holds it beside its parameters, so it may well be infinite
    is_frozen: bool = False  # it is a parameter that requires no gradient, or a part of one


PLAIN_ENTRY = TensorEntry()


class TreeWriter(Protocol):
    """The tree of one save while it is being built. Each method returns the node that it has added."""

    allow_pickle: bool

    def encode(self, value: Any, path: KeyPath) -> str:
        """Returns a plain value as text, for a `TensorEntry`."""

    def add(self, value: Any, path: KeyPath, entry: TensorEntry = PLAIN_ENTRY) -> Node:
        """Adds anything that a state may hold. `entry` describes the tensors in it."""

    def add_plain_value(self, value: Any) -> Node:
        """Adds a value that is encoded whole, whatever is inside it."""

    def add_mapping(self, mapping: Any, path: KeyPath, entry: TensorEntry = PLAIN_ENTRY) -> Branch:
        """Adds a dict and all that is in it."""

    def branch(self, kind: str, keys: Iterable[Key], nodes: Iterable[Node], notes: Any = None) -> Branch:
        """Makes a container of nodes that have been added. `notes` are JSON, and are stored with it."""

    def entry_for_parameter(self, identity: int) -> TensorEntry:
        """Returns the entry for the parameter with this `id`, and for its optimizer state."""

    def cached(
        self, path: KeyPath, fingerprint: Callable[[], Fingerprint | None], build: Callable[[], Result]
    ) -> Result:
        """Returns `build()`, or repeats what it added last time if the fingerprint shows no change."""

    def note_copies(self, copies: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Tells the cache, inside `build`, that each pair's first tensor is a copy of its second."""


class SavedValue(Protocol):
    """What a checkpoint holds at one path, while a restore is being planned.

    No method changes a live object. They add reads and actions to the plan, which is carried out once it fits
    on every rank.
    """

    path: KeyPath
    loose: bool  # the live value came from a `state_dict()`, whose plain values may come and go

    # Looking at it

    @property
    def exists(self) -> bool:
        """Whether anything was saved here. If not, ask only for `versions`, `claim` and `report_missing`."""

    @property
    def branch(self) -> Branch | None:
        """The container that was saved here, with its kind and keys, or None if it is no container."""

    @property
    def notes(self) -> dict[str, Any]:
        """The notes that were stored with the container."""

    @property
    def tensor_type(self) -> TensorType | None:
        """The dtype and shape of the tensor that was saved here, or None if it is no tensor."""

    @property
    def hint(self) -> TensorHint:
        """How the tensor that was saved here lay in memory, and over the ranks."""

    @property
    def composite(self) -> str | None:
        """The `composite` of the adapter that saved a tensor here in several parts, if one did."""

    @property
    def is_tied(self) -> bool:
        """Whether the tensor that was saved here is also under another key."""

    @property
    def is_omitted(self) -> bool:
        """Whether it is a frozen weight of which only a fingerprint was saved. `fill` then checks that."""

    @property
    def key(self) -> Any:
        """The last key of its path, as a live dict has it."""

    @property
    def strict(self) -> bool:
        """The restore's argument of that name."""

    @property
    def origin(self) -> str:
        """Who made the tree: "own" for a Checkpointer, "dcp" for a DCP planner, "torch" for `torch.save`."""

    @property
    def classes(self) -> ClassFinder:
        """Finds the classes that the checkpoint names."""

    def module_metadata(self, recorded: Mapping[str, Any], live: Metadata) -> Metadata:
        """Returns a state dict's `_metadata` as it was saved.

        The live state dict has `recorded` of `live`.
        """

    def fits(self, live: Any) -> bool:
        """Returns whether `live` is a tensor that `fill` would take as it is."""

    def is_skipped(self) -> bool:
        """Returns whether `skip=` names this path.

        If so, it counts as left out, and the caller leaves it alone.
        """

    def is_cast_to(self, live: Any) -> bool:
        """Returns whether `cast=` lets `fill` convert the saved tensor to the other dtype of `live`."""

    def fits_wrapper(self, description: Any) -> bool:
        """Returns whether the tensor was saved with this description of its subclass, or with none."""

    def equals(self, value: Any) -> bool:
        """Returns whether this very plain value was saved here."""

    def describe(self) -> str:
        """Says what was saved here, for a message."""

    def children(self, *, from_all_ranks: bool = True) -> dict[Key, "SavedValue"]:
        """Returns what is under each key. If each rank saved only some keys, that costs opening all ranks."""

    def absent_child(self, key: Key) -> "SavedValue":
        """Returns a stand-in for a key that `children` lacks."""

    # Getting it back

    def fill(self, live: Any) -> Any:
        """Fills a tensor or a container in place, whose keys must match. Returns what takes its place."""

    def match(self, contents: Any) -> Any:
        """Returns what was saved, with the tensors of `contents` in it wherever they can be filled."""

    def reserve(self, live: Any, *, gets_this: bool = False) -> None:
        """Keeps others from filling a tensor that a loader will write, with `gets_this` from this value."""

    def may_refill(self, live: Any, value: Any) -> bool:
        """Returns False if the state has `live` under another key too, and that gets another value."""

    def give_back(self, contents: Any, load: Callable[[Any], object], read: Callable[[], Any]) -> None:
        """Has `load` called with `match(contents)`, and checks through `read` that the object took it."""

    def take(
        self, device: torch.device | None = None, reuse: Any = None, like: torch.Tensor | None = None
    ) -> Any:
        """Returns it as new objects, each tensor with the strides, subclass and sharding that it had.

        A tensor of `reuse` that fits at the same path is filled instead. Sharded ones get the mesh of `like`.
        """

    def take_whole(self, device: torch.device | None) -> Any:
        """Returns it as `take` does, but with plain tensors for those that were sharded or wrapped."""

    def read_now(self, device: torch.device | None) -> Any:
        """Returns what `take` does, with its tensors filled already."""

    def then(self, action: Callable[[], object], *, last: bool = False) -> None:
        """Has `action` called once all tensors are filled, or with `last` after all other actions too."""

    def claim(self) -> None:
        """Counts it as wanted without reading it, so that it is not reported as unexpected."""

    # Refusing it

    def refuse(self, live: str, saved: str | None = None) -> None:
        """Makes the restore raise that it "is `saved` in the checkpoint and `live` here"."""

    def reject(self, reason: str) -> None:
        """Makes the restore raise with the path and then `reason`."""

    def warn(self, message: str) -> None:
        """Makes the restore warn with the path and then `message`."""

    def report_after_load(self, missing: list[str], unexpected: list[str]) -> None:
        """Reports, from an action, the keys below this path that a loader lacked or turned down."""

    def report_left_alone(self) -> None:
        """Reports that the state has this key and the checkpoint does not, and that its owner decides."""

    def report_missing(self) -> None:
        """Reports that the state has this key and the checkpoint does not."""

    # The ranks that saved it

    @property
    def in_first_rank_group(self) -> bool:
        """Whether the rank whose part this rank reads first has saved it."""

    def is_for_this_rank(self) -> bool:
        """Returns whether a key that the live state lacks is known to be no other pipeline stage's."""

    def is_own(self) -> bool:
        """Returns whether this rank gets back just what it saved. If not, all ranks' parts are opened."""

    def require_all_ranks(self) -> None:
        """Plans the restore again with the parts of all ranks, unless they are open already."""

    def versions(self) -> list[Any]:
        """Returns the distinct plain values that the ranks saved here, this rank's own first."""

    def warn_if_ranks_differ(self) -> None:
        """Adds it to the restore's warning if the ranks saved different plain values here."""

    def digest(self) -> object:
        """Returns a value that is equal for two saved tensors with equal bytes. It reads no tensor."""
