"""Checks that the live frozen weights are those that a save with `frozen="omit"` has left out."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from flashckpt.state.sharding.boxes import Box
from flashckpt.state.weight_hashes import MODULUS, Shard, fingerprints


class BaseCheck(NamedTuple):
    """A live shard that lies within a box whose fingerprint was saved."""

    key: str
    live: Shard
    saved_box: Box
    fingerprint: int


def check_locally(checks: list[BaseCheck]) -> tuple[list[str], list[Any]]:
    """Returns the keys that differ, and as JSON this rank's share of each box that it has only a part of."""
    differing, shares = [], []
    distinct = {check.live.memory: check.live for check in checks}
    taken = dict(zip(distinct, fingerprints(distinct.values())))
    for check in checks:
        found = taken[check.live.memory]
        if check.live.box != check.saved_box:
            shares.append([check.key, check.saved_box, check.fingerprint, check.live.box, found])
        elif found != check.fingerprint:
            differing.append(check.key)
    return differing, shares


def check_together(shares_by_rank: Iterable[list[Any]]) -> tuple[list[str], list[str]]:
    """Adds up the ranks' shares. Returns the keys that differ, and those of which these ranks lack a part."""
    found: dict[tuple[str, Box, int], dict[Box, int]] = {}
    differing, unchecked = [], []
    for shares in shares_by_rank:
        for key, saved_box, expected, box, fingerprint in shares:
            parts = found.setdefault((key, Box(*map(tuple, saved_box)), expected), {})
            if parts.setdefault(Box(*map(tuple, box)), fingerprint) != fingerprint:
                differing.append(key)
    for (key, saved_box, expected), parts in found.items():
        if sum(box.volume for box in parts) != saved_box.volume:
            unchecked.append(key)
        elif sum(parts.values()) % MODULUS != expected:
            differing.append(key)
    return list(dict.fromkeys(differing)), list(dict.fromkeys(unchecked))
