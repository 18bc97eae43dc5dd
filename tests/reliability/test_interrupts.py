"""An exception from a signal handler, anywhere in a call, leaves the Checkpointer usable on all ranks."""

import gc
import itertools
import random
import shutil
import signal
import sys
import threading
import traceback
from contextlib import suppress
from functools import partial

import pytest
import torch
import torch.distributed as dist

import flashckpt
from flashckpt import DISK, MEMORY, Checkpointer, CheckpointError
from harness import Job, run_ranks
from harness.states import assert_same, stamped

LONG = pytest.mark.long
# `make test` takes a sample of the lines, and `make test-long` every one.
STRIDES = [47, pytest.param(1, marks=LONG)]
ENTRY_LINES = 2  # before a call can know that it has begun, as if the interrupt had come just before it


class Interrupt(BaseException):
    pass


class Injector:
    """Interrupts a call at each line that it runs, in any library, one line in each call."""

    def __init__(self, stride, skipped=0):
        self._stride, self._skipped, self._seen, self.count = stride, skipped, set(), 0

    def interrupts(self, call):
        """Returns False once the call has run through without reaching a line that is new."""
        lines, struck = itertools.count(), []

        def trace(frame, event, _):
            place = frame.f_code, frame.f_lasti
            if event == "line" and next(lines) >= self._skipped and place not in self._seen:
                self._seen.add(place)
                if len(self._seen) % self._stride == 0:
                    struck.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
                    raise Interrupt
            return trace

        def traced_call():
            """A trace function can raise as a `with` block swallows an exception, which then stays current.

            A generator has an exception state of its own, so that ends with it.
            """
            sys.settrace(trace)
            try:
                call()
            except BaseException as error:
                self.error = error  # a script may hold on to it, and so to all the frames that it left
                if not struck:
                    raise
            finally:
                sys.settrace(None)
            yield

        list(traced_call())
        if struck:
            self.count += 1
            print(struck[0])
        assert torch.is_grad_enabled() and gc.isenabled() and not torch.is_inference_mode_enabled()
        return bool(struck)


def training_state():
    model = torch.nn.Linear(200, 200)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
    model(torch.ones(200)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "large": torch.zeros(5 << 20), "step": 0}


def stamp(state, step):
    state["optimizer"].step()  # which waits for an overlapped copy
    for tensor in (state["model"].weight.data, state["large"]):
        tensor.fill_(step)
    state["step"] = step
    return state


def assert_whole(ckpt, state, *steps):
    step = ckpt.restore(stamp(state, -1)).step
    assert step in steps and state["step"] == step
    assert all(tensor.aminmax() == (step, step) for tensor in (state["model"].weight, state["large"]))


def on_another_thread(call):
    """A lock that the interrupted thread has leaked would show only there."""
    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(20)
    assert not thread.is_alive(), "".join(traceback.format_stack(sys._current_frames()[thread.ident]))


pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.mark.parametrize("stride", STRIDES)
@pytest.mark.parametrize("kind", ["steady", "overlap", "new layout"])
def test_a_save_that_is_interrupted_at_any_line_is_whole_or_absent(folder, monkeypatch, stride, kind):
    monkeypatch.setenv("FLASHCKPT_THREADS", "2")
    state, injector = training_state(), Injector(stride)
    with Checkpointer(folder, rescue=False, overlap=kind == "overlap", timeout=20) as ckpt:
        for step in itertools.count(1, 2):
            ckpt.save_checkpoint(step, stamp(state, step), MEMORY).wait()
            assert_whole(ckpt, state, step)
            if kind == "new layout":
                state["extra"] = torch.zeros(step)
            else:
                ckpt.save_checkpoint(step, state, MEMORY).wait()  # a restore has ended the ticket

            def save(step=step):
                ckpt.save_checkpoint(step + 1, state, MEMORY).wait()

            stamp(state, step + 1)
            if not injector.interrupts(save):
                break
            with suppress(CheckpointError):
                ckpt.wait()
            on_another_thread(partial(ckpt.prepare, state))
            if ckpt.latest().step == step + 1:
                assert_whole(ckpt, state, step + 1)
    assert injector.count > 300 / stride


@pytest.mark.parametrize("stride", STRIDES)
@pytest.mark.parametrize("source", ["memory", "disk"])
def test_a_restore_that_is_interrupted_at_any_line_holds_no_slot(folder, node, stride, source):
    state, injector = training_state(), Injector(3 * stride - 2)
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(0, stamp(state, 0))
    with Checkpointer(folder, rescue=False, timeout=20) as ckpt:
        for step in itertools.count(1, 3):
            for later in range(step, step + 3):  # these would wait for a slot that was still pinned
                ckpt.save_checkpoint(later, stamp(state, later), MEMORY).wait()
            assert len(node.segments()) == 2
            assert_whole(ckpt, state, step + 2)
            if not injector.interrupts(partial(ckpt.restore, state, 0 if source == "disk" else None)):
                break
    assert injector.count > 200 / stride


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=LONG)])
def test_a_close_that_is_interrupted_at_any_line_can_be_repeated(folder, node, stride):
    injector = Injector(stride)
    for step in itertools.count(1):
        ckpt = Checkpointer(folder, keep_last=1, timeout=20)
        ckpt.save_checkpoint(step, stamped(-step), DISK)
        ckpt.save_checkpoint(step, stamped(step), MEMORY)
        if not injector.interrupts(ckpt.close):
            break
        ckpt.close()
        assert_same(flashckpt.load(folder), stamped(step))
        assert not node.segments()
    assert injector.count > 30 / stride


@pytest.mark.parametrize("stride", STRIDES)
def test_the_other_calls_can_be_interrupted_at_any_line(folder, stride):
    state, injector = stamped(1), Injector(stride)

    def calls():
        with Checkpointer(folder / "new", timeout=20) as ckpt:
            ckpt.prepare(state)
            ckpt.save_checkpoint(1, state).add_done_callback(id)
            ckpt.wait()
            ckpt.steps()

    with Checkpointer(folder, rescue=False, timeout=20) as other:
        while injector.interrupts(calls):
            other.save_checkpoint(1, state, MEMORY).wait()
    with Checkpointer(folder / "new", timeout=20) as ckpt:
        assert_same(ckpt.load_checkpoint(), state)
    shutil.rmtree(folder)


def anyone(flag):
    dist.all_reduce(total := torch.tensor(int(flag)))
    return bool(total)


def check_next_save(ckpt, rank, step):
    with suppress(CheckpointError):  # the interrupted save may have failed, and that is reported once
        ckpt.wait()
    dist.barrier()
    ckpt.save_checkpoint(step, stamped(step, rank), MEMORY).wait()
    state = stamped(0)
    assert ckpt.restore(state).step == step
    assert_same(state, stamped(step, rank))


@pytest.mark.parametrize("stride", [131, pytest.param(1, marks=LONG)])
@pytest.mark.parametrize(("placement", "victim"), [([0, 0], 1), ([0, 1], 0)], ids=["one node", "two nodes"])
def test_an_interrupt_at_any_line_on_one_rank_leaves_both_in_step(folder, nodes, placement, victim, stride):
    def job(rank):
        injector = Injector(stride, ENTRY_LINES)
        with Checkpointer(folder, rescue=False, timeout=60) as ckpt:
            steps = itertools.count(1)
            for restores in (False, True):
                struck = True
                while anyone(struck):
                    check_next_save(ckpt, rank, next(steps))
                    step, struck = next(steps), False
                    call = partial(ckpt.save_checkpoint, step, stamped(step, rank), MEMORY)
                    call = partial(ckpt.restore, stamped(0)) if restores else call
                    if rank == victim:
                        struck = injector.interrupts(call)
                        continue
                    try:
                        call()
                    except CheckpointError as error:
                        assert "Interrupt" in str(error)
        return injector.count

    machines = nodes(2)
    with Job([machines[n] for n in placement], job) as ranks:
        assert ranks.results(3000 if stride == 1 else 240)[victim] > 500 / stride


@pytest.mark.parametrize("signals", [60, pytest.param(1000, marks=LONG)])
@pytest.mark.parametrize("placement", [[0, 0], [0, 1]], ids=["one node", "two nodes"])
def test_real_signals_at_random_times(folder, nodes, placement, signals):
    def job(rank):
        choices, count = random.Random(rank), 0

        def handler(_, frame):
            # Anywhere below the public call. At its very entry, the signal is one that came before it.
            if frame.f_code.co_name != "job" and (frame.f_back.f_code.co_name != "job" or frame.f_lasti > 4):
                raise Interrupt

        signal.signal(signal.SIGALRM, handler)
        with Checkpointer(folder, keep_last=1, timeout=60) as ckpt:
            for step in itertools.count(1, 2):
                state, kind = stamped(step, rank), step % 3
                try:
                    signal.setitimer(signal.ITIMER_REAL, choices.uniform(1e-5, 0.002 if kind else 0.01))
                    if kind:
                        ckpt.save_checkpoint(step, state, DISK if step % 7 == 0 else MEMORY).wait()
                    else:
                        ckpt.restore(state)
                    signal.setitimer(signal.ITIMER_REAL, 0)
                except Interrupt:
                    count += 1
                except CheckpointError as error:
                    signal.setitimer(signal.ITIMER_REAL, 0)
                    assert "Interrupt" in str(error)
                assert torch.is_grad_enabled() and gc.isenabled()
                check_next_save(ckpt, rank, step + 1)
                if not anyone(count < signals / 2):
                    return step + 1

    machines = nodes(2)
    last = run_ranks([machines[n] for n in placement], job)[0]
    assert flashckpt.load(folder, {"step": 0}, strict=False).step == last


def test_the_injector_leaves_no_exception_behind_for_later_tests():
    def call():
        with suppress(KeyError):
            raise KeyError

    injector = Injector(1)
    while injector.interrupts(call):
        assert sys.exc_info() == (None, None, None)
    assert injector.count > 2
