"""Checkpoints that stock DCP and `torch.save` wrote."""

import argparse
import copy
import datetime
import pathlib
import random
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import flashckpt
from flashckpt import Checkpointer, CheckpointError, CheckpointWarning
from flashckpt.restore.foreign import crc
from flashckpt_proto.storage.local import FileSource
from harness import run_ranks
from harness.states import assert_same, network, train
from interop.trainees import future_of, gathered, sharded_trainee, trainee

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def by_name(state, path):
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    dcp.save({**state, "model": model, "optimizer": optimizer}, checkpoint_id=path)


def by_position(state, path):
    dcp.save(state, checkpoint_id=path)


def unflattened(state, path):
    dcp.save(state, checkpoint_id=path, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))


def one_file(state, path, **options):
    torch.save({key: value.state_dict() for key, value in state.items()}, path, **options)


def legacy_file(state, path):
    one_file(state, path, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("write", [by_name, by_position, unflattened, one_file, legacy_file])
def test_live_objects_go_on_exactly_as_they_would_have(folder, write):
    original, fresh = trainee(0, 2), trainee(1)
    write(original, folder)
    assert flashckpt.load(folder, fresh).source == "disk"
    assert_same(future_of(fresh), future_of(original))


@pytest.mark.parametrize("write", [by_position, one_file])
def test_without_a_state_the_tree_suits_load_state_dict(folder, write):
    original, fresh = trainee(0, 2), trainee(1)
    write(original, folder)
    tree = flashckpt.load(folder)
    fresh["model"].load_state_dict(tree["model"])
    fresh["optimizer"].load_state_dict(tree["optimizer"])
    assert_same(fresh["model"].state_dict(), original["model"].state_dict())
    assert_same(fresh["optimizer"].state_dict()["state"], original["optimizer"].state_dict()["state"])


def odd_tensors():
    base = torch.arange(24.0).reshape(2, 3, 4)
    return {
        "transposed": base.transpose(0, 2),
        "channels last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "view": base[1],
        "strided": base[:, ::2, 1:],
        "expanded": torch.arange(3).expand(2, 3),
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 3),
        "large and transposed": torch.randn(3000, 1500).t(),
        **{
            str(t): torch.arange(6).to(t)
            for t in (torch.bool, torch.bfloat16, torch.float8_e5m2, torch.cfloat)
        },
    }


@pytest.mark.parametrize("save", [torch.save, lambda state, path: dcp.save(state, checkpoint_id=path)])
def test_tensors_of_any_strides_and_dtype(folder, save):
    save(tensors := odd_tensors(), folder)
    assert_same(flashckpt.load(folder), tensors)
    targets = {key: torch.empty(t.shape, dtype=t.dtype) for key, t in tensors.items()}
    flashckpt.load(folder, targets)
    assert_same(targets, tensors)


def test_plain_data_needs_no_allow_pickle(folder):
    state = {
        "rng": (
            random.getstate(),
            np.random.RandomState(1).get_state(),
            np.random.default_rng(1).bit_generator.state,
        ),
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("a/b"), mean=torch.ones(2)),
        "numpy": [np.float32(1.5), np.arange(6).reshape(2, 3).T, np.array(["a"]), np.empty((0, 2))],
        "containers": [{1, 2}, frozenset("a"), deque([1], 3), Counter("aab"), defaultdict(list, a=[1])],
        "small": [b"\xff", b"", bytearray(b"a"), 1j, range(3), slice(2), 1 << 100, None],
        "torch": [torch.Size([1]), torch.device("cpu"), torch.bfloat16, torch.__version__],
        "when": datetime.datetime(2026, 1, 2, tzinfo=datetime.timezone.utc),
        (1, 2): OrderedDict(parameter=torch.nn.Parameter(torch.ones(2))),
    }
    torch.save(state, folder)
    assert_same(flashckpt.load(folder), state)


def test_what_only_torchs_restricted_reader_knows(folder):
    state = {"sparse": torch.eye(3).to_sparse(), "conjugate": torch.tensor([1j]).conj()}
    torch.save(state, folder)
    loaded = flashckpt.load(folder)
    assert torch.equal(loaded["sparse"].to_dense(), torch.eye(3))
    assert loaded["conjugate"].tolist() == [-1j]


def test_a_file_of_one_tensor(tmp_path):
    torch.save(torch.arange(3), tmp_path / "bare.pt")
    assert_same(flashckpt.load(tmp_path / "bare.pt"), torch.arange(3))
    with pytest.raises(CheckpointError, match="without a state"):
        flashckpt.load(tmp_path / "bare.pt", {})


def test_a_wrappers_name_in_the_keys_does_not_matter_to_a_live_module(tmp_path):
    weights, fresh = network(0).state_dict(), network(1)
    torch.save({f"_orig_mod.module.{key}": value for key, value in weights.items()}, tmp_path / "ckpt_70.pt")
    assert flashckpt.load(tmp_path / "ckpt_70.pt", fresh).step == 70
    assert_same(fresh.state_dict(), weights)


def test_dotted_and_nested_keys_are_one_name_to_dcp(folder):
    dcp.save({"a.b": torch.ones(2), "c": {"d": {"e": 7}}, "none": {}}, checkpoint_id=folder)
    state = {"a": {"b": torch.zeros(2)}, "c": {"d.e": 0}, "none": {}}
    flashckpt.load(folder, state)
    assert_same(state, {"a": {"b": torch.ones(2)}, "c": {"d.e": 7}, "none": {}})


def test_an_optimizer_with_no_state(folder):
    model = network()
    dcp.save({"optimizer": torch.optim.SGD(model.parameters(), 0.5)}, checkpoint_id=folder)
    flashckpt.load(folder, {"optimizer": (optimizer := torch.optim.SGD(model.parameters(), 0.1))})
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_tied_weights_load_only_if_they_were_saved_equal(tmp_path):
    weight, tied = torch.randn(4), torch.zeros(4)
    dcp.save({"a": weight, "b": weight}, checkpoint_id=tmp_path / "tied")
    dcp.save({"a": weight, "b": weight + 1}, checkpoint_id=tmp_path / "apart")
    flashckpt.load(tmp_path / "tied", {"a": tied, "b": tied})
    assert_same(tied, weight)
    with pytest.raises(CheckpointError, match="a and b are tied here"):
        flashckpt.load(tmp_path / "apart", {"a": tied, "b": tied})


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"w": torch.zeros(3)}, r"m\.w is float32 \[2\] in the checkpoint and float32 \[3\]"),
        ({"w": torch.zeros(2).half()}, "float16"),
        ({"w": torch.zeros(2), "more": torch.zeros(1)}, r"lacks m\.more"),
        ({}, r"has m\.w"),
    ],
)
def test_a_state_that_does_not_fit_is_left_alone(folder, target, message):
    dcp.save({"m": {"first": torch.ones(2), "w": torch.ones(2)}}, checkpoint_id=folder)
    state = {"m": {"first": torch.zeros(2), **target}}
    with pytest.raises(CheckpointError, match=message):
        flashckpt.load(folder, state)
    assert not state["m"]["first"].any()


def test_a_sharded_checkpoint_loads_into_other_layouts(folder):
    def save(rank):
        state = sharded_trainee(0)
        train(state["model"], state["optimizer"], 2)
        by_name(state, folder)
        return gathered(state)

    def load(rank):
        flashckpt.load(folder, state := sharded_trainee(1))
        return gathered(state)

    expected = run_ranks(3, save)[0]
    for found in (*run_ranks(2, load), load(0)):
        assert_same(found, expected)


@pytest.mark.parametrize("save", [torch.save, lambda state, path: dcp.save(state, checkpoint_id=path)])
def test_a_rank_reads_only_its_share_in_bounded_pieces(folder, save):
    whole = torch.arange(8 << 20, dtype=torch.int32).reshape(2048, -1)
    save({"rows": whole, "columns": whole + 1}, folder)

    def load(rank):
        sizes, read_into = [], FileSource.read_into
        FileSource.read_into = lambda s, at, views: (
            sizes.append(sum(map(len, views))),
            read_into(s, at, views),
        )
        mesh, whole = (
            init_device_mesh("cpu", (2,)),
            torch.arange(8 << 20, dtype=torch.int32).reshape(2048, -1),
        )
        read = []
        for dim, key in enumerate(["rows", "columns"]):
            target = distribute_tensor(torch.zeros_like(whole), mesh, [Shard(dim)], src_data_rank=None)
            flashckpt.load(folder, {key: target})
            assert torch.equal(target.to_local(), whole.chunk(2, dim)[rank] + dim)
            read.append(sum(sizes))
        return read[0], max(sizes)

    for for_rows, largest in run_ranks(2, load):
        assert for_rows < 0.55 * whole.nbytes
        assert largest < 0.35 * whole.nbytes


def test_a_save_without_collectives_has_metadata_for_each_rank(folder):
    def save(rank):
        spread = distribute_tensor(torch.arange(6.0), init_device_mesh("cpu", (2,)), [Shard(0)])
        dcp.save({"spread": spread, "rank": rank}, checkpoint_id=folder, use_collectives=False)
        torch.distributed.barrier()
        return flashckpt.load(folder)

    for rank, tree in enumerate(run_ranks(2, save)):
        assert_same(tree, {"spread": torch.arange(6.0), "rank": rank})


def test_a_job_that_switches_from_dcp_resumes_and_its_old_folders_stay(folder):
    original, fresh = trainee(0, 2), trainee(1)
    by_name(trainee(2, 1), folder / "step-9")
    by_name(original, folder / "step-10")
    with Checkpointer(folder, keep_last=1) as checkpointer:
        assert checkpointer.restore(fresh).step == 10
        assert_same(future_of(fresh), future_of(copy.deepcopy(original)))
        checkpointer.save_checkpoint(11, fresh)
        checkpointer.save_checkpoint(12, fresh).wait()
        assert checkpointer.steps() == [9, 10, 12]
        assert checkpointer.restore(fresh).step == 12
        assert checkpointer.restore(fresh, 9).step == 9


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_a_damaged_dcp_step_is_passed_over_with_a_warning(folder, damage):
    for step in (1, 2):
        dcp.save({"w": torch.full((5 << 20,), float(step))}, checkpoint_id=folder / f"step-{step}")
    file = folder / "step-2" / "__0_0.distcp"
    data = bytearray(file.read_bytes())
    data[10 << 20] ^= 1
    file.unlink() if damage == "remove" else file.write_bytes(data if damage == "flip" else data[:-9])
    state = {"w": torch.zeros(5 << 20)}
    with pytest.warns(CheckpointWarning, match="__0_0.distcp"):
        assert flashckpt.load(folder, state).step == 1
    assert state["w"].eq(1).all()


def test_a_checksum_is_the_same_in_any_order_of_reading():
    data = memoryview(random.Random(0).randbytes(5000))
    parts = [(700, 701), (3000, 5000), (0, 700), (701, 3000)]
    for expected, verdict in ((zlib.crc32(data), True), (1, False)):
        check = crc.UnorderedCrc32(len(data), expected)
        assert [check.add(a, [data[a:b]]) for a, b in parts] == [True, True, True, verdict]


def test_lists_of_empty_dicts_that_dcp_drops_are_no_mismatch(tmp_path):
    def fresh(value):
        optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=1.0)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(pow, 0.5))
        return {"scheduler": scheduler, "items": [{"a": torch.full((2,), value)}, {}]}

    (saved := fresh(1.0))["scheduler"].last_epoch = 7
    dcp.save(saved, checkpoint_id=tmp_path / "stock")
    flashckpt.load(tmp_path / "stock", state := fresh(0.0))
    assert_same(state["items"], saved["items"])
    assert state["scheduler"].state_dict() == saved["scheduler"].state_dict()


def test_a_file_from_dcps_converter_gets_its_integer_keys_back(tmp_path):
    def fresh(milestone):
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [milestone])
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    dcp.save(fresh(2), checkpoint_id=tmp_path / "stock")
    dcp_to_torch_save(tmp_path / "stock", tmp_path / "all.pt")
    flashckpt.load(tmp_path / "all.pt", state := fresh(5))
    assert state["scheduler"].milestones == {2: 1}
