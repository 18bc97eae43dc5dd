import fractions
import functools
import os
import pickle
import shutil
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import flashckpt
from flashckpt import CheckpointError, CheckpointWarning
from flashckpt.compat import bytecheckpoint as bcp
from harness import run_ranks
from harness.states import assert_same, network, train

TRACKER = "latest_checkpointed_iteration.txt"


def wrapped(framework, seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(160, 161), torch.nn.Linear(161, 160))
    if framework == "fsdp":
        return FSDP(model, use_orig_params=True, device_id=torch.device("cpu"))
    if framework == "fsdp2":
        return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return DistributedDataParallel(model)


def whole(model, optimizer):
    """As PyTorch itself gathers them."""
    weights, moments = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    moments = {name: dict(sorted(state.items())) for name, state in sorted(moments["state"].items())}
    return pickle.loads(pickle.dumps((dict(weights), moments)))


def script(rank, path, framework, resume):
    model = wrapped(framework, seed=resume)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    torch.manual_seed(rank)
    state, seen = {"model": model, "optimizer": optimizer, "extra_state": {"rng": torch.get_rng_state()}}, []
    if resume:
        state["extra_state"] = {}
        with pytest.warns(CheckpointWarning, match="extra_state.rng"):
            bcp.load(f"{path}/global_step_0", state, framework=framework, fast_loading=True)
        assert_same(state["extra_state"], {"rng": torch.get_rng_state()})
        seen.append(whole(model, optimizer))
    for step in range(3):
        train(model, optimizer)
        seen.append(whole(model, optimizer))
        bcp.save(path, state, framework=framework, fast_saving=True, global_steps=step)
    dist.barrier()
    dist.destroy_process_group()
    return seen


@pytest.mark.parametrize("framework", ["ddp", "fsdp", "fsdp2"])
def test_a_script_goes_from_four_ranks_to_two_and_overwrites_its_steps(framework, folder):
    first = run_ranks(4, script, str(folder), framework, False)[0]
    assert (folder / TRACKER).read_text() == "2"
    second = run_ranks(2, script, str(folder), framework, True)
    for seen in second:
        assert_same(seen[0], first[0])
    for step in range(3):
        expected = second[0][step + 1][0]
        state = {"model": {name: torch.zeros_like(tensor) for name, tensor in expected.items()}}
        flashckpt.load(folder / f"global_step_{step}", state)
        assert_same(state["model"], expected)


def fresh(seed=0, **extra):
    model = network(seed)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "extra_state": extra}


def assert_loads(path, expected, **options):
    bcp.load(path, state := fresh(9), "ddp", **options)
    assert_same(state["model"].state_dict(), expected["model"].state_dict())
    assert state["extra_state"] == expected["extra_state"]


def test_the_tracker_and_the_callback_follow_the_commit(node, folder):
    node.start_agent()
    seen, called = [], threading.Event()

    def callback():
        seen.append(((folder / TRACKER).read_text(), len(list(folder.glob("*/.metadata")))))
        called.set()

    bcp.save(folder, fresh(), "ddp", global_steps=1, callback=callback)
    assert seen == [("1", 1)]
    called.clear()
    node.hold_disk()
    bcp.save(folder, state := fresh(2, step=2), "ddp", True, 2, callback)
    node.wait_until_disk_is_held()
    assert_loads(folder / "global_step_2", state)  # from memory, since the disk is held
    assert (folder / TRACKER).read_text() == "1"
    node.release_disk()
    assert called.wait(60)
    node.fail_disk(28)
    with pytest.raises(CheckpointError, match="not written"):
        bcp.save(folder, state, "ddp", global_steps=3, callback=callback)
    assert seen == [("1", 1), ("2", 2)]


def test_roles_with_folders_of_their_own_share_the_slots(node, folder):
    states = {"actor": fresh(1), "critic": fresh(2)}
    for step in (1, 2):
        for role, state in states.items():
            bcp.save(folder / f"global_step_{step}" / role, state, "ddp", False, step, None, role, True)
    assert len(node.segments()) == 2
    for role, state in states.items():
        assert_loads(folder / "global_step_1" / role, state, role=role)
    bcp.save(folder, states["actor"], "ddp", global_steps=3, role="actor")
    with pytest.raises(CheckpointError, match="its own ckpt_path"):
        bcp.save(folder, states["critic"], "ddp", global_steps=3, role="critic")
    assert_loads(folder / "global_step_3", states["actor"])


def test_a_folder_may_be_saved_without_a_step_copied_and_deleted(folder, tmp_path):
    bcp.DDPCheckpointer.save(folder / "last", state := fresh(1), True)
    bcp.DDPCheckpointer.save(folder / "last", state := fresh(2))
    assert not list(folder.rglob(TRACKER))
    shutil.copytree(folder / "last", tmp_path / "copy")
    shutil.rmtree(folder)
    with pytest.raises(CheckpointError, match="no committed checkpoint"):
        assert_loads(folder / "last", state)
    assert_loads(tmp_path / "copy", state)
    bcp.save(folder / "last", state := fresh(3), "ddp")
    assert_loads(folder / "last", state)


def test_the_memory_of_many_folders_is_bounded(node, tmp_path):
    for number in range(6):
        bcp.save(tmp_path / f"run{number}", fresh(), "ddp", global_steps=1)
    assert len(node.segments()) <= 8


def test_extra_state_becomes_what_was_saved(folder):
    state = fresh(ratio=fractions.Fraction(1, 3), call=functools.partial(max, 1))
    state["extra_state"]["scheduler"] = torch.optim.lr_scheduler.StepLR(state["optimizer"], 7)
    with pytest.raises(CheckpointError, match="allow_pickle"):
        bcp.save(folder, state, "ddp", global_steps=1)
    bcp.save(folder, state, "ddp", global_steps=1, allow_pickle=True)
    state = fresh(stale=1)
    scheduler = state["extra_state"]["scheduler"] = torch.optim.lr_scheduler.StepLR(state["optimizer"], 1)
    bcp.load(folder / "global_step_1", state, "ddp", allow_pickle=True)
    extra = state["extra_state"]
    assert list(extra) == ["ratio", "call", "scheduler"]
    assert (extra["call"](0), extra["scheduler"], scheduler.step_size) == (1, scheduler, 7)


def test_bad_arguments_are_refused(folder):
    bcp.save(folder, state := fresh(), "ddp", global_steps=1)
    for call, message in [
        (lambda: bcp.save(folder, state, "megatron"), "framework"),
        (lambda: bcp.save(folder, {**state, "rng": 1}, "ddp"), "extra_state"),
        (lambda: bcp.save(folder, {"extra_state": {}}, "ddp"), "model"),
        (lambda: bcp.save(folder, state, "ddp", global_steps=-1), "global_steps"),
        (lambda: bcp.save(folder, state, "ddp"), "a folder inside it"),
        (lambda: bcp.save(folder, state, "ddp", callback="done"), "callback"),
        (lambda: bcp.load(folder, state, "ddp"), "global_step_N"),
        (lambda: bcp.load(folder / "global_step_2", state, "ddp"), "global_step_2"),
        (lambda: bcp.load(folder / "global_step_1", {"model": network()[:1]}, "ddp"), "strict=False"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            call()
    bcp.load(folder / "global_step_1", {"model": (part := network(1)[:1])}, "ddp", strict=False)
    assert_same(part[0].state_dict(), state["model"][0].state_dict())


def switched(path, wrap=lambda model: model):
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5)
    bcp.load(path, state := {"model": wrap(model), "optimizer": optimizer, "extra_state": {}}, "ddp")
    return state, {"model": model.state_dict(), "optimizer": optimizer.state_dict(), **state["extra_state"]}


def test_a_job_that_switches_resumes_from_bytecheckpoints_folder(sample, folder):
    expected = sample("bytecheckpoint_ddp")

    def job(rank):
        state, loaded = switched(folder / "global_step_7", DistributedDataParallel)
        assert_same(loaded, expected)
        bcp.save(folder, state, "ddp", global_steps=8)
        assert switched(folder / "global_step_7")[1]["step"] == 7
        bcp.save(folder, {**state, "extra_state": {"step": -7}}, "ddp", global_steps=7)
        assert switched(folder / "global_step_7")[1]["step"] == -7

    run_ranks(2, job)


def test_an_old_tensor_is_read_with_its_strides(sample, folder):
    weight = sample("bytecheckpoint_ddp")["model"]["weight"]
    path = folder / "global_step_7/model/.metadata"
    row_major, column_major = b"K\x04K\x01\x86", b"K\x01K\x03\x86"
    assert path.read_bytes().count(row_major) == 1
    path.write_bytes(path.read_bytes().replace(row_major, column_major))
    assert_same(flashckpt.load(folder / "global_step_7")["model"]["weight"], weight.reshape(4, 3).T)


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    "name", ["model/.metadata", "extra_state/extra_state_rank_0.pt", "model/__0_0.distcp"]
)
def test_a_spoiled_old_folder_raises_and_runs_nothing(name, sample, folder):
    sample("bytecheckpoint_ddp")
    path, trap = folder / "global_step_7" / name, Trap(folder / "sprung")
    if name.endswith(".pt"):
        torch.save({"step": trap}, path)
    else:
        path.write_bytes(pickle.dumps(trap) if name.endswith("metadata") else path.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=path.name):
        switched(folder / "global_step_7")
    assert not (folder / "sprung").exists()
