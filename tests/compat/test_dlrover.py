import os
import shutil

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullStateDictConfig, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.nn.parallel import DistributedDataParallel

import flashckpt
from flashckpt import CheckpointError, CheckpointWarning
from flashckpt.compat.dlrover import (
    DdpCheckpointer,
    FsdpFullCheckpointer,
    FsdpShardCheckpointer,
    KeepLatestStepStrategy,
    KeepStepIntervalStrategy,
    StorageType,
)
from harness import run_ranks
from harness.ranks import KILLED, die
from harness.states import assert_same, network, stamped, train


def listed(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != "_flashckpt")


def ddp_script(rank, directory, dies_after=None):
    model = DistributedDataParallel(network(), broadcast_buffers=False)
    optimizer = torch.optim.AdamW(model.parameters())
    checkpointer = DdpCheckpointer(directory)
    loaded = checkpointer.load_checkpoint()
    if "model" in loaded:
        model.load_state_dict(loaded["model"])
        optimizer.load_state_dict(loaded["optimizer"])
    for step in range(loaded.get("step", 0) + 1, 6):
        torch.manual_seed(10 * step + rank)
        train(model, optimizer)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        path = os.path.join(directory, f"checkpoint-{step}.pt")
        checkpointer.save_checkpoint(step, state, path, storage_type=StorageType.MEMORY)
        if step % 2 == 0:
            checkpointer.save_checkpoint(step, state, path, storage_type=StorageType.DISK)
        if step == dies_after:
            dist.barrier()
            die()
    checkpointer.wait_latest_checkpoint()
    return loaded.get("step"), state


def test_a_killed_ddp_script_goes_on_from_its_last_memory_save(folder, tmp_path):
    unbroken = run_ranks(2, ddp_script, tmp_path / "unbroken")
    assert run_ranks(2, ddp_script, folder, 3) == [KILLED] * 2
    for (start, state), (_, expected) in zip(run_ranks(2, ddp_script, folder), unbroken):
        assert start == 3
        assert_same(state, expected)
    weights = 2 * 3 * 160 * 160 * 4
    assert sum(path.stat().st_size for path in folder.glob("checkpoint-4.pt/*.distcp")) < 1.5 * weights


@pytest.mark.parametrize("kind", [FsdpShardCheckpointer, FsdpFullCheckpointer])
def test_an_fsdp_script_resumes(kind, folder):
    def script(rank, first):
        model = FSDP(network(seed=0 if first else 1), device_id=torch.device("cpu"))
        optimizer = torch.optim.AdamW(model.parameters())
        checkpointer = kind(str(folder))
        extra = checkpointer.load_checkpoint(model, optimizer)
        if first:
            train(model, optimizer, 2)
            checkpointer.save_checkpoint(2, model, optimizer, {"epoch": 1}, storage_type=StorageType.MEMORY)
        torch.manual_seed(rank)
        return extra, train(model, optimizer, 2), [p.detach().clone() for p in model.parameters()]

    for saved, resumed in zip(run_ranks(2, script, True), run_ranks(2, script, False)):
        assert (saved[0], resumed[0]) == ({}, {"step": 2, "epoch": 1})
        assert_same(resumed[1:], saved[1:])


def test_with_several_shards_each_rank_gets_its_own_state(folder):
    def script(rank):
        checkpointer = DdpCheckpointer(folder, local_shard_num=2, global_shard_num=2)
        checkpointer.save_checkpoint(1, stamped(1, rank), folder / f"first/rank_{rank}.pt")
        checkpointer.save_checkpoint(2, stamped(2, rank))
        assert_same(checkpointer.load_checkpoint(), stamped(2, rank))
        assert_same(checkpointer.load_checkpoint(folder / f"first/rank_{rank}.pt"), stamped(1, rank))
        assert_same(checkpointer.load_checkpoint(folder / f"2/rank_{rank}.pt"), stamped(2, rank))
        checkpointer.save_checkpoint(3, stamped(3, rank), folder / f"rank_{rank}.pt")
        assert_same(checkpointer.load_checkpoint(folder / f"rank_{rank}.pt"), stamped(3, rank))

    run_ranks(2, script)
    assert listed(folder) == ["first", "rank_0.pt", "step-2"]


def test_rank_zero_may_save_alone_in_a_local_run(folder):
    def script(rank):
        checkpointer = DdpCheckpointer(folder, process_group=flashckpt.LOCAL)
        if rank == 0:
            checkpointer.save_checkpoint(1, stamped(1), storage_type=StorageType.MEMORY)
        dist.barrier()
        assert_same(checkpointer.load_checkpoint(), stamped(1))

    run_ranks(2, script)


def test_a_state_that_only_rank_zero_has_fails_and_says_what_to_do(folder):
    def script(rank):
        checkpointer = DdpCheckpointer(folder)
        checkpointer.save_checkpoint(1, stamped(1) if rank == 0 else {}, storage_type=StorageType.MEMORY)
        with pytest.raises(CheckpointError, match=r"flashckpt\.LOCAL"):
            checkpointer.wait_latest_checkpoint()
        assert checkpointer.load_checkpoint() == {}

    run_ranks(2, script)


def test_a_path_outside_the_directory_is_written_and_resumed_from(folder, tmp_path):
    checkpointer, path = DdpCheckpointer(folder), tmp_path / "best/model.pt"
    checkpointer.save_checkpoint(1, stamped(1), path)
    assert_same(checkpointer.load_checkpoint(), stamped(1))
    checkpointer.save_checkpoint(2, stamped(2))
    checkpointer.wait_latest_checkpoint()
    assert_same(checkpointer.load_checkpoint(path), stamped(1))
    shutil.copytree(path, tmp_path / "copy")
    assert_same(checkpointer.load_checkpoint(tmp_path / "copy"), stamped(1))
    for absent in (folder / "9/rank_0.pt", folder / "nothing.pt", tmp_path / "nothing.pt"):
        with pytest.raises(CheckpointError):
            checkpointer.load_checkpoint(absent)
    assert not (tmp_path / "_flashckpt").exists()


@pytest.mark.parametrize(
    ("kind", "kept"), [(KeepLatestStepStrategy, [4, 5]), (KeepStepIntervalStrategy, [2, 4, 5])]
)
def test_a_strategy_prunes(kind, kept, folder):
    checkpointer = DdpCheckpointer(str(folder), deletion_strategy=kind(2, f"{folder}/"))
    for step in range(1, 6):
        checkpointer.save_checkpoint(step, stamped(step))
    checkpointer.wait_latest_checkpoint()
    assert listed(folder) == [f"step-{step}" for step in kept]


def test_a_wait_ends_at_its_timeout_or_with_the_failure(node, folder):
    node.start_agent()
    checkpointer = DdpCheckpointer(folder)
    node.hold_disk()
    checkpointer.save_checkpoint(1, stamped(1))
    with pytest.raises(TimeoutError):
        checkpointer.wait_latest_checkpoint(0.05)
    node.release_disk()
    checkpointer.wait_latest_checkpoint()
    node.fail_disk(28)
    checkpointer.save_checkpoint(2, stamped(2))
    with pytest.raises(CheckpointError, match="Step 2 was not written"):
        checkpointer.wait_latest_checkpoint()
    checkpointer.wait_latest_checkpoint()


def test_a_replica_outlives_its_node(nodes, folder):
    def script(rank, first):
        checkpointer = DdpCheckpointer(folder, 1, 2, replica_count=1)
        if not first:
            return checkpointer.load_checkpoint()
        checkpointer.save_checkpoint(1, stamped(1, rank), storage_type=StorageType.MEMORY)
        checkpointer.wait_latest_checkpoint()
        dist.barrier()

    kept, lost = nodes(2)
    for node in (kept, lost):
        node.start_agent()
        node.fail_disk(5)  # so that no rescue helps
    run_ranks([kept, lost], script, True)
    lost.wipe()
    assert_same(run_ranks([kept, lost], script, False), [stamped(1, 0), stamped(1, 1)])


def test_an_argument_that_cannot_be_honoured_says_so(folder, tmp_path):
    for arguments, message in [
        ({"deletion_strategy": object()}, "KeepLatestStepStrategy"),
        ({"deletion_strategy": KeepLatestStepStrategy(1, tmp_path)}, "the checkpoints go to"),
        ({"deletion_strategy": KeepStepIntervalStrategy(0, folder)}, "keep_interval"),
        ({"global_shard_num": 0}, "global_shard_num"),
        ({"replica_count": -1}, "replica_count"),
        ({"save_timeout": 0}, "save_timeout"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            DdpCheckpointer(folder, **arguments)
    with pytest.warns(CheckpointWarning, match="comm_backend") as caught:
        checkpointer = DdpCheckpointer(folder, comm_backend="gloo")
    assert caught[0].filename == __file__
    (folder / "last.pt").write_text("someone's")
    with pytest.raises(CheckpointError, match="is a file"):
        checkpointer.save_checkpoint(1, stamped(1), folder / "last.pt")
    with pytest.raises(CheckpointError, match="a folder inside it"):
        checkpointer.save_checkpoint(1, stamped(1), folder)


def test_a_job_that_switches_resumes_from_dlrovers_folder(sample, folder):
    expected = sample("dlrover_ddp")
    expected["model"] = dict(expected["model"])  # as DLRover stores it
    checkpointer = DdpCheckpointer(folder)
    assert_same(checkpointer.load_checkpoint(), expected)
    checkpointer.save_checkpoint(8, stamped(8))
    assert_same(checkpointer.load_checkpoint(), stamped(8))
    assert_same(checkpointer.load_checkpoint(folder / "7/rank_0.pt"), expected)


def test_an_fsdp_job_resumes_from_a_full_checkpoint_in_dlrovers_layout(folder):
    def script(rank):
        def make(seed):
            model = FSDP(network(seed), device_id=torch.device("cpu"))
            return model, torch.optim.AdamW(model.parameters())

        train(*(old := make(0)))
        with FSDP.state_dict_type(old[0], StateDictType.FULL_STATE_DICT, FullStateDictConfig()):
            state = {"model": old[0].state_dict(), "optimizer": FSDP.optim_state_dict(*old), "step": 1}
        if rank == 0:
            (folder / "1").mkdir(parents=True)
            torch.save(state, folder / "1/rank_0.pt")
            (folder / "dlrover_latest.txt").write_text("1")
        new = make(1)
        assert FsdpFullCheckpointer(folder).load_checkpoint(*new) == {"step": 1}
        return [(torch.manual_seed(rank), train(*pair, 2))[1] for pair in (old, new)]

    for before, after in run_ranks(2, script):
        assert after == before


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_an_old_folder_that_cannot_be_read_is_never_a_fresh_start(sample, folder):
    sample("dlrover_ddp")
    shutil.copy(folder / "7/rank_0.pt", folder / "7/rank_1.pt")
    with pytest.raises(CheckpointError, match="in 2 shards"):
        DdpCheckpointer(folder, 2, 2).load_checkpoint()
    torch.save({"step": Trap(folder / "sprung")}, folder / "7/rank_0.pt")
    checkpointer = DdpCheckpointer(folder)
    with pytest.raises(CheckpointError, match="allow_pickle"):
        checkpointer.load_checkpoint()
    assert not (folder / "sprung").exists()
    for text, message in [("8", "has no rank_0"), ("../7", "not a step")]:
        (folder / "dlrover_latest.txt").write_text(text)
        with pytest.raises(CheckpointError, match=message):
            checkpointer.load_checkpoint()
