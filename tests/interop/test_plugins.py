"""FlashWriter and FlashReader under the real `torch.distributed.checkpoint`."""

import dataclasses
import io
import json
import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.state_dict import get_state_dict

import flashckpt
from flashckpt import MEMORY, Checkpointer, CheckpointError, CheckpointWarning
from flashckpt.dcp import FlashReader, FlashWriter
from harness import run_ranks
from harness.states import assert_same, train
from interop.trainees import future_of, gathered, sharded_trainee, trainee

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def plain(seed):
    torch.manual_seed(seed)
    return {
        "big": {"w": torch.randn(200, 100), "b": torch.randn(3).bfloat16(), "empty": torch.empty(0, 2)},
        "mixed": [torch.randn(2), {"n": seed}, [seed, seed]],
        "pair": (torch.randn(2), seed),
        "array": np.full(20_000, seed),
        "step": seed,
    }


def as_dcp(state):
    return dict(zip(("model", "optimizer"), get_state_dict(state["model"], state["optimizer"])))


def test_every_reader_reads_what_every_writer_wrote(folder):
    with Checkpointer(folder) as checkpointer:
        dcp.save(plain(0), checkpoint_id=folder / "step-0")
        dcp.save(plain(1), storage_writer=FlashWriter(checkpointer, 1))
        dcp.async_save(plain(2), storage_writer=FlashWriter(checkpointer, 2)).result()
        with pytest.warns(FutureWarning):
            dcp.save_state_dict(plain(3), FlashWriter(checkpointer, 3), no_dist=True)
        checkpointer.save_checkpoint(4, plain(4)).wait()
        for step in range(5):
            dcp.load(state := plain(9), storage_reader=FlashReader(checkpointer, step))
            assert_same(state, plain(step))
            assert_same(flashckpt.load(folder, step=step), plain(step))
        for step in (1, 2, 3):
            dcp.load(state := plain(9), checkpoint_id=folder / f"step-{step}")
            assert_same(state, plain(step))
            checkpointer.restore(state := plain(9) | {"pair": None}, step)
            assert_same(state, plain(step))


def test_live_objects_restore_from_what_dcp_flattened(folder):
    original, fresh = trainee(0, 2), trainee(1)
    with Checkpointer(folder, rescue=False) as checkpointer:
        dcp.save(original, storage_writer=FlashWriter(checkpointer, 2, MEMORY))
        assert checkpointer.restore(fresh).source == "memory"
    assert_same(future_of(fresh), future_of(original))


def test_async_save_takes_the_values_at_the_call_and_ends_with_the_commit(folder, node):
    node.start_agent()
    node.hold_disk()
    with Checkpointer(folder) as checkpointer:
        future = dcp.async_save(state := plain(1), storage_writer=FlashWriter(checkpointer, 1))
        state["big"]["w"].zero_()
        state["mixed"][2].clear()
        node.wait_until_disk_is_held()
        assert not future.done()
        node.release_disk()
        assert "big.w" in future.result().state_dict_metadata
        assert_same(flashckpt.load(folder), plain(1))


class Failing(dcp.DefaultSavePlanner):
    def create_local_plan(self):
        raise OSError("no plan today")


def test_failures_are_told_and_the_next_save_works(folder):
    with Checkpointer(folder) as checkpointer:
        with pytest.raises(CheckpointError, match="has no save yet"):
            FlashReader(checkpointer).read_metadata()
        future = dcp.async_save(plain(1), storage_writer=FlashWriter(checkpointer, 1), planner=Failing())
        with pytest.raises(CheckpointException, match="no plan today"):
            future.result()
        with pytest.raises(CheckpointException, match=r"Cannot save odd: .* allow_pickle=True"):
            dcp.save({"odd": object()}, storage_writer=FlashWriter(checkpointer, 1))
        dcp.save(plain(2), storage_writer=(writer := FlashWriter(checkpointer, 2)))
        writer.handle.wait()
        assert checkpointer.steps() == [2]


class Halving(dcp.DefaultSavePlanner):
    """Renames the keys, saves tensors as float16, and values as JSON."""

    def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
        super().set_up_planner({f"old_{k}": v for k, v in state_dict.items()}, storage_meta, is_coordinator)

    def create_local_plan(self):
        plan = super().create_local_plan()
        for item in plan.items:
            if item.tensor_data:
                item.tensor_data.properties.dtype = torch.float16
        return dataclasses.replace(plan, items=[i for i in plan.items if i.index.fqn != "old_secret"])

    def transform_object(self, write_item, value):
        return value.half() if write_item.tensor_data else io.BytesIO(json.dumps(value).encode())


class Doubling(dcp.DefaultLoadPlanner):
    """Undoes Halving, through one buffer."""

    def set_up_planner(self, state_dict, metadata=None, is_coordinator=False):
        self.target, self.buffer = state_dict, torch.empty(4).half()
        super().set_up_planner({f"old_{k}": v for k, v in state_dict.items()}, metadata, is_coordinator)

    def resolve_tensor(self, read_item):
        return self.buffer

    def commit_tensor(self, read_item, tensor):
        super().resolve_tensor(read_item).copy_(tensor)

    def load_bytes(self, read_item, value):
        self.target[read_item.dest_index.fqn.removeprefix("old_")] = json.load(value)


def test_custom_planners_are_honoured(folder):
    saved = {"a": torch.arange(4.0), "b": torch.ones(4), "notes": [1, "two"]}
    with Checkpointer(folder) as checkpointer:
        dcp.save({**saved, "secret": 1}, storage_writer=FlashWriter(checkpointer, 1), planner=Halving())
        assert list(FlashReader(checkpointer).read_metadata().planner_data) == ["old_a", "old_b", "old_notes"]
        checkpointer.wait()
        for reader in (FlashReader(checkpointer), dcp.FileSystemReader(folder / "step-1")):
            state = {"a": torch.zeros(4), "b": torch.zeros(4), "notes": None}
            with pytest.warns(FutureWarning):
                dcp.load_state_dict(state, reader, no_dist=True, planner=Doubling())
            assert_same(state, saved)
        with pytest.warns(CheckpointWarning, match="cast: old_a"):
            dcp.load(state := {"old_a": torch.zeros(4)}, storage_reader=FlashReader(checkpointer))
        assert_same(state["old_a"], saved["a"])


def test_a_planner_that_does_not_flatten(folder):
    with Checkpointer(folder) as checkpointer:
        planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
        dcp.save(plain(1), storage_writer=FlashWriter(checkpointer, 1), planner=planner)
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        dcp.load(state := plain(2), storage_reader=FlashReader(checkpointer), planner=planner)
        assert_same(state, plain(1))


def test_a_damaged_save_is_passed_over_with_a_warning(folder):
    with Checkpointer(folder) as checkpointer:
        for step in (1, 2):
            dcp.save(plain(step), storage_writer=FlashWriter(checkpointer, step))
    (file,) = (folder / "step-2").glob("*.distcp")
    with file.open("r+b") as opened:
        os.pwrite(opened.fileno(), b"rot!", 5000)
    with Checkpointer(folder) as checkpointer, pytest.warns(CheckpointWarning, match="step 2"):
        dcp.load(state := plain(9), storage_reader=(reader := FlashReader(checkpointer)))
    assert reader.restored.step == 1
    assert_same(state, plain(1))


def test_a_sharded_save_is_read_on_other_ranks_by_every_reader(folder):
    def save(rank):
        state, planner = sharded_trainee(0), dcp.DefaultSavePlanner(enable_plan_caching=True)
        with Checkpointer(folder) as checkpointer:
            for step in (1, 2):
                train(state["model"], state["optimizer"])
                tree = {**as_dcp(state), "same": torch.ones(50_000), "only": {f"rank{rank}": rank}}
                dcp.async_save(tree, storage_writer=FlashWriter(checkpointer, step), planner=planner).result()
            again = sharded_trainee(1)
            assert checkpointer.restore(again).source == "memory"
            assert_same(gathered(again), gathered(state))
            with pytest.raises(CheckpointException, match="the Checkpointer has 3"):
                dcp.save(plain(1), storage_writer=FlashWriter(checkpointer, 3), no_dist=True)
        return gathered(state)

    def load(rank):
        states = [sharded_trainee(1) for _ in range(3)]
        with Checkpointer(folder) as checkpointer:
            checkpointer.restore(states[0])
            dcp.load(as_dcp(states[1]), storage_reader=FlashReader(checkpointer))
        dcp.load(as_dcp(states[2]), checkpoint_id=folder / "step-2")
        return [gathered(state) for state in states]

    expected = run_ranks(3, save)[0]
    for found in run_ranks(2, load)[1]:
        assert_same(found, expected)
    assert sum(file.stat().st_size for file in (folder / "step-2").glob("*.distcp")) < 600_000

    with Checkpointer(folder) as checkpointer:
        metadata = (reader := FlashReader(checkpointer)).read_metadata()
        described = metadata.state_dict_metadata
        chunks = [(*c.offsets, *c.sizes) for c in described["optimizer.state.0.weight.exp_avg"].chunks]
        assert chunks == [(0, 0, 54, 160), (54, 0, 54, 160), (108, 0, 53, 160)]
        flat = {
            key: torch.empty(item.size, dtype=item.properties.dtype) if hasattr(item, "size") else None
            for key, item in described.items()
        }
        dcp.load(flat, storage_reader=reader)
    tree = unflatten_state_dict(flat, metadata.planner_data)
    assert_same(tree["optimizer"]["state"]["0.weight"]["exp_avg"], expected[4])
    assert tree["only"] == {"rank0": 0, "rank1": 1, "rank2": 2}
    assert tree["optimizer"]["param_groups"][0]["params"] == ["0.weight", "0.bias", "1.weight", "1.bias"]


def test_the_example_resumes_where_it_stopped(folder):
    def run(rank, steps):
        sys.argv = ["example", "--folder", str(folder), "--steps", str(steps)]
        return runpy.run_path(example)["train"]()

    example = str(Path(__file__).parents[2] / "examples" / "dcp_plugins.py")
    first = run_ranks(2, run, 2)[0]
    second = run_ranks(2, run, 4)[0]
    folder = folder / "unbroken"
    assert (len(first), first + second) == (2, run_ranks(2, run, 4)[0])


def test_ids_and_overwrite_are_as_in_the_stock_classes(folder):
    state = {"weights": torch.ones(2), "blob": io.BytesIO(b"abc")}
    with Checkpointer(folder) as checkpointer:
        for step, storage in ((1, flashckpt.DISK), (2, MEMORY)):
            dcp.save(
                state, storage_writer=(writer := FlashWriter(checkpointer, step, storage, overwrite=False))
            )
            with pytest.raises(CheckpointException, match="Checkpoint already exists"):
                dcp.save(state, storage_writer=FlashWriter(checkpointer, step, overwrite=False))
            meta = (reader := FlashReader(checkpointer)).read_metadata().storage_meta
            assert (meta.save_id, meta.load_id) == (writer.save_id, reader.load_id)
            assert meta.checkpoint_id == writer.storage_meta().checkpoint_id == str(folder / f"step-{step}")
        dcp.load(loaded := {"blob": io.BytesIO()}, storage_reader=FlashReader(checkpointer))
    assert loaded["blob"].read() == b"abc"
