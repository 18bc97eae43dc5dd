"""Ways into a real process: a kill at a named step, failing system calls, a record of them, a troubled disk.

`environment(hook, ...)` makes every agent that starts under it call `hook(...)` first. No torch.
"""

import errno
import json
import os
import pickle
import pkgutil
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

from flashckpt_proto.storage import local

CALLS = (
    "open",
    "pwrite",
    "preadv",
    "fsync",
    "ftruncate",
    "replace",
    "mkdir",
    "unlink",
    "rmdir",
    "listdir",
    "stat",
)


def environment(hook, *arguments):
    path = [str(Path(__file__).with_name("hooked")), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "PYTHONPATH": os.pathsep.join(path),
        "AGENT_HOOK": json.dumps([hook.__name__, *map(str, arguments)]),
    }


def kill_at(function, argument, when, control):
    """Dies `when` ("before" or "after") a call that mentions `argument`, once `control/armed` exists.

    The processes that the armed file names die too, and `control/reached` is left as proof.
    """
    owner, _, name = function.rpartition(".")
    owner, armed = pkgutil.resolve_name(owner), Path(control, "armed")
    original = getattr(owner, name)

    def strike(moment, arguments):
        texts = " ".join(text for text in arguments if isinstance(text, str))
        if moment == when and argument in texts and armed.exists():
            kill_now(control)

    def wrapper(*arguments, **keywords):
        strike("before", arguments)
        result = original(*arguments, **keywords)
        strike("after", arguments)
        return result

    setattr(owner, name, wrapper)


def kill_now(control):
    victims = Path(control, "armed").rename(Path(control, "reached")).read_text().split()
    others = [pid for pid in map(int, victims) if pid != os.getpid()]
    for sig, pids in ((signal.SIGSTOP, others), (signal.SIGKILL, [*others, os.getpid()])):
        for pid in pids:  # all are stopped first, so that none sees another die
            with suppress(ProcessLookupError):
                os.kill(pid, sig)


class Os:
    """Stands for `os` in the local storage back end, and passes its I/O through `around`."""

    def __init__(self, around):
        self._around = around

    def __getattr__(self, name):
        real = getattr(os, name)
        return (lambda *arguments: self._around(name, real, arguments)) if name in CALLS else real


def failing_os(control):
    """Obeys `control/plan`: an id, the number of the call, the fault, and whether it lasts."""
    plan_file, counts = Path(control, "plan"), {}

    def around(name, real, arguments):
        with suppress(FileNotFoundError):
            plan = json.loads(plan_file.read_text())
            arguments = _fault(name, arguments, counts, control, *plan)
        return real(*arguments)

    return Os(around)


def _fault(name, arguments, counts, control, key, number, fault, lasts):
    if fault == "short" and name != "pwrite":
        return arguments
    counts[key] = count = counts.get(key, 0) + 1
    if not (count == number or (lasts and count > number)):
        return arguments
    Path(control, "reached").touch()
    if fault != "short":
        raise OSError(getattr(errno, fault), os.strerror(getattr(errno, fault)))
    fd, data, position = arguments
    return fd, data[: (len(data) + 1) // 2], position


def fail_calls(control):
    local.os = failing_os(control)


def recording_os(log):
    def around(name, real, arguments):
        result = real(*arguments)
        if name in ("pwrite", "fsync", "ftruncate"):
            rest = [bytes(arguments[1][:result]), arguments[2]] if name == "pwrite" else arguments[1:]
            note(log, name, os.readlink(f"/proc/self/fd/{arguments[0]}"), *rest)
        elif name in ("replace", "mkdir", "unlink", "rmdir") or (
            name == "open" and arguments[1] & os.O_CREAT
        ):
            note(log, name, *arguments[:2])
        return result

    return Os(around)


def note(log, *entry):
    with open(log, "ab", buffering=0) as file:
        file.write(pickle.dumps(entry))


def record_calls(log):
    local.os = recording_os(log)


def troubled_disk(seed, control):
    """Stalls now and then. It is full while `control/full` exists, and hangs as `hanging_share` does."""
    choices, full = random.Random(seed), Path(control, "full")

    def around(name, real, arguments):
        _hang(control)
        takes_space = name in ("pwrite", "ftruncate", "mkdir") or (
            name == "open" and arguments[1] & os.O_CREAT
        )
        if takes_space and full.exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if name == "fsync" and choices.random() < 0.02:
            time.sleep(choices.uniform(0, 0.3))
        return real(*arguments)

    local.os = Os(around)


def hanging_share(control):
    """Answers no call while `control/hang` exists. A call that waits leaves `control/hanging` as proof."""

    def around(name, real, arguments):
        _hang(control)
        return real(*arguments)

    local.os = Os(around)


def _hang(control):
    while Path(control, "hang").exists():
        Path(control, "hanging").touch()
        time.sleep(0.01)
