"""A hand-written loop with a StatefulDataLoader in its state."""

import itertools
import multiprocessing

import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import flashckpt
from integrations.scripts.common import BATCH, EPOCHS, Diary, Samples, loss_of, network, ranks


def train(folder, diary, *, flash=True, stop=None, workers=0, persistent=False, between_epochs=False):
    diary, model, samples = Diary(diary, stop), network(), Samples(noisy=not workers)
    sampler = DistributedSampler(samples) if ranks() > 1 else None
    loader = StatefulDataLoader(
        samples,
        BATCH,
        shuffle=not sampler,
        sampler=sampler,
        num_workers=workers,
        persistent_workers=persistent,
    )
    model = torch.nn.parallel.DistributedDataParallel(model) if sampler else model
    optimizer = torch.optim.AdamW(model.parameters())
    state = {
        "model": model,
        "optimizer": optimizer,
        "loader": loader,
        "rng": flashckpt.RngState(),
        "epoch": 0,
    }
    checkpointer = flashckpt.Checkpointer(folder) if flash else None
    diary.start(resumed := flash and checkpointer.restore(state))
    step = resumed.step if resumed else 0
    while state["epoch"] < EPOCHS:
        if sampler:
            sampler.set_epoch(state["epoch"])
        for batch in loader:
            step += 1
            diary.note(step, batch["id"], (loss := loss_of(model, batch)).detach())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if flash:
                checkpointer.save_checkpoint(step, state, flashckpt.MEMORY)
        state["epoch"] += 1
        if flash and between_epochs:
            checkpointer.save_checkpoint(step, state, flashckpt.MEMORY)
    if flash:
        checkpointer.close()


class Counting(torch.utils.data.IterableDataset):
    """Each worker has its own share, and a state that grows."""

    def __init__(self):
        self.given = []

    def __iter__(self):
        worker = torch.utils.data.get_worker_info().id
        while len(self.given) < 6:
            self.given.append(torch.tensor(100 * worker + len(self.given)))
            yield self.given[-1]

    def state_dict(self):
        return {"given": list(self.given)}

    def load_state_dict(self, state):
        self.given = state["given"]


def streaming(folder):
    def make():
        return {"loader": StatefulDataLoader(Counting(), None, num_workers=2)}

    with flashckpt.Checkpointer(folder) as checkpointer:
        state = make()
        batches = iter(state["loader"])
        first = [next(batches).item() for _ in range(5)]
        checkpointer.save_checkpoint(5, state)
        checkpointer.restore(state := make())
        checkpointer.save_checkpoint(6, state)  # before it has gone on
        checkpointer.restore(state := make())
        return first + [batch.item() for batch in state["loader"]]


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (number for number in range(9))


def resumed_twice(folder, workers):
    taken = []
    with flashckpt.Checkpointer(folder) as checkpointer:
        for step in range(3):
            checkpointer.restore(state := {"loader": StatefulDataLoader(Numbers(), num_workers=workers)})
            taken += [batch.item() for batch in itertools.islice(state["loader"], 2)]
            checkpointer.save_checkpoint(step, state, flashckpt.MEMORY)
    return taken


def unstarted(folder):
    with flashckpt.Checkpointer(folder) as checkpointer:
        state, before = {"loader": StatefulDataLoader(range(9), 3, num_workers=1)}, torch.get_rng_state()
        checkpointer.save_checkpoint(0, state)
        assert torch.equal(torch.get_rng_state(), before) and not multiprocessing.active_children()
        next(iter(state["loader"]))
        checkpointer.restore(state)
        return [batch.tolist() for batch in state["loader"]]


def forgetful_sampler(folder):
    with flashckpt.Checkpointer(folder) as checkpointer:
        state = {"loader": StatefulDataLoader(range(9), 3, sampler=RandomSampler(range(9)))}
        next(iter(state["loader"]))
        checkpointer.save_checkpoint(1, state)
        with pytest.warns(flashckpt.CheckpointWarning, match="shuffle=True"):
            checkpointer.restore(state)
