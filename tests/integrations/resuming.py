"""Runs the scripts in `scripts/` as real jobs, forked from a server that has imported the frameworks."""

import importlib
import json
import multiprocessing
import os

from flashckpt.session import restorable
from flashckpt_proto.storage import open_folder
from harness import KILLED, missing_tool, run_ranks, until
from harness.ranks import FRAMEWORKS_SERVER, RankServer
from resume.stock import LIBRARIES

# Epochs have five steps: the first boundary, the middle of the second epoch, and its end.
STOPS = (5, 7, 10)
STEPS = 15


_PEFT_SERVER = RankServer(
    "peft",
    "transformers.models.gpt2.modeling_gpt2",
    "flashckpt.integrations.transformers",
    python_path=[LIBRARIES],
)


def run(ranks, script, *arguments, libraries=False, **options):
    """Each rank's result of `script`, which is "module.function" in `scripts/`."""
    if libraries and not LIBRARIES.is_dir():
        missing_tool("needs `make .venv-libraries`")
    server = _PEFT_SERVER if libraries else FRAMEWORKS_SERVER
    return run_ranks(ranks, _call, script, arguments, options, group=ranks > 1, server=server)


def _call(rank, script, arguments, options):
    size = os.environ.get("WORLD_SIZE", "1")
    os.environ.update(HF_HUB_OFFLINE="1", LOCAL_WORLD_SIZE=size, OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a script of its own
    module, function = script.split(".")
    return getattr(importlib.import_module(f"integrations.scripts.{module}"), function)(*arguments, **options)


def on_disk(folder):
    return sorted(save.step for save in restorable.on_disk(open_folder(folder)) if not save.problem)


class Runs:
    """A script takes its folder and a Diary's file, and notes where it started and each of its steps."""

    def __init__(self, node, root):
        self.node, self.root, self.folder = node, root, root / "run"
        self._count = 0

    def job(self, ranks, script, **options):
        """Each rank's notes."""
        self._count += 1
        diary = self.root / f"diary-{self._count}"
        results = run(ranks, script, str(self.folder), str(diary), **options)
        assert (results == [KILLED] * ranks) == ("stop" in options)
        files = (diary.with_suffix(f".{rank}") for rank in range(ranks))
        return [list(map(json.loads, file.read_text().splitlines())) for file in files]

    def lose_memory(self, step):
        until(lambda: step in on_disk(self.folder))
        self.node.wipe()

    def assert_resumes_exactly(self, ranks, script, sources, *, stops=STOPS, steps=STEPS, **options):
        """Kills the job after each stop, resumes from each source in turn, and compares with a job that ran
        through on the framework alone."""
        unbroken = self.job(ranks, script, flash=False, **options)
        assert len({str(notes[1:]) for notes in unbroken}) == ranks, "each rank should have its own data"
        pieced, start = [[] for _ in range(ranks)], None
        for number, stop in enumerate((*stops, None)):
            ending = {} if stop is None else {"stop": stop}
            for so_far, notes in zip(pieced, self.job(ranks, script, **options, **ending)):
                assert notes[0] == start
                so_far += notes[1:]
            start = [stop, sources[number % len(sources)]]
            if stop is not None and start[1] == "disk":
                self.lose_memory(stop)
        assert unbroken[0][-1][0] == steps
        for ours, theirs in zip(pieced, unbroken):
            for note, expected in zip(ours, theirs[1:], strict=True):
                assert note == expected
        assert not self.node.segments(), "a job that ends well frees its memory"
