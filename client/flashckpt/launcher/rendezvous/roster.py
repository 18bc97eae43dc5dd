"""The nodes of a job, and the rules by which they form rounds. It does no I/O."""

import json
from typing import NamedTuple


class Roster(NamedTuple):
    """A node is named `address port token`, where it answers for its presence."""

    round: int = 0
    seats: tuple[str, ...] = ()  # the members of that round, by rank
    running: tuple[str, ...] = ()  # those of them that are neither lost nor waiting for the next
    waiting: tuple[str, ...] = ()  # in the order of their coming
    is_closed: bool = False

    @classmethod
    def decode(cls, text: str) -> "Roster":
        return cls._make(tuple(field) if isinstance(field, list) else field for field in json.loads(text))

    def encode(self) -> str:
        return json.dumps(self)

    @property
    def nodes(self) -> list[str]:
        return sorted({*self.running, *self.waiting})

    @property
    def is_intact(self) -> bool:
        return bool(self.seats) and len(self.running) == len(self.seats)

    def without(self, node: str) -> "Roster":
        return self._replace(
            running=tuple(other for other in self.running if other != node),
            waiting=tuple(other for other in self.waiting if other != node),
        )

    def with_waiting(self, node: str) -> "Roster":
        return self if node in self.waiting else self.without(node)._replace(waiting=(*self.waiting, node))

    def next_round(self, min_nodes: int, max_nodes: int, *, is_last_call_over: bool) -> "Roster | None":
        """Returns the next round if it can begin.

        It waits for every living member, whose memory has the state. Members keep their ranks as far as they
        can, and newcomers take those of the lost.
        """
        present, seated = set(self.waiting), set(self.seats)
        newcomers = [node for node in self.waiting if node not in seated]
        if self.running or len(present) < min_nodes:
            return None
        if newcomers and len(present) < max_nodes and not is_last_call_over:
            return None
        admitted = iter(sorted(newcomers[: max_nodes - len(present & seated)]))
        filled = [node if node in present else next(admitted, "") for node in self.seats]
        seats = (*filter(None, filled), *admitted)
        return Roster(self.round + 1, seats, seats, tuple(node for node in newcomers if node not in seats))
