"""Traps of CUDA that a CPU cannot show, on the simulated accelerator. tests/gpu has each on a real one."""

import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp

import flashckpt
from flashckpt import MEMORY, Checkpointer, CheckpointWarning, DeadlineError, RngState, devices
from flashckpt.cli.doctor import measure
from flashckpt.restore.find import parts
from flashckpt.save import saver
from flashckpt.save.staging import device_copy, page_locking
from flashckpt.state import rng
from harness import until
from harness.accelerator import OWN_DEVICE, QUEUE_LIMIT
from harness.assortment import blank
from harness.overlap import frozen
from harness.states import assert_same, network, train

CHUNK = 1 << 20


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(device_copy, "CHUNK_BYTES", CHUNK)
    monkeypatch.setattr(device_copy, "WINDOW_BYTES", CHUNK // 2)
    monkeypatch.setattr(page_locking, "REGISTRATION_BYTES", 4 * CHUNK)


def trainee(width=300):
    model = network(width=width)
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, width=width)
    return model, optimizer, {"model": model, "optimizer": optimizer}


def with_sgd(tensors):
    parameters = torch.nn.ParameterList(tensors)
    return {"model": parameters, "optimizer": torch.optim.SGD(parameters)}


def test_no_thread_opens_a_context_on_another_ranks_device(folder, accelerator, monkeypatch):
    monkeypatch.setenv("FLASHCKPT_THREADS", "3")
    monkeypatch.setattr(device_copy, "BATCH_OPERATIONS", 2)  # so that the copy thread makes events
    model, optimizer, state = trainee(1500)
    with Checkpointer(folder, overlap=True) as ckpt:
        for step in range(3):  # the tracker's thread is the last to hold a DISK save's handle
            ckpt.save_checkpoint(step, state)
            train(model, optimizer, width=1500)
        ckpt.wait()
        assert ckpt.restore(state).step == 2
    assert accelerator.faults == []


def test_each_device_of_a_rank_is_copied_after_its_own_work(folder, accelerator):
    state = {"first": torch.zeros(100_000), "second": accelerator.place(torch.zeros(100_000), 2)}
    state["small"] = accelerator.place(torch.zeros(5), 2)
    accelerator.launch(lambda: state["first"].add_(1))
    accelerator.launch(lambda: (state["second"].add_(1), state["small"].add_(1)), 2)
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, state)
    assert sorted(stream.device_index for stream in accelerator.side_streams) == [OWN_DEVICE, 2]
    assert all(tensor.eq(1).all() for tensor in flashckpt.load(folder).values())


def test_the_trainings_own_transfers_wait_for_one_chunk_at_most(folder, accelerator, small_chunks):
    sizes = [3_000_000, 200_000, 200_000, 200_000, *[20_000] * 60, 1_000_000]
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        ckpt.save_checkpoint(1, with_sgd(map(torch.randn, sizes)), MEMORY).wait()
    (stream,) = accelerator.side_streams
    assert sum(operation.bytes_to_host for operation in stream.queue) >= 4 * sum(sizes)
    assert stream.longest_hold_on_the_engine() <= CHUNK


@pytest.mark.parametrize("overlap", [False, True])
def test_a_save_of_very_many_transfers_never_fills_the_stream(folder, accelerator, monkeypatch, overlap):
    monkeypatch.setattr(devices, "GATHERED_BYTES", 16)
    state = with_sgd(torch.randn(8) for _ in range(2 * QUEUE_LIMIT))
    with Checkpointer(folder, overlap=overlap) as ckpt:
        ckpt.save_checkpoint(1, state)
    assert len(accelerator.side_streams[0].queue) > 2 * QUEUE_LIMIT and accelerator.faults == []
    assert_same(dict(flashckpt.load(folder)["model"]), dict(state["model"].state_dict()))


def test_a_slot_is_registered_in_pieces_that_no_transfer_crosses(folder, accelerator, small_chunks):
    accelerator.registration_limit = 4 * CHUNK
    state = {"odd": torch.randn(77), "large": torch.randn(3_000_001), "strided": torch.randn(1500, 1500).T}
    state |= {str(n): torch.randn(30_000) for n in range(50)}
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, state)
        ckpt.wait()
        assert len(accelerator.registered) > 2 * 6
    assert accelerator.registered == {} and accelerator.faults == []
    assert_same(flashckpt.load(folder), state)


def test_the_doctor_registers_in_the_same_pieces(accelerator, small_chunks, monkeypatch):
    ones, register = torch.ones, page_locking.Registration.__init__
    accelerator.registration_limit = 4 * CHUNK
    monkeypatch.setattr(measure, "_SAMPLE_BYTES", 10 * CHUNK)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: None)
    monkeypatch.setattr(torch, "ones", lambda *size, dtype, device: ones(*size, dtype=dtype))
    monkeypatch.setattr(
        page_locking.Registration, "__init__", lambda *given: register(*given[:3], torch.device("cuda", 1))
    )
    assert "into a pinned slot" in measure.pinning().detail
    assert accelerator.registered == {}


@pytest.mark.parametrize(
    ("device_type", "limit", "reason"), [("cuda", 0, "CUDA error 1"), ("xpu", 1 << 30, "xpu")]
)
def test_a_slot_that_cannot_be_pinned_warns_once_and_saves(folder, accelerator, device_type, limit, reason):
    accelerator.device_type, accelerator.registration_limit = device_type, limit
    state = {"weights": torch.randn(100_000)}
    with Checkpointer(folder) as ckpt:
        with pytest.warns(CheckpointWarning, match=f"could not be pinned.*{reason}"):
            ckpt.save_checkpoint(1, state)
        ckpt.save_checkpoint(2, state)
    assert_same(flashckpt.load(folder), state)


def test_our_threads_leave_a_graph_capture_intact(folder, accelerator):
    _, _, state = trainee()
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        with accelerator.capturing():
            ckpt.prepare(state)
            ckpt.wait()
        assert accelerator.registered
        accelerator.running.clear()
        handle = ckpt.save_checkpoint(1, state, MEMORY)
        with accelerator.capturing():
            accelerator.running.set()
            handle.wait()
    assert accelerator.faults == []


def test_a_compiled_optimizer_that_is_marked_capturable_keeps_its_overlap(folder, held):
    _, optimizer, state = trainee()
    optimizer.param_groups[0]["capturable"] = True  # as dynamo does on a GPU
    optimizer.zero_grad()
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        for step in range(2):
            optimizer.step()
            ckpt.save_checkpoint(step, state, MEMORY)
            assert held.holding


def test_a_captured_step_ends_the_overlap_with_a_warning(folder, accelerator):
    model, optimizer, state = trainee()
    optimizer.zero_grad()
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        with accelerator.capturing():
            optimizer.step()
        expected = frozen(model, optimizer)
        with pytest.warns(CheckpointWarning, match="captured into a CUDA graph"):
            ckpt.save_checkpoint(1, state, MEMORY)
        accelerator.launch(model[0].weight.data.zero_)  # a replay, which runs no hook
        accelerator.training.synchronize()
        ckpt.wait()
        ckpt.restore(state)
    assert_same(frozen(model, optimizer), expected)


def test_overlap_warns_once_of_a_state_that_has_nothing_to_defer(folder):
    with Checkpointer(folder, overlap=True, rescue=False) as ckpt:
        with pytest.warns(CheckpointWarning, match="has no optimizer"):
            assert ckpt.save_checkpoint(1, {"model": network()}, MEMORY).done()
        ckpt.save_checkpoint(2, {"model": network()}, MEMORY)


class LazyCuda:
    """`torch.cuda`'s generators. Before it starts, calls are queued, and a seed is replayed after them."""

    def __init__(self, current, seed):
        self.current, self.states, self._queued, self._seed = current, None, [], seed

    def init(self):
        if self.states is None:
            self.states = [torch.zeros(16, dtype=torch.uint8)] * 4
            for call in self._queued:
                call()
            self.states = [torch.full((16,), self._seed + index, dtype=torch.uint8) for index in range(4)]

    def is_initialized(self):
        return self.states is not None

    def device_count(self):
        return 4

    def current_device(self):
        return self.current

    def get_rng_state(self, index=None):
        return self.states[self.current if index is None else index].clone()

    def set_rng_state(self, state, index=None):
        if self.states is None:
            return self._queued.append(lambda: self.set_rng_state(state, index))
        self.states[self.current if index is None else index] = state.clone()
        return None


@pytest.mark.parametrize(
    ("before", "after", "expected"), [(0, 0, [10, 11, 12, 13]), (1, 3, [10, 13, 12, 11])]
)
def test_every_devices_generator_comes_back_before_cuda_has_started(
    folder, monkeypatch, before, after, expected
):
    old, new = LazyCuda(before, seed=10), LazyCuda(after, seed=50)
    old.init()
    with Checkpointer(folder, rescue=False) as ckpt:
        monkeypatch.setattr(rng, "_accelerator_module", lambda: old)
        ckpt.save_checkpoint(1, {"rng": RngState()}, MEMORY)
        monkeypatch.setattr(rng, "_accelerator_module", lambda: new)
        ckpt.restore({"rng": RngState()})
    new.init()
    assert [int(state[0]) for state in new.states] == expected


def test_a_restore_to_a_device_hashes_what_is_still_in_the_cache(folder, accelerator, monkeypatch):
    state, sizes, read = {"weights": torch.randn(5_000_000)}, [], parts._read
    monkeypatch.setattr(parts, "_read", lambda *given: (sizes.append(sum(map(len, given[2]))), read(*given)))
    with Checkpointer(folder, rescue=False) as ckpt:
        ckpt.save_checkpoint(1, state, MEMORY)
        ckpt.restore(restored := blank(state))
    assert_same(restored, state)
    assert sum(sizes) > 20_000_000 and max(sizes) < 2 << 20


def test_a_hung_device_fails_a_save_and_a_restore_at_the_deadline(folder, accelerator):
    state = {"weights": torch.randn(100_000)}
    with Checkpointer(folder, rescue=False, timeout=0.5) as ckpt:
        ckpt.save_checkpoint(1, state, MEMORY)
        accelerator.running.clear()
        with pytest.raises(DeadlineError, match="device has not finished"):
            ckpt.save_checkpoint(2, state, MEMORY)
        with pytest.raises(DeadlineError, match="device has not finished"):
            ckpt.restore(state)
        accelerator.running.set()
        assert ckpt.restore(state).step == 1


def test_leaving_with_a_hung_device_waits_briefly_and_shows_the_users_error(
    folder, accelerator, node, monkeypatch
):
    monkeypatch.setattr(saver, "LEAVE_SECONDS", 0.05)
    _, _, state = trainee()
    with pytest.raises(ZeroDivisionError), Checkpointer(folder, overlap=True, timeout=3600) as ckpt:
        ckpt.save_checkpoint(1, state, MEMORY)
        ckpt.wait()
        accelerator.running.clear()
        ckpt.save_checkpoint(2, state, MEMORY)
        raise ZeroDivisionError
    assert len(node.segments()) == 1  # a late transfer must not land in a slot that the next job gets
    until(lambda: "flashckpt-overlap" not in [thread.name for thread in threading.enumerate()])
    accelerator.running.set()
    with Checkpointer(folder) as ckpt:
        assert ckpt.restore(state).step == 1


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_transfers_of_an_interrupted_call_end_before_the_next_layout_is_written(
    folder, accelerator, monkeypatch
):
    def interrupt(_):
        raise KeyboardInterrupt

    second = {str(n): torch.randn(70_000) for n in range(4)}
    with Checkpointer(folder) as ckpt:
        accelerator.running.clear()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(devices, "time", SimpleNamespace(monotonic=lambda: 0, sleep=interrupt))
            ckpt.save_checkpoint(1, {"first": torch.randn(300_000)})
        accelerator.running.set()
        ckpt.save_checkpoint(2, second)
    stock = blank(second)
    dcp.load(stock, checkpoint_id=folder / "step-2", no_dist=True)  # it parses the frames, which we only hash
    assert_same(stock, second)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_dtypes_that_the_fused_copy_lacks_travel_as_integers(folder, accelerator):
    state = {name: torch.randn(40).view(getattr(torch, name)) for name in ("complex32", "bfloat16", "uint16")}
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, state)
    assert accelerator.faults == []
    assert_same(flashckpt.load(folder), state)
