import gc
import os
import sys
from contextlib import ExitStack

import pytest

from harness import Node, forking


def pytest_addoption(parser):
    parser.addoption("--cold-starts", action="store_true", help="fork no agent or launcher from a server")


def pytest_configure(config):
    # Without cached bytecode, each of the many processes that the tests start would compile the source.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    forking.install()
    if not config.getoption("cold_starts") and not hasattr(config, "workerinput"):  # xdist's workers share
        stack = ExitStack()
        config.add_cleanup(stack.close)
        os.environ[forking.FOLDER_VARIABLE] = stack.enter_context(forking.servers())


def pytest_collection_finish():
    gc.freeze()  # each full collection would walk the objects of all the imported frameworks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture
def cold_starts(monkeypatch):
    """Makes each agent and launcher of this test a new interpreter and a child of whoever starts it."""
    monkeypatch.delenv(forking.FOLDER_VARIABLE, raising=False)


@pytest.fixture(autouse=True)
def _cold_starts_where_time_is_no_object(request):
    if request.node.get_closest_marker("long") or request.node.get_closest_marker("gpu"):
        request.getfixturevalue("cold_starts")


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
                wait.__self__.abort()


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
