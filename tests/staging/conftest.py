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
    pretended = Accelerator(monkeypatch)
    yield pretended
    pretended.running.set()
