"""A framework that has lost a private name fails at import, and the error names the versions that work."""

import pytest

from flashckpt.integrations.private.checks import ClassNames, check_names


class Loop:
    def __init__(self):
        self._position = 0

    def _advance(self):
        pass


@pytest.fixture
def check(monkeypatch):
    monkeypatch.setattr(pytest, "Loop", Loop, raising=False)
    return lambda path="pytest:Loop", **names: check_names([ClassNames(path, **names)], "Loops 1.2", "2.0")


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        ({"path": "pytest:Gone"}, "pytest.Gone"),
        ({"methods": ("_advance", "_step")}, "Loop._step"),
        ({"fields": ("_position", "_epoch")}, "Loop._epoch"),
    ],
)
def test_a_missing_class_method_or_field_is_named(check, names, missing):
    check(methods=("_advance",), fields=("_position",))
    with pytest.raises(ImportError, match=rf"needs {missing},.*works with Loops 1\.2, and version 2\.0 is"):
        check(**names)
