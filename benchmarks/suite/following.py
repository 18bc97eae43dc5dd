"""Times `flashckpt.follow`, from the return of a MEMORY save to the yield in another process.

The bare copy is `torch._foreach_copy_` into warm buffers. The trainer's stall is taken with the follower idle
or waiting, and again for a save that comes right after another, which the follower is then reading.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import torch

import flashckpt
from suite.pretrained import llama
from suite.processes import Failed, Worker, timed

COPIES, SLACK = 3, 0.1
_WARM_UP = 2
_REST = 0.5  # lets the agent finish its checksums, as a training step would


class Trainer:
    def __init__(self, folder: Path, small: bool) -> None:
        self._model, self._checkpointer = llama(small), flashckpt.Checkpointer(folder, rescue=False)
        self._weights = [weight.detach() for weight in self._model.parameters()]
        self._buffers = [weight.clone() for weight in self._weights]

    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self._weights)

    def copy(self) -> float:
        return timed(partial(torch._foreach_copy_, self._buffers, self._weights))

    def save(self, step: int) -> tuple[float, float]:
        """Returns the stall, and the time of its end."""
        for weight in self._weights:
            weight.view(-1)[-1] = step
        stall = timed(
            lambda: self._checkpointer.save_checkpoint(step, {"model": self._model}, flashckpt.MEMORY)
        )
        return stall, time.monotonic()


class Follower:
    def __init__(self, folder: Path, small: bool) -> None:
        self._model = llama(small)
        self._saves = flashckpt.follow(folder, {"model": self._model}, timeout=60)

    def reach(self, step: int) -> float:
        """Follows up to a step, and returns the time of that yield."""
        save = next(save for save in self._saves if save.step >= step)
        arrived = time.monotonic()
        if save.source != "memory" or any(weight.view(-1)[-1] != step for weight in self._model.parameters()):
            raise Failed(f"the follower did not get step {step} from memory")
        return arrived


def _ask(worker: Worker, method: str, *arguments: int):
    worker.send(method, *arguments)
    return worker.receive()


def report(root: Path, rounds: int, small: bool) -> Iterator[str]:
    times, step, rest = defaultdict(list), 0, _REST / 10 if small else _REST
    with (
        Worker(partial(Trainer, root / "run", small)) as trainer,
        Worker(partial(Follower, root / "run", small)) as follower,
    ):
        trainer.receive()
        follower.receive()
        nbytes = _ask(trainer, "nbytes")
        for _ in range(_WARM_UP + rounds):
            time.sleep(rest)
            times["bare copy"].append(_ask(trainer, "copy"))
            for saves, case in ((1, "stall"), (2, "stall right after a save")):
                for is_followed in (False, True):
                    if is_followed:
                        follower.send("reach", step + saves)
                    time.sleep(2 * rest)  # the follower first reads the save that it has missed
                    for _ in range(saves):
                        step += 1
                        stall, returned = _ask(trainer, "save", step)
                    times[f"{case}, {'followed' if is_followed else 'alone'}"].append(stall)
                    arrived = follower.receive() if is_followed else None
                    if arrived and saves == 1:
                        times["from the save to the follower"].append(arrived - returned)

    took = {name: median(seconds[_WARM_UP:]) for name, seconds in times.items()}
    print(f"{f'Following {nbytes / 1e6:.0f} MB':36}{'ms':>9}{'bare copies':>13}")
    for name, seconds in took.items():
        print(f"{name:36}{seconds * 1e3:9.1f}{seconds / took['bare copy']:13.2f}")
    if took["from the save to the follower"] > COPIES * took["bare copy"] + SLACK:
        yield f"a follower has the weights within {COPIES} bare copies and {SLACK} s"
