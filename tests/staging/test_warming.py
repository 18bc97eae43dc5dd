"""What happens off the training thread before a save, and behind it."""

import os
import resource
import threading

import psutil
import pytest
import torch

from flashckpt import MEMORY, Checkpointer
from flashckpt.save.staging import page_locking
from flashckpt_agent import scheduling
from harness.states import network, train

PAGES = 10_000


def faults_of(function):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    function()
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


@pytest.mark.parametrize("first", ["prepare", "save", "restore"])
def test_saves_take_no_page_faults_after(first, folder):
    state = {"weights": torch.ones(PAGES * 1024)}
    if first == "restore":
        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(0, state)
    with Checkpointer(folder, rescue=False) as ckpt:
        ckpt.save_checkpoint(0, state, MEMORY) if first == "save" else getattr(ckpt, first)(state)
        ckpt.wait()
        for step in (1, 2):
            assert faults_of(lambda step=step: ckpt.save_checkpoint(step, state, MEMORY)) < PAGES / 20


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.AdamW,
        lambda p: torch.optim.Adam(p, amsgrad=True),
        lambda p: torch.optim.SGD(p, momentum=0.9),
    ],
)
def test_prepare_leaves_room_for_the_state_of_a_fresh_optimizer(folder, node, make):
    model = network(width=600)
    model[3].requires_grad_(False)
    state = {"model": model, "optimizer": make(model.parameters())}
    with Checkpointer(folder, rescue=False) as ckpt:
        ckpt.prepare(state)
        ckpt.wait()
        sizes = [segment.stat().st_size for segment in node.segments()]
        train(model, state["optimizer"], width=600)
        ckpt.save_checkpoint(1, state, MEMORY)
        ckpt.wait()
        assert [segment.stat().st_size for segment in node.segments()] == sizes
        (held,) = ckpt._session.offer(hold=False).slots
        assert sizes[0] - held.seal.size < 400_000


def test_a_devices_cpus_are_read_from_its_bus(tmp_path, monkeypatch):
    class Properties:
        pci_domain_id, pci_bus_id, pci_device_id = 0, 0x9B, 0

    (tmp_path / "0000:9b:00.0").mkdir()
    (tmp_path / "0000:9b:00.0" / "local_cpulist").write_text("4-6,9\n")
    monkeypatch.setattr(page_locking, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(page_locking, "_cpus_of", page_locking._cpus_of.__wrapped__)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: Properties)
    assert page_locking.near_cpus(torch.device("cuda", 0)) == [4, 5, 6, 9]
    Properties.pci_bus_id = 1
    assert page_locking.near_cpus(torch.device("cuda", 0)) == sorted(os.sched_getaffinity(0))


def test_the_agent_allocates_on_the_cpus_asked_for_if_it_may():
    everywhere = os.sched_getaffinity(0)
    for asked, expected in (
        ([max(everywhere)], {max(everywhere)}),
        ([], everywhere),
        ([100_000], everywhere),
    ):
        with scheduling.running_on(asked):
            assert os.sched_getaffinity(0) == expected
        assert os.sched_getaffinity(0) == everywhere


def test_standing_back_concerns_one_thread():
    def priorities():
        return os.sched_getscheduler(0), psutil.Process(threading.get_native_id()).ionice().value

    before, seen = priorities(), []
    thread = threading.Thread(target=lambda: (scheduling.lower_priority(), seen.append(priorities())))
    thread.start()
    thread.join()
    assert (seen, priorities()) == ([(os.SCHED_BATCH, 7)], before)
