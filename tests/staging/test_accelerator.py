"""The accelerator's path, on a simulated one. tests/gpu has the same on a real one."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

from flashckpt import DISK, MEMORY, Checkpointer, CheckpointError
from flashckpt.save.staging import device_copy
from harness.assortment import assortment, blank
from harness.overlap import frozen
from harness.states import assert_same, network, train


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_every_kind_of_tensor_goes_through_windows_and_comes_back(folder, accelerator, monkeypatch):
    monkeypatch.setattr(device_copy, "WINDOW_BYTES", 300_000)
    with Checkpointer(folder, check_finite=False) as ckpt:  # its bits are random
        for step in range(3):  # the third uses a slot whose frames the first has covered
            state = assortment("cpu", seed=step)
            ckpt.save_checkpoint(step, state, DISK).wait()
        restored, stock = blank(state), blank(state)
        ckpt.restore(restored)
    assert_same(restored, state)
    dcp.load(stock, checkpoint_id=folder / "step-2")
    assert_same(stock, state)


def test_small_tensors_take_few_calls_both_ways(folder, accelerator):
    state = {str(n): torch.randn(4096) if n % 2 else torch.tensor(n) for n in range(2000)}
    state["large"] = torch.randn(1 << 20)
    with Checkpointer(folder, rescue=False) as ckpt:
        ckpt.save_checkpoint(1, state, MEMORY)
        assert accelerator.calls <= 5
        restored = blank(state)
        ckpt.restore(restored)
    assert accelerator.calls <= 15
    assert_same(restored, state)


def test_copies_follow_the_work_that_the_training_has_launched(folder, accelerator):
    state = {"small": torch.zeros(10), "large": torch.zeros(100_000)}
    with Checkpointer(folder, rescue=False) as ckpt:
        accelerator.launch(lambda: torch._foreach_add_(list(state.values()), 1))
        ckpt.save_checkpoint(1, state, MEMORY)
        accelerator.launch(lambda: torch._foreach_add_(list(state.values()), 1))
        ckpt.restore(state)
        accelerator.training.synchronize()
    assert all(tensor.eq(1).all() for tensor in state.values())


def test_with_overlap_the_stream_waits_for_the_copy_and_the_host_does_not(folder, accelerator):
    model = network(width=300)
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, width=300)
    state, expected = {"model": model, "optimizer": optimizer}, frozen(model, optimizer)
    optimizer.zero_grad()  # so that a step runs its hooks, and leaves its kernel to this test
    accelerator.running.clear()
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        handle = ckpt.save_checkpoint(1, state, MEMORY)
        accelerator.launch(model[1].running_mean.zero_)
        accelerator.training.synchronize()
        optimizer.step()
        torch.autograd.graph.increment_version(list(model.parameters()))
        accelerator.launch(lambda: [parameter.data.zero_() for parameter in model.parameters()])
        (side,) = accelerator.side_streams
        assert not handle.done() and side.done < len(side.queue)
        accelerator.training.synchronize()
        accelerator.running.set()
        handle.wait()
        ckpt.restore(state)
    assert_same(frozen(model, optimizer), expected)


def test_a_change_while_the_device_copies_fails_the_save(folder, accelerator):
    model = network()
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    accelerator.running.clear()
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        handle = ckpt.save_checkpoint(1, state, MEMORY)
        torch.nn.init.zeros_(model[0].weight)
        accelerator.running.set()
        with pytest.raises(CheckpointError, match=r"model\.0\.weight changed"):
            handle.wait()


def test_a_copy_that_fails_frees_the_optimizer_and_the_next_save(folder, accelerator, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("out of memory")

    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    state = {"model": model[0], "optimizer": optimizer}
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        with monkeypatch.context() as patch:
            patch.setattr(device_copy.DeviceCopy, "enqueue", exhausted)
            handle = ckpt.save_checkpoint(1, state, MEMORY)
            optimizer.step()
            with pytest.raises(CheckpointError, match=r"step 1 failed\. out of memory"):
                handle.wait()
        ckpt.save_checkpoint(2, state, MEMORY).wait()
        assert ckpt.steps() == [2]
