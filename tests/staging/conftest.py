import gc

import pytest

from harness.accelerator import Accelerator
from harness.overlap import HeldCopies


@pytest.fixture
def held(monkeypatch):
    copies = HeldCopies(monkeypatch.setattr)
    yield copies
    copies.release()


@pytest.fixture
def accelerator(monkeypatch):
    simulated = Accelerator(monkeypatch)
    yield simulated
    simulated.running.set()
    gc.collect()  # an event that was left to the collector dies on whichever thread runs it
    assert simulated.faults == []
