from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _default_settings(monkeypatch):
    for name in ("ADDRESS", "SECRET_FILE", "TIMEOUT"):
        monkeypatch.delenv(f"FLASHCKPT_PEER_{name}", raising=False)


@pytest.fixture
def faulty_nodes(nodes):
    """Like `nodes`, with faulty_agent.py running on each."""

    def make(count, *arguments):
        made, program = nodes(count), [str(Path(__file__).with_name("faulty_agent.py"))]
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda node: node.start_agent(*arguments, program=program), made))
        return made

    return make
