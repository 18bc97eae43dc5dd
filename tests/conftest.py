import gc
import sys

import pytest

from harness import Node


def pytest_collection_finish():
    gc.freeze()  # each full collection would walk the objects of all the imported frameworks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def node(tmp_path_factory, monkeypatch):
    """This test's own node. Its agent starts on demand, and ends with the test."""
    with Node(tmp_path_factory.mktemp("node")) as node:
        for name, value in node.env.items():
            monkeypatch.setenv(name, value)
        for name in ("FLASHCKPT_MEMORY_LIMIT", "FLASHCKPT_THREADS", "FLASHCKPT_JOB"):
            monkeypatch.delenv(name, raising=False)
        yield node
        if exiting := sys.modules.get("flashckpt.exit_hooks"):
            for wait in list(exiting._waits):  # Checkpointers that the test left open
                wait.__self__._leave()


@pytest.fixture
def nodes(tmp_path_factory):
    """`nodes(n)` gives n more nodes."""
    made = []

    def make(count):
        made.extend(Node(tmp_path_factory.mktemp("node")) for _ in range(count))
        return made[-count:]

    yield make
    for node in made:
        node.close()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"
