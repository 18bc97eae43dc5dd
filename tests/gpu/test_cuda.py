"""The CUDA path, on one device. These need no package but pytest and flashckpt's own dependencies."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import flashckpt
from flashckpt import DISK, MEMORY, Checkpointer, CheckpointError, CheckpointWarning, RngState
from flashckpt.dcp import FlashReader, FlashWriter
from flashckpt.save.staging import page_locking
from flashckpt.save.staging.async_copy import AsyncCopy
from harness.assortment import assortment, blank
from harness.overlap import frozen
from harness.states import assert_same, network, train

pytestmark = pytest.mark.gpu
WIDTH = 512  # weights go straight to the slot, and biases are gathered


def occupy():
    """Keeps the current stream busy for about a second, so that whatever does not wait for it comes first."""
    torch.cuda._sleep(2_000_000_000)


def trainee(seed=0, **options):
    model = network(seed, WIDTH).cuda()
    return model, torch.optim.AdamW(model.parameters(), **options)


@pytest.fixture
def late_copies(monkeypatch):
    run = AsyncCopy.run

    def late(async_copy, slot_copy, *arguments):
        with slot_copy.in_side_streams():
            occupy()
        run(async_copy, slot_copy, *arguments)

    monkeypatch.setattr(AsyncCopy, "run", late)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_every_kind_of_tensor_comes_back_bit_for_bit(folder):
    with Checkpointer(folder) as ckpt:
        for step in range(3):
            state = assortment("cuda", seed=step)
            ckpt.save_checkpoint(step, state, DISK).wait()
        from_memory, from_disk, stock = blank(state), blank(state), blank(assortment("cpu"))
        assert ckpt.restore(from_memory).source == "memory"
    flashckpt.load(folder, from_disk)
    dcp.load(stock, checkpoint_id=folder / "step-2")
    for restored in (from_memory, from_disk, stock, flashckpt.load(folder)):
        assert_same(restored, state)


def test_prepare_pins_both_slots_and_close_unpins_them(folder):
    with Checkpointer(folder) as ckpt:
        ckpt.prepare({"weights": torch.ones(1 << 20, device="cuda")})
        ckpt.wait()
        slots = [mapping.bytes for mapping in ckpt._saver._mappings.all()]
        assert [slot.is_pinned() for slot in slots] == [True, True]
    assert not any(slot.is_pinned() for slot in slots)
    assert page_locking.near_cpus(torch.device("cuda", 0))


def test_a_slot_that_cannot_be_pinned_is_slower_and_breaks_nothing(folder, monkeypatch):
    register = page_locking._register
    monkeypatch.setattr(page_locking, "_register", lambda address, nbytes: register(address, 0))
    state = assortment("cuda")
    with pytest.warns(CheckpointWarning, match="could not be pinned"), Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, state, MEMORY)
    assert (torch.ones(3, device="cuda") + 1).sum().item() == 6
    assert_same(flashckpt.load(folder), state)


@pytest.mark.filterwarnings("ignore:overlap=True cannot")
@pytest.mark.parametrize("stream", [torch.cuda.default_stream, torch.cuda.Stream])
@pytest.mark.parametrize("overlap", [False, True])
def test_copies_are_ordered_with_the_current_stream(folder, stream, overlap):
    with torch.cuda.stream(stream()), Checkpointer(folder, overlap=overlap, rescue=False) as ckpt:
        state = [torch.zeros(size, device="cuda") for size in (*[10] * 20, 10_000_000)]
        ckpt.prepare(state)
        ckpt.wait()
        occupy()
        torch._foreach_add_(state, 1)
        ckpt.save_checkpoint(1, state, MEMORY)
        torch._foreach_add_(state, 1)
        occupy()
        torch._foreach_add_(state, 1)
        ckpt.restore(state)
        assert all(tensor.eq(1).all() for tensor in state)


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}, {"capturable": True}], ids=str)
@pytest.mark.filterwarnings("ignore:overlap=True cannot")  # a capturable one has not stepped before the first
def test_with_overlap_a_step_waits_for_the_copy_on_the_device(folder, late_copies, options):
    model, optimizer = trainee(**options)
    train(model, optimizer, width=WIDTH)
    state, batch = {"model": model, "optimizer": optimizer}, torch.randn(8, WIDTH, device="cuda")
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        for step in range(3):
            expected = frozen(model, optimizer)
            handle = ckpt.save_checkpoint(step, state, MEMORY)
            for _ in range(2):
                model(batch).square().mean().backward()
            optimizer.step()
            # Pinning a slot, and loading a kernel for its first use, may each wait for the whole device.
            assert step < 2 or not handle.done()
            ckpt.wait()
            ckpt.restore(state)
            assert_same(frozen(model, optimizer), expected)


def test_with_overlap_a_scaler_may_skip_steps(folder, late_copies):
    (model, optimizer), scaler, expected = trainee(fused=True), torch.amp.GradScaler(), {}
    train(model, optimizer, width=WIDTH)
    state = {"model": model, "optimizer": optimizer, "scaler": scaler}
    with Checkpointer(folder, overlap=True) as ckpt:
        for step, factor in enumerate([1, torch.inf, 1]):
            expected[step] = frozen(model, optimizer)
            ckpt.save_checkpoint(step, state, DISK)
            optimizer.zero_grad()
            scaler.scale(factor * model(torch.randn(8, WIDTH, device="cuda")).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
        ckpt.wait()
        for step in expected:
            ckpt.restore(state, step)
            assert_same(frozen(model, optimizer), expected[step])


def test_a_change_during_the_copy_fails_the_save(folder, late_copies):
    model, optimizer = trainee()
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        handle = ckpt.save_checkpoint(1, {"model": model, "optimizer": optimizer}, MEMORY)
        torch.autograd.graph.increment_version(
            model[0].weight
        )  # as any write would, but with no kernel to load
        with pytest.raises(CheckpointError, match=r"model\.0\.weight changed"):
            handle.wait()


@pytest.mark.parametrize("fused", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(folder, fused):
    model, optimizer = trainee(fused=fused)
    train(model, optimizer, 3, WIDTH)
    with Checkpointer(folder, overlap=True) as ckpt:
        ckpt.save_checkpoint(3, {"model": model, "optimizer": optimizer, "rng": RngState()})
        unbroken = train(model, optimizer, 3, WIDTH), frozen(model, optimizer)
    model, optimizer = trainee(seed=1, fused=fused)
    with Checkpointer(folder) as ckpt:
        ckpt.restore({"model": model, "optimizer": optimizer, "rng": RngState()})
    assert_same((train(model, optimizer, 3, WIDTH), frozen(model, optimizer)), unbroken)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcps_thread_copies_after_the_callers_stream_and_the_reader_fills_the_device(folder):
    with torch.cuda.stream(torch.cuda.Stream()), Checkpointer(folder) as ckpt:
        state = {"small": torch.zeros(10, device="cuda"), "large": torch.zeros(10_000_000, device="cuda")}
        ckpt.prepare(state)
        ckpt.wait()
        occupy()
        torch._foreach_add_(list(state.values()), 1)
        future = dcp.async_save(state, storage_writer=FlashWriter(ckpt, 1))
        torch._foreach_add_(list(state.values()), 1)
        future.result()
        dcp.load(state, storage_reader=FlashReader(ckpt))
        assert all(tensor.eq(1).all() for tensor in state.values())


def test_device_memory_stays_bounded_for_small_and_strided_tensors(folder):
    state = {str(n): torch.randn(4096, device="cuda") for n in range(10_000)}
    state["transposed"] = torch.randn(8192, 8192, device="cuda").T
    restored = blank(state)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with Checkpointer(folder, rescue=False) as ckpt:
        ckpt.save_checkpoint(1, state, MEMORY)
        assert torch.cuda.max_memory_allocated() - before <= 20 << 20
        ckpt.restore(restored)
    assert torch.cuda.max_memory_allocated() - before <= 128 << 20
    assert all(map(torch.equal, restored.values(), state.values()))


def test_two_ranks_share_out_a_model_without_waiting_for_the_device_and_exit_cleanly(folder, tmp_path):
    script = Path(__file__).with_name("two_ranks.py")
    ranks = [
        subprocess.Popen(
            [sys.executable, script, str(rank), tmp_path / "store", folder], stderr=subprocess.PIPE
        )
        for rank in range(2)
    ]
    try:
        errors = [rank.communicate(timeout=120)[1].decode() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0] and "Traceback" not in "".join(errors), errors
    assert flashckpt.load(folder / "step-3")["model"]["weight"].eq(3).all()
