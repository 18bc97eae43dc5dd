"""What the training scripts share."""

import json
import multiprocessing
import random
import signal

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from harness import die

WIDTH = 136  # a weight is just large enough to be shared out
BATCH, EPOCHS, STEPS_PER_EPOCH = 2, 3, 5


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def network():
    seed(0)
    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(0.3), nn.Linear(WIDTH, WIDTH))
    seed(1 + rank())
    return layers


def loss_of(model, batch):
    return (model(batch["x"]).float() - batch["x"].roll(1, 1)).square().mean()


class Samples(torch.utils.data.Dataset):
    """With `noisy`, it draws an augmentation for each sample."""

    def __init__(self, batches=STEPS_PER_EPOCH, noisy=False):
        self.rows = torch.randn(batches * BATCH * ranks(), WIDTH, generator=torch.Generator().manual_seed(5))
        self.noisy = noisy
        self.loaded = 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        self.loaded += 1
        noise = torch.rand(()) + random.random() + np.random.rand() if self.noisy else 0
        return {"id": number, "x": self.rows[number] + noise}


class Stream(torch.utils.data.IterableDataset):
    """Shuffles by the global generator, and has neither a length nor a state."""

    def __init__(self, batches=STEPS_PER_EPOCH):
        self.samples = Samples(batches)

    def __iter__(self):
        return (self.samples[number] for number in torch.randperm(len(self.samples)).tolist())


class CompletionVote(Samples):
    """A dataset with a state: its samples depend on how many it has given."""

    def __getitem__(self, number):
        return {"x": super().__getitem__(number)["x"] + self.loaded / 10, "id": number}

    def state_dict(self):
        return {"loaded": self.loaded}

    def load_state_dict(self, state):
        self.loaded = state["loaded"]


def dataset(data, batches):
    kind = Stream if "stream" in data else CompletionVote if "tally" in data else Samples
    return Samples(batches, noisy=True) if data == "noisy" else kind(batches)


class Diary:
    """A rank's notes, which outlast it. After step `stop` has been saved, the job is killed."""

    def __init__(self, path, stop=None):
        self._path, self._stop = f"{path}.{rank()}", stop

    def start(self, resumed):
        self._write([resumed.step, resumed.source] if resumed else None)

    def note(self, step, ids, loss):
        self.die_before(step)
        self._write([step, ids if isinstance(ids, str) else ids.tolist(), float(loss).hex()])

    def die_before(self, step):
        if self._stop is not None and step > self._stop:
            if dist.is_initialized():
                # Not a barrier: the first rank to leave that could take it down for the others.
                store = dist.distributed_c10d._get_default_store()
                store.set(f"stopped/{rank()}", "")
                store.wait([f"stopped/{other}" for other in range(ranks())])
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or torch reports its workers as lost
            for worker in multiprocessing.active_children():
                worker.kill()
            die()

    def _write(self, value):
        with open(self._path, "a") as file:
            print(json.dumps(value), file=file)
