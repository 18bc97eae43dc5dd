"""The one oracle of the crash tests.

A restore is a whole save, the same on all ranks, and no older than the last that completed. A DISK
save that reported success stays for as long as retention should keep it.
"""

import glob
import json
from contextlib import suppress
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
            self.note("torn", state["step"])
            raise
        self.note("restored", state["step"], state["attempt"])
        return state["step"]

    def save(self, step, storage):
        handle = self.checkpointer.save_checkpoint(step, state_of(step, self.attempt, self.rank), storage)
        self.note("sealed", step)
        return handle

    def note(self, *words):
        with self._file.open("a") as file:
            file.write(" ".join(map(str, words)) + "\n")


def events(history, attempt, rank):
    path = Path(history, f"{attempt}.{rank}")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(kind, *map(int, numbers)) for kind, *numbers in map(str.split, lines)]


def attempts(history):
    return sorted({int(path.stem) for path in Path(history).iterdir()})


def noted(history, attempt, kind, ranks):
    """The numbers of all events of one kind that any rank of this attempt wrote down."""
    return [
        event[1:] for rank in range(ranks) for event in events(history, attempt, rank) if event[0] == kind
    ]


def completed(history, attempt, ranks):
    """The last step that every rank of this attempt sealed, or 0."""
    sealed = (
        {event[1] for event in events(history, attempt, rank) if event[0] == "sealed"}
        for rank in range(ranks)
    )
    return max(set.intersection(*sealed), default=0)


def check_history(history, ranks, setbacks=None):
    """Holds every restore against the oracle, and gives how many there were.

    Saves are ordered as (attempt, step). `setbacks` maps an attempt to the save that the next one must still
    find, if that one starts beside it, or after the loss of a node.
    """
    floor, restores = (0, 0), 0
    for attempt in attempts(history):
        assert not noted(history, attempt, "torn", ranks), f"attempt {attempt} restored a torn save"
        seen = {(saved_by, step) for step, saved_by in noted(history, attempt, "restored", ranks)}
        assert len(seen) <= 1, f"the ranks of attempt {attempt} restored different saves: {seen}"
        assert all(save >= floor for save in seen), f"attempt {attempt} lost the save {floor}: {seen}"
        step = completed(history, attempt, ranks)
        floor = (setbacks or {}).get(attempt) or max(floor, (attempt, step) if step else floor, *seen)
        restores += bool(seen)
    return restores


def manifests(folder):
    """The committed saves in a run's folder, each as the dict of its manifest."""
    found = []
    # Unlike `Path.glob`, this passes over a folder that is removed meanwhile.
    for name in glob.glob("step-*/*.manifest.json", root_dir=folder):
        with suppress(FileNotFoundError):  # it is being pruned
            found.append(json.JSONDecoder().raw_decode(Path(folder, name).read_text())[0])
    return found


def lost_disk_saves(history, ranks, folder, keep_last, since=0):
    """The DISK saves that reported success and are gone, though retention should have kept them.

    They are given as (attempt, step), from the attempt `since` on. A later save of a step replaces it.
    """
    found = manifests(folder)
    on_disk = [(save["attempt"], save["step"]) for save in found]
    requested = [(save["attempt"], save["step"]) for save in found if not save["rescued"]]
    return [
        (attempt, step)
        for attempt in attempts(history)
        if attempt >= since
        for (step,) in set(noted(history, attempt, "committed", ranks))
        if not any(other == step and saved_by >= attempt for saved_by, other in on_disk)
        and sum(save > (attempt, step) for save in requested) < keep_last
    ]
