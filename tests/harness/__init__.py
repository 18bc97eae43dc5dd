"""Real agents and real ranks for tests, each in folders of its own."""

import os

from harness.nodes import Node, delete_folder, until
from harness.ranks import KILLED, Job, die, run_ranks

__all__ = ["KILLED", "Job", "Node", "delete_folder", "die", "missing_tool", "run_ranks", "until"]


def missing_tool(reason):
    """Skips a test whose program is not installed.

    Under `.ci/run`, which installs them, it fails the test.
    """
    import pytest

    (pytest.fail if os.environ.get("TEST_REQUIRE_TOOLS") else pytest.skip)(reason)
