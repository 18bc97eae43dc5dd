"""A snapshot is a state at one instant: its tree, the tensors to copy, and the plain values."""

from itertools import accumulate, pairwise
from typing import Any

from flashckpt.adapters.base import refusal
from flashckpt.adapters.live_state import LiveState, not_a_state
from flashckpt.save.planner.leaves import Leaves, TensorProperties
from flashckpt.save.planner.snapshot_cache import CachedWalks, SnapshotCache
from flashckpt.save.planner.tree_builder import TreeBuilder
from flashckpt.state import tensors
from flashckpt.state.containers import SEQUENCES
from flashckpt.state.flat import FLATTENED, SAVE_ID, Flattened
from flashckpt_proto.formats import tree
from flashckpt_proto.formats.tree import Branch


class Snapshot:
    """Every save takes one. It refers to the live tensors, and copies none of them.

    Attributes:
        root: the tree. `Leaves` says what its leaves, and the four lists of the same names here, stand for.
        addresses: where each of `tensors` starts.
        signature: a value that stays equal for as long as the last layout fits.
        omitted: the numbers of the entries whose bytes the save leaves out.
        attachments: bytes by name, which are saved beside the state.
    """

    def __init__(self, state: Any, *, allow_pickle: bool, cache: SnapshotCache | None = None) -> None:
        flattened = state if type(state) is Flattened else None
        state = flattened.tree if flattened else state
        self.live, leaves = LiveState(state, use_cache=cache is not None), Leaves()
        walks = CachedWalks(cache, self.live, leaves) if cache else None
        builder = TreeBuilder(self.live, leaves, walks, allow_pickle)
        state = self.live.state
        root = builder.add_sequence(state, ()) if type(state) in SEQUENCES else builder.add(state, ())
        if not isinstance(root, Branch):
            raise not_a_state(state)
        if flattened:  # the id is a value and no note, since notes must stay the same for the layout to stay
            root = root._replace(
                notes={FLATTENED: True, SAVE_ID: ~builder.add_plain_value(flattened.save_id)}
            )
        self.root = root
        self.entries, self.tensors, self.values = leaves.entries, leaves.tensors, leaves.values
        self.borrowed = leaves.borrowed
        self.omitted: tuple[int, ...] = ()
        self.attachments: dict[str, bytes] = {}
        try:
            self.properties = walks.properties() if walks else TensorProperties.of(self.tensors)
        except RuntimeError:
            self.check_tensors()
            raise
        *described, self.addresses = self.properties
        self.signature = (leaves.keys, self.root, self.entries, described)
        if walks:
            walks.finish(self.properties)

    def path_of(self, leaf: int) -> str:
        """Returns the dotted key of a leaf, for a message."""
        return next(tree.dotted(path) for path, number in tree.leaves(self.root) if number == leaf)

    def first_tensors(self) -> list[int]:
        """Returns where each entry's tensors start in `tensors`, and then where the last entry's end."""
        return [0, *accumulate(len(entry.spec.boxes) if entry.spec else 1 for entry in self.entries)]

    def check_tensors(self) -> None:
        """Raises, with its key, for the first tensor whose bytes cannot be saved."""
        for number, (first, last) in enumerate(pairwise(self.first_tensors())):
            for tensor in self.tensors[first:last]:
                if reason := tensors.why_unsupported(tensor):
                    raise refusal(self.path_of(number), reason)
