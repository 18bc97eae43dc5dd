import copy
import shutil
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from flashckpt import CheckpointError, CheckpointWarning
from flashckpt.compat.nvrx import (
    AsyncCallsQueue,
    AsyncRequest,
    FileSystemWriterAsync,
    init_checkpoint_metadata_cache,
    save_state_dict_async_finalize,
    save_state_dict_async_plan,
)
from harness import run_ranks
from harness.states import assert_same, network, stamped, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def request(path, state, finalized=None, planner=None, **options):
    writer = FileSystemWriterAsync(path, thread_count=2, **options)
    plan = save_state_dict_async_plan(state, writer, None, 0, planner=planner, enable_cache=True)
    save_fn, preload_fn, save_args = writer.get_save_function_and_args()

    def finalize():
        save_state_dict_async_finalize(*plan)
        if dist.is_initialized():
            dist.barrier()
        if finalized is not None:
            finalized.append(threading.current_thread())

    return AsyncRequest(save_fn, save_args, [finalize], preload_fn=preload_fn)


def local(tree):
    if isinstance(tree, dict):
        return {key: local(value) for key, value in tree.items()}
    return copy.deepcopy(tree.to_local() if isinstance(tree, DTensor) else tree)


def stock_load(path, state):
    dcp.load(state, storage_reader=dcp.FileSystemReader(path), planner=dcp.DefaultLoadPlanner())
    return state


@pytest.mark.parametrize("persistent", [True, False])
def test_a_script_saves_to_a_folder_per_step_and_stock_pytorch_reads_them(persistent, node, folder):
    def script(rank):
        model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.Adam(model.parameters())
        queue, finalized, polls, saved = AsyncCallsQueue(persistent=persistent), [], [], {}

        def state(step):
            return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), **stamped(step)}

        init_checkpoint_metadata_cache()
        for step in range(5):
            polls.append(queue.maybe_finalize_async_calls(blocking=False, no_dist=False))
            train(model, optimizer)
            saved[path := f"{folder}/iter_{step:07d}"] = local(state(step))
            planner = dcp.DefaultSavePlanner()
            assert queue.schedule_async_request(request(path, state(step), finalized, planner)) == step
        polls.append(queue.maybe_finalize_async_calls(blocking=True, no_dist=False))
        assert (queue.get_num_unfinalized_calls(), finalized) == (0, [threading.main_thread()] * 5)
        assert len(node.segments()) <= 6
        dist.barrier()
        queue.close()
        for path, expected in saved.items():
            assert_same(local(stock_load(path, state(9))), expected)
        return polls

    polls, others = run_ranks(2, script)
    assert polls == others
    assert [number for poll in polls for number in poll] == list(range(5))
    assert node.segments() == []
    once = 3 * 2 * 160 * 160 * 4 + 200_000
    assert sum(path.stat().st_size for path in folder.glob("iter_0000004/*.distcp")) < once + 150_000


def test_ranks_finalize_together_and_fail_together():
    def script(rank):
        queue, gate, finalized = AsyncCallsQueue(), threading.Event(), []
        queue.schedule_async_request(AsyncRequest(gate.wait if rank else None, (), [dist.barrier]))
        assert (queue.maybe_finalize_async_calls(), queue.get_num_unfinalized_calls()) == ([], 1)
        gate.set()
        queue.schedule_async_request(AsyncRequest(divmod, (1, rank), [lambda: finalized.append(1)]))
        with pytest.raises(CheckpointError if rank else ZeroDivisionError, match="zero"):
            queue.maybe_finalize_async_calls(blocking=True)
        assert (finalized, queue.get_num_unfinalized_calls()) == ([], 0)
        if rank:
            queue.schedule_async_request(AsyncRequest(None, (), [lambda: finalized.append(2)]))
            assert (queue.maybe_finalize_async_calls(no_dist=True), finalized) == ([2], [2])
        queue.close()

    run_ranks(2, script)


class Renaming(dcp.DefaultSavePlanner):
    def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
        renamed = {f"new_{key}": value for key, value in state_dict.items()}
        super().set_up_planner(renamed, storage_meta, is_coordinator)


def test_ranks_may_have_keys_of_their_own_or_a_planner_of_their_own(folder):
    def script(rank):
        state = {f"stage{rank}": stamped(1, rank), "shared": stamped(2)}
        request(folder / "iter_1/stages", state).execute_sync()
        request(folder / "iter_1/renamed", state, planner=Renaming()).execute_sync()

    run_ranks(2, script)
    expected = {"stage0": stamped(1, 0), "stage1": stamped(1, 1), "shared": stamped(2)}
    for name, prefix in (("stages", ""), ("renamed", "new_")):
        found = stock_load(folder / "iter_1" / name, {prefix + key: stamped(0) for key in expected})
        assert_same(list(found.values()), list(expected.values()))


def test_a_call_waits_for_the_commit_and_raises_its_failure(node, folder):
    node.start_agent()
    queue, finalized = AsyncCallsQueue(), []
    node.hold_disk()
    queue.schedule_async_request(request(folder / "a", state := stamped(1), finalized))
    state["weights"].zero_()
    (folder / "a/notes.txt").touch()
    assert queue.maybe_finalize_async_calls() == []
    node.release_disk()
    assert queue.maybe_finalize_async_calls(blocking=True) == [0]
    assert_same(stock_load(folder / "a", stamped(0)), stamped(1))
    node.fail_disk(28)
    queue.schedule_async_request(request(folder / "b", stamped(2), finalized))
    with pytest.raises(CheckpointError, match="No space"):
        queue.maybe_finalize_async_calls(blocking=True)
    assert len(finalized) == 1


def test_any_other_function_sees_the_values_at_the_call(tmp_path):
    queue, gate, state = AsyncCallsQueue(), threading.Event(), stamped(1)
    queue.schedule_async_request(AsyncRequest(gate.wait, (), []))
    queue.schedule_async_request(AsyncRequest(torch.save, (state,), [], {"f": tmp_path / "state.pt"}))
    state["weights"].zero_()
    state["step"] = 0
    gate.set()
    queue.close()
    assert_same(torch.load(tmp_path / "state.pt"), stamped(1))


def test_a_folder_is_overwritten_unless_that_is_forbidden(folder):
    dcp.save(stamped(1), checkpoint_id=folder / "iter_1")
    with pytest.raises(CheckpointError, match="overwrite is False"):
        request(folder / "iter_1", stamped(2), overwrite=False)
    assert_same(stock_load(folder / "iter_1", stamped(0)), stamped(1))
    with pytest.warns(UserWarning, match="Overwriting"):
        request(folder / "iter_1", stamped(2)).execute_sync()
    for step in (3, 4):
        request(folder / "iter_1", stamped(step)).execute_sync()
        assert_same(stock_load(folder / "iter_1", stamped(0)), stamped(step))
        assert len(list(folder.glob("iter_1/*.distcp"))) == 1
        shutil.rmtree(folder)


def test_an_argument_that_cannot_be_honoured_says_so(folder):
    for name, value in [("thread_count", 16), ("separation_hint", "optimizer"), ("sync_files", False)]:
        with pytest.warns(CheckpointWarning, match=name) as caught:
            FileSystemWriterAsync(folder, **{name: value})
        assert caught[0].filename == __file__
    for call, message in [
        (lambda: FileSystemWriterAsync(folder, single_file_per_rank=False), "single_file_per_rank"),
        (lambda: FileSystemWriterAsync(folder, thread_count=0), "thread_count"),
        (FileSystemWriterAsync(folder).get_save_function_and_args, "save_state_dict_async_plan"),
        (lambda: save_state_dict_async_plan({}, dcp.FileSystemWriter(folder)), "storage_writer"),
        (lambda: AsyncRequest(None, (), []).freeze().add_finalize_fn(print), "frozen"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            call()
