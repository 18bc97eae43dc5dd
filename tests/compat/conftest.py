import shutil
import sys
from pathlib import Path

import pytest
import torch

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(autouse=True)
def _no_open_runs():
    yield
    if runs := sys.modules.get("flashckpt.path_runs"):
        runs._open.clear()


@pytest.fixture
def sample(folder):
    """`sample(name)` copies another tool's checkpoint to `folder`, and gives the state that it holds."""

    def copy(name):
        shutil.copytree(DATA / name, folder)
        return torch.load(DATA / "expected.pt")

    return copy
