"""No call waits for ever for a share that hangs, or for an agent that is stopped."""

import os
import signal
import threading
from contextlib import contextmanager

import pytest
import torch

from flashckpt import DISK, MEMORY, Checkpointer, DeadlineError
from flashckpt_proto import helper_threads
from flashckpt_proto.storage import local
from harness import hooks, until
from harness.nodes import ended
from harness.states import assert_same, stamped

# An agent for which every call below a folder hangs, once that has a file named `hang` beside it.
HANGING_AGENT = """
import os, time
from flashckpt_agent.__main__ import main

def hanging(call):
    def wrapper(path, *rest, **more):
        share, found, _ = str(path).partition("/share/")
        while found and os.access(f"{share}/hang", os.F_OK):
            time.sleep(0.01)
        return call(path, *rest, **more)
    return wrapper

for name in ("open", "listdir", "stat", "lstat", "mkdir"):
    setattr(os, name, hanging(getattr(os, name)))
main()
"""


@pytest.fixture
def hanging(monkeypatch):
    """`with hanging(calls)`, those calls of this process to its storage do not return."""
    monkeypatch.setattr(helper_threads, "LEAST_PATIENCE", 0.5)

    @contextmanager
    def hang(*calls, size=0):
        def around(name, real, arguments):
            if name in calls and (name != "preadv" or sum(map(len, arguments[1])) >= size):
                answers.wait()
            return real(*arguments)

        answers = threading.Event()
        with monkeypatch.context() as patch:
            patch.setattr(local, "os", hooks.Os(around))
            try:
                yield
            finally:
                answers.set()

    return hang


def test_each_call_names_the_share_that_hangs_and_works_once_it_answers(folder, hanging):
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, stamped(1))
    names_the_share = f"storage of {folder}.* did not answer"
    with hanging("listdir"), pytest.raises(DeadlineError, match=names_the_share):
        Checkpointer(folder, timeout=0.5)
    with Checkpointer(folder, timeout=1) as ckpt:
        for calls, call in [
            ("listdir", ckpt.steps),
            ("listdir", ckpt.latest),
            ("preadv", ckpt.load_checkpoint),
        ]:
            with hanging(calls), pytest.raises(DeadlineError, match=names_the_share):
                call()
        assert_same(ckpt.load_checkpoint(), stamped(1))


def test_a_read_that_hangs_cannot_overwrite_what_a_later_restore_brings(folder, hanging):
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, stamped(1))
    with Checkpointer(folder, timeout=0.5, rescue=False) as ckpt:
        ckpt.save_checkpoint(2, stamped(2), MEMORY)
        state = stamped(0)
        with hanging("preadv", size=100_000):
            with pytest.raises(DeadlineError, match="may still write"):
                ckpt.restore(state, step=1)
            with pytest.raises(DeadlineError, match=r"earlier read.*still hangs"):
                ckpt.restore(state)
        ckpt.restore(state)
    assert_same(state, stamped(2))


def test_a_dead_run_on_a_share_that_hangs_holds_up_no_other(tmp_path, node):
    (program := tmp_path / "faulty_agent.py").write_text(HANGING_AGENT)
    node.start_agent("--memory-limit", "22MiB", program=[str(program)])
    state = {"weights": torch.ones(1 << 20)}
    stuck, spare = Checkpointer(tmp_path / "share/stuck"), Checkpointer(tmp_path / "spare")
    for ckpt in (stuck, spare):
        ckpt.save_checkpoint(1, state, MEMORY)
        ckpt.wait()
    (tmp_path / "hang").touch()
    stuck.abort()
    spare.abort()
    with Checkpointer(tmp_path / "other", timeout=60) as other:  # it fits only once `spare` is freed
        for step in range(3):
            other.save_checkpoint(step, state, DISK).wait()
    with pytest.raises(DeadlineError, match=r"storage of .*share/late did not answer"):
        Checkpointer(tmp_path / "share/late", timeout=1)
    (tmp_path / "hang").unlink()
    until(lambda: list(tmp_path.glob("share/stuck/step-1/*.manifest.json")))


def test_a_stopped_agent_is_replaced_and_its_saves_are_adopted(folder, node):
    with Checkpointer(folder, rescue=False) as ckpt:
        ckpt.save_checkpoint(1, stamped(1), MEMORY).wait()
        (stopped,) = node.agents()
        os.kill(stopped, signal.SIGSTOP)
        assert_same(ckpt.load_checkpoint(), stamped(1))
        ckpt.save_checkpoint(2, stamped(2)).wait()
    assert ended(stopped)
