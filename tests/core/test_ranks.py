import copy
import errno

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import flashckpt
from flashckpt import DISK, MEMORY, Checkpointer, CheckpointError, CheckpointWarning, RngState
from flashckpt.save.completion.vote import CompletionVote
from harness import KILLED, die, run_ranks, until
from harness.states import assert_same, network, stamped, train


def ddp_state(rank, seed=0):
    # Otherwise DDP reorders its buckets after the first step, and with them a sum over three ranks.
    model = DistributedDataParallel(network(seed), find_unused_parameters=True)
    torch.manual_seed(100 + rank)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "rng": RngState()}


def trainer(rank, folder, last, crash_after=None, **options):
    state = ddp_state(rank)
    checkpointer = Checkpointer(folder, **options)
    resumed = checkpointer.restore(state)
    losses = []
    for step in range(resumed.step + 1 if resumed else 1, last + 1):
        losses += train(state["model"], state["optimizer"])
        checkpointer.save_checkpoint(step, state, MEMORY)
        if step == crash_after:
            checkpointer.wait()
            torch.distributed.barrier()
            die()
    checkpointer.close()
    return resumed and resumed.source, losses, copy.deepcopy(state["model"].module.state_dict())


@pytest.mark.parametrize("placement", [[0, 0], [0, 0, 1]], ids=["one node", "two nodes"])
def test_a_killed_ddp_job_resumes_bit_for_bit_from_memory_and_from_disk(folder, nodes, placement):
    machines = nodes(2)
    ranks = [machines[n] for n in placement]
    unbroken = run_ranks(ranks, trainer, folder / "unbroken", 6)
    run_ranks(ranks, crashing, folder / "broken")
    from_memory = run_ranks(ranks, trainer, folder / "broken", 4)
    assert not any(machine.segments() for machine in machines)
    from_disk = run_ranks(ranks, trainer, folder / "broken", 6)
    for whole, second, third in zip(unbroken, from_memory, from_disk):
        assert (second[0], third[0]) == ("memory", "disk")
        assert second[1] + third[1] == whole[1][2:]
        assert_same(third[2], whole[2])


def crashing(rank, folder):
    try:
        trainer(rank, folder, 6, crash_after=2, rescue=False)
    except RuntimeError as error:  # the barrier, if the other rank has died already
        if isinstance(error, CheckpointError):
            raise
        die()


@pytest.mark.parametrize(("replicated", "copies"), [("auto", 1), ("none", 3)])
def test_replicated_bytes_reach_the_disk_once(folder, nodes, replicated, copies):
    one, other = nodes(2)
    run_ranks([one, one, other], lambda rank: trainer(rank, folder, 1, replicated=replicated))
    stored = sum(file.stat().st_size for file in folder.glob("step-1/*.distcp"))
    large = 3 * 2 * 160 * 160 * 4
    assert copies * large < stored < copies * large + 3 * 60_000


def test_replicas_that_differ_fail_the_save_and_keep_the_one_before(folder):
    def job(rank):
        state = ddp_state(rank)
        with Checkpointer(folder) as checkpointer:
            checkpointer.save_checkpoint(1, state, MEMORY).wait()
            state["model"].module[0].weight.data += rank
            with pytest.raises(CheckpointError, match='replicated="none"'):
                checkpointer.save_checkpoint(2, state, DISK).wait()
            return checkpointer.restore(state).step

    assert run_ranks(2, job) == [1, 1]


def test_all_shares_out_plain_tensors_but_not_small_ones(folder):
    def job(rank):
        state = {"large": torch.arange(90_000.0).view(1, 300, 300), "small": torch.tensor([rank])}
        with Checkpointer(folder, replicated="all") as checkpointer:
            checkpointer.save_checkpoint(1, state).wait()
            assert_same(checkpointer.load_checkpoint(), state)

    run_ranks(3, job)
    assert sum(file.stat().st_size for file in folder.glob("step-1/*.distcp")) < 370_000


def test_a_ddp_save_restores_into_a_plain_model_with_one_warning(folder):
    saved = run_ranks(2, trainer, folder, 2)
    model = network(seed=1)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "rng": RngState()}
    with pytest.warns(CheckpointWarning, match=r"model\.1\.running_mean.*rng\.torch") as caught:
        assert flashckpt.load(folder, state).step == 2
    assert len(caught) == 1
    assert_same(model.state_dict(), saved[0][2])


def test_a_large_tensor_that_differed_by_rank_has_no_value_on_other_ranks(folder):
    run_ranks(2, lambda rank: Checkpointer(folder).save_checkpoint(1, stamped(1, rank)).wait())
    with pytest.raises(CheckpointError, match=r"weights differed.*DTensor"):
        flashckpt.load(folder, stamped(0))


@pytest.mark.parametrize("placement", [[0, 0], [0, 1]], ids=["one node", "two nodes"])
def test_a_step_that_one_rank_never_sealed_is_dropped_and_can_be_saved_again(folder, nodes, placement):
    machines = nodes(2)
    ranks = [machines[n] for n in placement]

    def first(rank):
        checkpointer = Checkpointer(folder)
        checkpointer.save_checkpoint(10, stamped(10, rank), MEMORY).wait()
        if rank == 0:
            checkpointer.save_checkpoint(20, stamped(-20, rank), DISK)
        die()

    def second(rank):
        with Checkpointer(folder) as checkpointer:
            assert_same(checkpointer.load_checkpoint(), stamped(10, rank))
            checkpointer.save_checkpoint(20, stamped(20, rank), DISK).wait()
        with Checkpointer(folder) as checkpointer:
            assert_same(checkpointer.load_checkpoint(), stamped(20, rank))

    assert run_ranks(ranks, first) == [KILLED, KILLED]
    run_ranks(ranks, second)


def test_a_save_whose_verdict_never_came_is_found_half_on_disk_and_half_in_memory(folder, nodes):
    gone, staying = ranks = nodes(2)
    staying.start_agent()
    staying.fail_disk(errno.EIO)

    def first(rank):
        CompletionVote.verdict = lambda *_, **__: None
        Checkpointer(folder).save_checkpoint(1, stamped(1, rank), MEMORY)
        die()

    def second(rank):
        with Checkpointer(folder) as checkpointer:
            assert_same(checkpointer.load_checkpoint(), stamped(1, rank))

    run_ranks(ranks, first)
    until(lambda: list(folder.glob("step-1/*rank-0.index")) and list(folder.glob("step-1/*rank-1.failed")))
    gone.wipe()
    staying.release_disk()
    run_ranks(ranks, second)


def test_a_world_wide_checkpointer_on_one_rank_names_local(folder):
    def job(rank):
        if rank == 0:
            with pytest.raises(CheckpointError, match=r"for rank 1.*flashckpt\.LOCAL"):
                Checkpointer(folder, timeout=0.2)
            with Checkpointer(folder, process_group=flashckpt.LOCAL) as alone:
                alone.save_checkpoint(1, stamped(1))
        torch.distributed.barrier()
        with Checkpointer(folder / "all") as together:
            together.save_checkpoint(2, stamped(2, rank))

    run_ranks(2, job)
    assert_same(flashckpt.load(folder), stamped(1))


@pytest.mark.parametrize("placement", [[0, 0], [0, 1]], ids=["one node", "two nodes"])
def test_an_extra_save_on_one_rank_names_local_and_never_mixes(folder, nodes, placement):
    machines = nodes(2)

    def job(rank):
        checkpointer = Checkpointer(folder, rescue=False)
        checkpointer.save_checkpoint(1, stamped(1, rank), MEMORY).wait()
        with pytest.raises(CheckpointError, match=r"flashckpt\.LOCAL"):
            checkpointer.save_checkpoint(2 + rank, stamped(2 + rank, rank), DISK).wait()
        assert_same(checkpointer.load_checkpoint(), stamped(1, rank))
        checkpointer.close()

    run_ranks([machines[n] for n in placement], job)
    assert not list(folder.glob("*/*.manifest.json"))


def test_an_extra_last_save_fails_when_the_other_rank_has_left(folder):
    def job(rank):
        checkpointer = Checkpointer(folder)
        checkpointer.save_checkpoint(1, stamped(1, rank), MEMORY).wait()
        if rank == 0:
            with pytest.raises(CheckpointError, match=r"Rank 1 ended.*flashckpt\.LOCAL"):
                checkpointer.save_checkpoint(2, stamped(2), MEMORY).wait()
        checkpointer.close()
        return checkpointer.steps()

    assert run_ranks(2, job) == [[1], [1]]


@pytest.mark.parametrize("placement", [[0, 0], [0, 1]], ids=["one node", "two nodes"])
def test_a_value_refused_on_one_rank_fails_the_save_on_all_and_the_next_works(folder, nodes, placement):
    machines = nodes(2)

    def job(rank):
        with Checkpointer(folder) as checkpointer:
            with pytest.raises(CheckpointError, match="Cannot save odd"):
                checkpointer.save_checkpoint(1, {"odd": object() if rank else 0}, MEMORY).wait()
            checkpointer.save_checkpoint(2, stamped(2, rank), MEMORY).wait()
        return checkpointer.steps()

    assert run_ranks([machines[n] for n in placement], job) == [[2], [2]]


def test_ranks_that_see_different_folders_are_told(folder):
    def job(rank):
        with pytest.raises(CheckpointError, match="not the folder that rank 0 sees"):
            Checkpointer(folder / str(rank), timeout=3)

    run_ranks(2, job)


def test_subgroups_keep_separate_runs_and_close_needs_no_process_group(folder):
    def job(rank):
        groups = [torch.distributed.new_group(ranks) for ranks in ([0, 2], [1])]
        checkpointer = Checkpointer(folder / str(rank % 2), process_group=groups[rank % 2])
        checkpointer.save_checkpoint(rank % 2, stamped(1, rank), MEMORY)
        assert_same(checkpointer.load_checkpoint(), stamped(1, rank))
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
        checkpointer.close()
        return checkpointer.steps()

    assert run_ranks(3, job) == [[0], [1], [0]]


def test_damage_to_one_ranks_file_makes_all_ranks_fall_back(folder):
    def save(rank):
        with Checkpointer(folder) as checkpointer:
            for step in (1, 2):
                checkpointer.save_checkpoint(step, stamped(step, rank))

    def restore(rank):
        state = stamped(0)
        with Checkpointer(folder) as checkpointer:
            with pytest.warns(CheckpointWarning, match=r"rank-1\.distcp"):
                assert checkpointer.restore(state).step == 1
            assert_same(state, stamped(1, rank))
            with pytest.raises(CheckpointError, match=r"rank-1\.distcp"):
                checkpointer.restore(state, step=2)

    run_ranks(2, save)
    with next(folder.glob("step-2/*rank-1.distcp")).open("r+b") as file:
        file.seek(100_000)
        file.write(b"\xff")
    run_ranks(2, restore)
