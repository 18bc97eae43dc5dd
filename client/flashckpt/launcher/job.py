"""The launcher's main thread: it answers signals, keeps an agent running, and waits for the disk.

torchelastic runs on another thread, because its calls to a vanished node block for minutes and a
preemption cannot wait for them.
"""

import argparse
import contextlib
import math
import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from torch.distributed import DistError
from torch.distributed.elastic.agent.server.api import RunResult
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousClosedError, RendezvousError

from flashckpt.launcher import elastic, free_space, stacks
from flashckpt.launcher.generations import JobFailed
from flashckpt.launcher.host_watch import HostWatch
from flashckpt.launcher.report import say
from flashckpt.launcher.supervisor import NotNeeded, Supervisor
from flashckpt.launcher.task import Task
from flashckpt.launcher.workers import Workers
from flashckpt.session.agent_client import AgentClient
from flashckpt_proto.errors import CheckpointError

_PREEMPTION = (signal.SIGTERM, signal.SIGUSR1)
_TIME_TO_EXIT = 30.0  # for workers after any other signal, as under torchrun
_WAIT_FOR_DISK = 1800.0
_SILENT_WAIT = 10.0
_AGENT_CHECK = 0.5


class _Signals:
    """Takes note of signals. The handler does no more, so no step of the launcher is cut short."""

    def __init__(self, grace_period: float) -> None:
        self.first: signal.Signals | None = None
        self.preempted = math.inf
        self.interrupts = 0
        self._grace_period = grace_period

    def note(self, number: int, _frame: object) -> None:
        self.first = self.first or signal.Signals(number)
        self.interrupts += number == signal.SIGINT
        if number in _PREEMPTION:
            self.preempted = min(self.preempted, time.monotonic())

    def out_of_time(self, share: float) -> bool:
        """Returns whether this share of the grace period is over, or the user has pressed Ctrl-C twice."""
        return self.interrupts > 1 or time.monotonic() > self.preempted + share * self._grace_period


class _Job:
    """One run of the launcher, from the agent's start to the last wait for the disk."""

    def __init__(self, args: argparse.Namespace, agent: AgentClient) -> None:
        self._args = args
        self._link = agent
        self._id = uuid.uuid4().hex
        self._signals = _Signals(args.grace_period)
        self._supervisor: Supervisor | None = None
        self._host = HostWatch()
        self._training: Task | None = None
        self._flushes: list[Task] = []

    def run(self) -> bool:
        """Trains and then waits for the disk. Returns whether both succeeded."""
        env = {"FLASHCKPT_JOB": self._id, **(stacks.ENVIRONMENT if self._args.hang_timeout else {})}
        with (
            _handling(self._args.signals, self._signals.note),
            _keeping_agent(self._link),
            contextlib.closing(Workers(env, self._args.preload if self._args.standby else None)) as workers,
        ):
            trained = self._train(workers)
            return self._wait_for_disk() and trained

    def is_stuck(self) -> bool:
        tasks = [self._training, self._host.probe, *self._flushes]
        return any(task.is_alive() for task in tasks if task) or bool(
            self._supervisor and self._supervisor.is_stuck()
        )

    def _start_flush(self) -> None:
        self._flushes.append(Task(lambda: self._link.flush(self._id, _WAIT_FOR_DISK)))

    def _train(self, workers: Workers) -> bool:
        """Runs torchelastic on another thread until it ends or a signal comes.

        Returns whether it succeeded.
        """

        def loop(group: elastic.WorkerGroup) -> RunResult:
            # Kept until we exit: it holds the store, in which other nodes may yet have to read the outcome.
            self._supervisor = Supervisor(self._args, workers, group)
            return self._supervisor.run()

        training = self._training = Task(lambda: elastic.run(self._args, loop, workers.start))
        while training.is_alive() and not self._signals.first:
            training.join(0.02)
            store = self._supervisor and self._supervisor.shared_store()
            if store and self._host.is_silent(store):
                say(f"the rendezvous host has not answered for {self._host.seconds:.0f} s; ending the job")
                workers.stop_starting()
                workers.kill()
                return False
        workers.stop_starting()
        if self._signals.first:
            self._end_workers(workers, self._signals.first)
            training.join(0.5)  # it copies the last lines of teed logs
            return False
        workers.kill()
        if isinstance(training.error, NotNeeded):
            say("the job has ended without needing this node")
            return True
        if training.error:
            say(_describe(training.error))
        return training.error is None

    def _end_workers(self, workers: Workers, number: signal.Signals) -> None:
        say(f"got {number.name}; stopping the workers and writing the newest save to disk")
        workers.send(number)
        seconds = self._args.shutdown_timeout
        if number in _PREEMPTION:
            self._start_flush()  # now, in case there is no time to write a later save
        elif seconds is None:
            seconds = _TIME_TO_EXIT
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        while workers.running() and time.monotonic() < deadline and not self._signals.out_of_time(0.5):
            time.sleep(0.01)
        for worker in workers.running():
            say(f"rank {worker.rank} did not exit in time and is killed")
        workers.kill()

    def _wait_for_disk(self) -> bool:
        self._start_flush()
        patience = time.monotonic() + _SILENT_WAIT
        while any(flush.is_alive() for flush in self._flushes):
            if time.monotonic() > patience:
                say("waiting for the disk; Ctrl-C twice leaves the writing to the agent")
                patience = math.inf
            if self._signals.out_of_time(1):
                say("leaving before the disk is up to date; the agent writes on for as long as it lives")
                return False
            time.sleep(0.01)
        errors = {_describe(flush.error) for flush in self._flushes if flush.error}
        for error in errors:
            say(f"the disk is not up to date: {error}")
        return not errors


def run_job(args: argparse.Namespace) -> int:
    """Runs a job, and returns the launcher's exit code."""
    try:
        free_space.check(1, args.log_dir)  # torchelastic has not yet worked out the number of workers
        with contextlib.closing(AgentClient()) as agent:
            job = _Job(args, agent)
            code = 0 if job.run() else 1
    except (CheckpointError, OSError) as error:
        say(str(error))
        return 1
    if job.is_stuck():  # an orderly exit would wait for that thread's helpers, or crash when it wakes
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(code)
    return code


def _describe(error: BaseException) -> str:
    if isinstance(error, ChildFailedError):
        return f"the job failed{error}"
    if isinstance(error, JobFailed | CheckpointError):
        return str(error)
    if isinstance(error, RendezvousClosedError):
        return "another node has ended the job"
    if isinstance(error, RendezvousError | DistError):
        detail = str(error.__cause__ or error).partition("\n")[0]
        return f"the rendezvous failed or its host is gone: {type(error).__name__} {detail}".rstrip()
    return f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def _handling(numbers: set[signal.Signals], handler: Callable[[int, object], None]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextlib.contextmanager
def _keeping_agent(agent: AgentClient) -> Iterator[None]:
    """Starts an agent, and another whenever it dies. The asking also keeps an idle one from exiting."""
    done = threading.Event()

    def keep(pid: int) -> None:
        complaint = ""
        while not done.wait(_AGENT_CHECK):
            try:
                before, pid = pid, agent.ensure()
            except (CheckpointError, OSError) as error:  # a new agent's files may find no room for now
                if complaint != (complaint := str(error)):
                    say(f"the agent does not answer: {error}")
                continue
            complaint = ""
            if pid != before:
                say(f"the agent (pid {before}) is gone; a new one (pid {pid}) has taken over")

    watcher = threading.Thread(target=keep, args=[agent.ensure()], daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join(_AGENT_CHECK)
