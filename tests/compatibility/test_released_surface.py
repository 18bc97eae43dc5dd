"""A program that was written against release 0.1.0 still finds every name, argument, flag and RPC."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from compatibility import surface
from harness import run_ranks
from harness.ranks import FRAMEWORKS_SERVER

RELEASED = json.loads((Path(__file__).parents[1] / "data/released-surface.json").read_text())


def test_nothing_that_was_released_is_gone_or_changed():
    def describe(_):
        return surface.describe(inherited=True)

    (current,) = run_ranks(1, describe, group=False, server=FRAMEWORKS_SERVER)
    assert surface.incompatibilities(RELEASED, current) == []


@pytest.mark.parametrize(
    ("command", "flag"),
    [("flashckpt", "--version"), ("flashckpt agent", "--on-demand"), ("flashckpt_agent", "--on-demand")],
)
def test_the_modules_run_as_programs(cold_starts, command, flag):
    assert flag in subprocess.check_output([sys.executable, "-m", *command.split(), "--help"], text=True)


def released(a, b=1, *, c=2, **options):
    pass


@pytest.mark.parametrize(
    ("changed", "problem"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0, **more: 0, None),
        (lambda a=0, b=1.0, c=2, **options: 0, None),
        (lambda a, *, c=2, **options: 0, "the parameter b is gone"),
        (lambda a, d=0, b=1, *, c=2, **options: 0, "b is no longer argument 2"),
        (lambda a, *, b=1, c=2, **options: 0, "b is no longer argument 2"),
        (lambda a, /, b=1, *, c=2, **options: 0, "a is no longer a keyword"),
        (lambda a, b=1, *, c=3, **options: 0, "the default of c was 2 and is 3"),
        (lambda a, b=1, *, c, **options: 0, "the default of c was 2 and is gone"),
        (lambda a, b=1, *, c=2, d, **options: 0, "the new parameter d is required"),
        (lambda a, b=1, *, c=2: 0, "it no longer takes any number of options"),
    ],
)
def test_a_signature_may_grow_but_not_change(changed, problem):
    found = surface.incompatibilities({"f": surface._facts(released)}, {"f": surface._facts(changed)})
    assert found == ([f"f: {problem}"] if problem else [])


def test_a_removal_and_a_changed_fact_are_reported():
    step, error = "field flashckpt.v1.Seal.step", "error UsageError"
    current = {**RELEASED, step: {**RELEASED[step], "number": 40}, error: {"bases": ["Exception"]}, "new": {}}
    del current["flashckpt run --standby"]
    found = surface.incompatibilities(RELEASED, current)
    assert [problem.partition(":")[0] for problem in found] == [
        error,
        "flashckpt run --standby is gone",
        step,
    ]
