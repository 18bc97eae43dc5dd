"""The one oracle of the crash tests.

A restore is a whole save, the same on all ranks, and no older than the last that completed.
"""

from pathlib import Path

import torch

from flashckpt import Checkpointer
from harness.states import assert_same


def state_of(step, attempt, rank):
    """Every element tells which save it is of, so that no mix of two passes for one."""
    stamp = (step * 10_000 + attempt) * 10 + rank
    tensors = {
        "large": torch.full((150_000,), stamp),
        "small": torch.tensor(stamp),
        "odd": torch.full((9, 7), stamp).t(),
    }
    return {"step": step, "attempt": attempt, **tensors}


class RecordingRank:
    """A rank that writes down what it restores and seals, in a file that outlives it."""

    def __init__(self, rank, folder, history, **options):
        self.rank = rank
        self.checkpointer = Checkpointer(folder, **options)
        self.attempt = self.checkpointer._session.trainer.attempt
        self._file = Path(history, f"{self.attempt}.{rank}")

    def restore(self):
        state = state_of(0, 0, self.rank)
        resumed = self.checkpointer.restore(state)
        try:
            assert_same(state, state_of(resumed.step if resumed else 0, state["attempt"], self.rank))
        except AssertionError:
            self._note("torn", state["step"])
            raise
        self._note("restored", state["step"], state["attempt"])
        return state["step"]

    def save(self, step, storage):
        handle = self.checkpointer.save_checkpoint(step, state_of(step, self.attempt, self.rank), storage)
        self._note("sealed", step)
        return handle

    def _note(self, *words):
        with self._file.open("a") as file:
            file.write(" ".join(map(str, words)) + "\n")


def events(history, attempt, rank):
    path = Path(history, f"{attempt}.{rank}")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(kind, *map(int, numbers)) for kind, *numbers in map(str.split, lines)]


def attempts(history):
    return sorted({int(path.stem) for path in Path(history).iterdir()})


def completed(history, attempt, ranks):
    """The last step that every rank of this attempt sealed, or 0."""
    sealed = (
        [event[1] for event in events(history, attempt, rank) if event[0] == "sealed"]
        for rank in range(ranks)
    )
    return min(max(steps, default=0) for steps in sealed)


def check_history(history, ranks):
    """Holds every restore against the oracle, and gives how many there were."""
    floor = restores = 0
    for attempt in attempts(history):
        seen = [
            event for rank in range(ranks) for event in events(history, attempt, rank) if event[0] != "sealed"
        ]
        assert all(event[0] == "restored" for event in seen), (
            f"attempt {attempt} restored a torn save: {seen}"
        )
        assert len(set(seen)) <= 1, f"the ranks of attempt {attempt} restored different saves: {seen}"
        assert all(event[1] >= floor for event in seen), f"attempt {attempt} lost step {floor}: {seen}"
        floor = max(floor, completed(history, attempt, ranks), *(event[1] for event in seen))
        restores += bool(seen)
    return restores
