"""Each framework's ranks are forked from a server that has imported it, with the shims of the examples."""

import functools
from pathlib import Path

import pytest

from harness import run_ranks
from harness.ranks import RankServer

ROOT = Path(__file__).parents[2]
_IMPORTS = {
    "deepspeed": [
        "deepspeed_zero",
        "flashckpt.integrations.transformers",
        "transformers.models.gpt2.modeling_gpt2",
    ],
    "megatron": ["megatron_gpt"],
    "torchtitan": ["torchtitan_llama"],
}


def paths_of(framework):
    return [ROOT / f".venv-{framework}", ROOT / "examples"]


@functools.cache
def _server(framework):
    return RankServer("torch._dynamo", *_IMPORTS[framework], python_path=paths_of(framework))


@pytest.fixture
def environment_of(tmp_path, monkeypatch):
    """Returns a framework's paths, and keeps its caches in the test's folder."""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return paths_of


@pytest.fixture
def ranks(request, environment_of):
    """`run_ranks`, with the framework that the test's file is named for."""
    return functools.partial(run_ranks, server=_server(request.path.stem.split("_")[1]))
