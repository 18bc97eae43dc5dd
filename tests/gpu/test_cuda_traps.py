"""The traps of tests/staging/test_cuda_traps.py, on a real device."""

import subprocess
import sys
import threading

import pytest
import torch

import flashckpt
from flashckpt import MEMORY, Checkpointer, CheckpointWarning, DeadlineError, devices
from flashckpt.save import saver
from flashckpt.save.staging import page_locking
from harness.assortment import blank
from harness.overlap import frozen
from harness.states import assert_same, network, train

pytestmark = pytest.mark.gpu
WIDTH = 512


def occupy(seconds):
    torch.cuda._sleep(int(seconds * 2e9))


def trainee(**options):
    model = network(width=WIDTH).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    train(model, optimizer, 2, WIDTH)
    return model, optimizer, {"model": model, "optimizer": optimizer}


def with_sgd(*sizes):
    parameters = torch.nn.ParameterList(torch.randn(size, device="cuda") for size in sizes)
    return {"model": parameters, "optimizer": torch.optim.SGD(parameters)}


def run_script(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_captured_step_goes_on_from_the_restored_counters(folder):
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        model, optimizer, state = trainee(capturable=True)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optimizer.step()
        with pytest.warns(CheckpointWarning, match="captured into a CUDA graph"):
            ckpt.save_checkpoint(1, state, MEMORY)
        graph.replay()
        expected = frozen(model, optimizer)
        graph.replay()
        ckpt.restore(state)
        graph.replay()
    assert_same(frozen(model, optimizer), expected)


ON_DEVICE_1 = """
import sys, torch, flashckpt
torch.cuda.set_device(1)
model = torch.nn.Linear(4000, 4000).cuda()
state = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "rng": flashckpt.RngState()}
with flashckpt.Checkpointer(sys.argv[1], overlap=True) as ckpt:
    for step in range(3):
        ckpt.save_checkpoint(step, state)
        state["optimizer"].step()
    ckpt.restore(state)
print(torch._C._cuda_hasPrimaryContext(0))
"""


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")
def test_no_thread_opens_a_context_on_another_ranks_device(folder):
    assert run_script(ON_DEVICE_1, folder).strip() == "False"


def test_the_trainings_own_transfer_ends_before_the_saves_do(folder):
    state, loss = with_sgd(*[1 << 28] * 2), torch.ones((), device="cuda")
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        ckpt.prepare(state)
        for step in range(3):  # the first ones load kernels, which waits for the whole device
            ckpt.wait()
            ckpt.save_checkpoint(step, state, MEMORY)
            rest = ckpt._saver._overlap._hook._copy
            assert rest._queued.wait(60)
            loss.item()
            still_copying = not ckpt._saver._workers.stream(loss.device).stream.query()
        assert still_copying


def test_a_save_of_very_many_transfers_keeps_its_deadline(folder):
    state = [torch.randn(devices.GATHERED_BYTES // 4, device="cuda") for _ in range(3000)]
    with Checkpointer(folder, rescue=False) as ckpt:
        ckpt.prepare(state)
        ckpt.save_checkpoint(1, state, MEMORY)
        ckpt.wait()
        ckpt._saver._waiter.timeout = 0.5
        occupy(3)
        with pytest.raises(DeadlineError):
            ckpt.save_checkpoint(2, state, MEMORY)
        assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize()


def test_a_slot_of_over_two_gibibytes_is_registered_in_pieces_that_no_transfer_crosses(folder):
    state = {"odd": torch.randn(77, device="cuda"), "large": torch.randn(600_000_001, device="cuda")}
    with Checkpointer(folder, rescue=False) as ckpt:
        ckpt.save_checkpoint(1, state, MEMORY)
        assert all(
            part.is_pinned() for part in ckpt._saver._last_slot.bytes.split(page_locking.REGISTRATION_BYTES)
        )
        ckpt.restore(restored := blank(state))
    assert all(map(torch.equal, restored.values(), state.values()))


def test_a_compiled_optimizer_keeps_its_overlap(folder):
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        model, optimizer, state = trainee()
        step = torch.compile(optimizer.step, backend="eager")
        for number in range(2):
            step()
            expected = frozen(model, optimizer)
            ckpt.save_checkpoint(number, state, MEMORY)  # a warning would fail the test
        assert ckpt._saver._overlap._deferral.deferred
        step()
        ckpt.restore(state)
    assert_same(frozen(model, optimizer), expected)


DRAW = """
import sys, torch, flashckpt
torch.manual_seed(int(sys.argv[2]))
devices = [f"cuda:{index}" for index in range(min(2, torch.cuda.device_count()))]
with flashckpt.Checkpointer(sys.argv[1]) as ckpt:
    if not ckpt.restore({"rng": flashckpt.RngState()}):  # CUDA has not started yet
        [torch.rand(5, device=device) for device in devices]
        ckpt.save_checkpoint(1, {"rng": flashckpt.RngState()})
print([torch.rand(3, device=device).tolist() for device in devices])
"""


def test_every_devices_generator_comes_back_before_cuda_has_started(folder):
    assert run_script(DRAW, folder, 1) == run_script(DRAW, folder, 2)


def test_our_threads_leave_a_graph_capture_intact(folder):
    state, counter = with_sgd(1 << 26), torch.zeros((), device="cuda")
    counter.add_(1)
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt, torch.cuda.stream(torch.cuda.Stream()):
        occupy(1)
        handle = ckpt.save_checkpoint(1, state, MEMORY)
        (
            graph := torch.cuda.CUDAGraph()
        ).capture_begin()  # `torch.cuda.graph` would wait for the device first
        counter.add_(1)
        handle.wait()  # the copy thread polls meanwhile, and then the second slot is registered
        ckpt.wait()
        graph.capture_end()
        graph.replay()
        assert counter.item() == 2


def test_leaving_with_a_busy_device_waits_briefly_and_shows_the_users_error(folder, monkeypatch):
    monkeypatch.setattr(saver, "LEAVE_SECONDS", 0.1)
    _, _, state = trainee()
    with pytest.raises(ZeroDivisionError), Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        for step in range(2):
            ckpt.save_checkpoint(step, state, MEMORY)
            ckpt.wait()
        occupy(4)
        ckpt.save_checkpoint(2, state, MEMORY)
        raise ZeroDivisionError
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_the_transfers_of_an_interrupted_call_end_before_the_next_layout_is_written(folder, monkeypatch):
    def interrupt(*_):
        assert threading.current_thread() is threading.main_thread()
        raise KeyboardInterrupt

    first, second = {"first": torch.randn(3_000_000, device="cuda")}, {"second": torch.randn(3_000_000)}
    with Checkpointer(folder) as ckpt:
        ckpt.prepare(first)
        ckpt.wait()
        occupy(1)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(devices.Waiter, "until", interrupt)
            ckpt.save_checkpoint(1, first)
        ckpt.save_checkpoint(2, second, MEMORY)
        torch.cuda.synchronize()
    assert_same(flashckpt.load(folder), second)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex32_comes_back_bit_for_bit(folder):
    state = {str(n): torch.randn(40, device="cuda").view(torch.complex32) for n in range(3)}
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, state)
    loaded = flashckpt.load(folder)
    assert all(
        torch.equal(loaded[key].view(torch.int32), state[key].view(torch.int32).cpu()) for key in state
    )
