import pytest

pytest.register_assert_rewrite("integrations.resuming")

from integrations.resuming import Runs  # noqa: E402


@pytest.fixture
def runs(node, tmp_path):
    return Runs(node, tmp_path)
