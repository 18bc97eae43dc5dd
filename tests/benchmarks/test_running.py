"""The benchmarks run, and check what they restore. Their figures are for people to read."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]
WITHOUT_DEV_PACKAGES = """
import sys, pytest
sys.modules.update(dict.fromkeys(["cloudpickle", "hypothesis", "transformers", "grpc_health", "xdist"]))
sys.exit(pytest.main(["--collect-only", "-q", "-m", "gpu", *sys.argv[1:]]))
"""


def run(*arguments, **options):
    ended = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def test_the_figures_in_the_docs_are_those_of_the_results():
    assert run("benchmarks/publish.py", "--check") == ""


@pytest.mark.long
def test_the_gpu_tests_need_no_development_package():
    files = [path for path in ROOT.glob("tests/**/test_*.py") if re.search(r"mark\.gpu", path.read_text())]
    found = run("-c", WITHOUT_DEV_PACKAGES, *files, env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert "test_every_kind_of_tensor" in found


@pytest.mark.long
def test_the_gpu_benchmark_runs_without_a_gpu(tmp_path):
    printed = run("benchmarks/gpu.py", "--out", tmp_path, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert "call with overlap" in printed
    assert json.loads((tmp_path / "gpu.json").read_text())["blocking"]["restore"] > 0
    assert [path.name for path in tmp_path.iterdir()] == ["gpu.json"]


@pytest.mark.long
def test_the_comparison_prints_every_table_and_draws_its_chart(tmp_path):
    printed = run("benchmarks/compare.py", "--scale", "0.01", "--rounds", "1", "--out", tmp_path)
    for label in ("*live*, stall", "FSDP2", "*large*, seconds", "*many*, seconds", "ten times the tensors"):
        assert label in printed
    figures = json.loads((tmp_path / "results.json").read_text())["disk-large"]["figures"]
    assert figures["dcp.async_save"]["stall"] > 0
    assert "flashckpt, overlap" in "".join(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "last_row"),
    [
        ("scale.py --small 8 --large 16 --layers 1", ".metadata for stock DCP"),
        ("slow_storage.py --ranks 16 --saves 4 --layers 1", "restart with no records"),
        ("sharded.py --heads 1 --rounds 1", "FSDP2"),
    ],
)
def test_a_sharded_benchmark_prints_its_table(command, last_row):
    """Whether it meets its targets, and so its exit code, is for a quiet machine to say."""
    done = subprocess.run(
        [sys.executable, *f"benchmarks/{command}".split()], cwd=ROOT, capture_output=True, text=True
    )
    assert "Traceback" not in done.stderr
    assert done.stdout.splitlines()[-1].startswith(last_row)


@pytest.mark.long
def test_the_finetuning_benchmark_prints_every_table():
    command = [sys.executable, "benchmarks/finetuning.py", "--small", "--rounds", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    for label in ("dcp.load, cold cache", "stall, followed", "LoRA, omit, overlap", "LoRA on a base"):
        assert label in done.stdout
