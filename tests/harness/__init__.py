"""Real agents and real ranks for tests, each in folders of its own."""

from harness.nodes import Node, until
from harness.ranks import KILLED, Job, die, run_ranks

__all__ = ["KILLED", "Job", "Node", "die", "run_ranks", "until"]
