"""The benchmarks still run. Whether they meet their targets is for a quiet machine to say."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "last_row"),
    [
        ("scale.py --small 8 --large 16 --layers 1", ".metadata for stock DCP"),
        ("sharded.py --heads 1 --rounds 1", "FSDP2"),
    ],
)
def test_a_benchmark_prints_its_table(command, last_row):
    script, *arguments = command.split()
    done = subprocess.run([sys.executable, BENCHMARKS / script, *arguments], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    assert done.stdout.splitlines()[-1].startswith(last_row)
