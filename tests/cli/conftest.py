import contextlib
import io
import json
import shutil
import signal
from typing import NamedTuple

import pytest
import torch

from flashckpt import Checkpointer
from flashckpt.cli import commands
from harness import Node, run_ranks
from harness.states import network, train


class Answer(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli():
    """Runs a command in this process."""

    def run(*arguments):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = commands.dispatch(list(map(str, arguments)))
        return Answer(code, out.getvalue(), err.getvalue())

    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def saved(folder):
    """`saved(state)` commits it as step 1, and gives the run's folder."""

    def save(state, **options):
        with Checkpointer(folder, **options) as ckpt:
            ckpt.save_checkpoint(1, state)
        return folder

    return save


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Steps 10 and 20 of DDP on two nodes, so some pieces were in memory only; and rank 0's weights."""
    folder = tmp_path_factory.mktemp("trained") / "run"

    def job(rank):
        model = torch.nn.parallel.DistributedDataParallel(network(width=640))
        optimizer = torch.optim.AdamW(model.parameters())
        torch.manual_seed(rank)
        weights = {}
        with Checkpointer(folder) as ckpt:
            for step in (10, 20):
                train(model, optimizer, width=640)
                ckpt.save_checkpoint(step, {"model": model, "optimizer": optimizer, "epoch": step // 10})
                weights[step] = {name: tensor.clone() for name, tensor in model.module.state_dict().items()}
        return weights

    with Node() as one, Node() as other:
        return folder, run_ranks([one, other], job)[0]


@pytest.fixture
def run(trained, folder):
    """A copy of that run, to damage."""
    return shutil.copytree(trained[0], folder)
