"""tests/data/format-1 was written once, by `write`, and never is again. Every release must open it."""

import argparse
import datetime
import decimal
import fractions
import shutil
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import flashckpt
from flashckpt import Checkpointer, CheckpointWarning
from harness import run_ranks
from harness.states import assert_same

STORED = Path(__file__).parents[1] / "data/format-1"
RANKS = 3


def counting(*shape, dtype=torch.float32):
    return (torch.arange(int(np.prod(shape))) % 251).reshape(shape).to(dtype)


def training(filled):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(3, 2))
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters(), lr=0.25 if filled else 1.0)
    for parameter in model.parameters() if filled else ():
        parameter.data = counting(*parameter.shape)
        optimizer.state[parameter] = {"step": torch.tensor(7.0), "exp_avg": -counting(*parameter.shape)}
    return {"model": model, "optimizer": optimizer}


def plain(rank):
    moment = datetime.datetime(2026, 1, 2, 3, 4, tzinfo=datetime.timezone.utc)
    values = [None, True, 1.5, "é", 2**100, b"\0", bytearray(b"a"), {1}, frozenset({2}), (3,), 1j, range(4)]
    values += [slice(1, None), deque([1], 2), Path("a"), PurePosixPath("b"), PureWindowsPath("c:/d")]
    values += [moment, moment.date(), moment.time(), datetime.timedelta(1), decimal.Decimal("1.10")]
    values += [fractions.Fraction(1, 3), uuid.UUID(int=5), SimpleNamespace(a=1), torch.int8, torch.Size([2])]
    values += [torch.device("cpu"), np.float16(2), np.arange(3), np.dtype("<i2")]
    mappings = {"o": OrderedDict(a=1), "c": Counter("aa"), "d": defaultdict(list, a=[1])}
    return {
        "rank": rank,
        "own": torch.tensor([rank]),
        "shared": counting(260, 256, dtype=torch.uint8),
        "kinds": (counting(2, dtype=torch.bfloat16), counting(2, dtype=torch.complex64), torch.empty(0, 2)),
        "array": counting(65_536, dtype=torch.uint8).numpy(),
        "parameter": torch.nn.Parameter(counting(2)),
        "values": values,
        "keys": {1: "int", "1": "str", (1, b"2"): {}, **mappings},
        "inside": argparse.Namespace(t=counting(2), p=torch.nn.Parameter(counting(1)), **mappings),
    }


def write(rank, folder):
    """On two nodes, so that some pieces were in memory only."""
    sharded = distribute_tensor(counting(4, 5), init_device_mesh("cpu", (RANKS,)), [Shard(0)])
    with Checkpointer(folder, replicated="all") as checkpointer:
        checkpointer.save_checkpoint(7, {**training(True), "sharded": sharded, "plain": plain(rank)})


def assert_restores(restore, rank):
    state, expected = {**training(False), "sharded": torch.zeros(4, 5), "plain": {}}, training(True)
    assert restore(state).step == 7
    assert_same(state["plain"], plain(rank))
    assert_same(state["sharded"], counting(4, 5))
    assert_same(state["model"].state_dict(), expected["model"].state_dict())
    assert_same(state["optimizer"].state_dict()["state"], expected["optimizer"].state_dict()["state"])
    assert state["optimizer"].param_groups[0]["lr"] == 0.25


def test_each_rank_gets_its_own_back_and_the_run_goes_on(folder):
    def job(rank):
        with Checkpointer(folder) as checkpointer:
            assert_restores(checkpointer.restore, rank)
            checkpointer.save_checkpoint(1, {})
        return checkpointer.steps()

    shutil.copytree(STORED, folder)
    assert run_ranks(RANKS, job) == [[1, 7]] * RANKS
    assert flashckpt.load(folder) == {}


def test_one_process_reads_it():
    with pytest.warns(CheckpointWarning, match=r"plain\.rank, plain\.own"):
        assert_restores(lambda state: flashckpt.load(STORED, state), 0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_stock_pytorch_reads_it(tmp_path):
    dcp_to_torch_save(STORED / "step-7", tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt", weights_only=False)
    assert_same(whole["sharded"], counting(4, 5))
    assert_same(whole["plain"]["shared"], plain(0)["shared"])


def test_this_release_writes_what_those_tests_expect(folder, nodes):
    one, other = nodes(2)
    run_ranks([one, one, other], write, folder)
    with pytest.warns(CheckpointWarning):
        assert_restores(lambda state: flashckpt.load(folder, state), 0)
