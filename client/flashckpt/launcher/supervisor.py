"""The loop that starts this node's workers, watches them, and decides whether to start them again.

A failure or a hang on any node spends one of `--max-restarts` on every node. In an elastic job a change of
members is free. A lost node first shows as workers that fail in a collective, so there the verdict waits
until the nodes have met again: if all the same ones came, it was a failure.
"""

import argparse
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from torch.distributed import DistError, Store
from torch.distributed.elastic.agent.server.api import RunResult, WorkerState
from torch.distributed.elastic.rendezvous import (
    RendezvousConnectionError,
    RendezvousError,
    RendezvousGracefulExitError,
)

from flashckpt.launcher import free_space, health
from flashckpt.launcher.elastic import WorkerGroup, join_timeout
from flashckpt.launcher.generations import NODE_LOST, Cause, GenerationEnded, Generations, JobFailed, Kind
from flashckpt.launcher.progress import Progress
from flashckpt.launcher.rendezvous.folder import HostLost
from flashckpt.launcher.rendezvous.handler import Rendezvous
from flashckpt.launcher.report import Restart, say
from flashckpt.launcher.stacks import abort_with_stacks
from flashckpt.launcher.workers import Stopping, Worker, Workers
from flashckpt_proto.errors import CheckpointError

_TIME_TO_EXIT = 5.0  # from SIGTERM to SIGKILL; without their peer the survivors can complete no save
_WAIT_FOR_OTHERS_TO_FINISH = 300.0  # as torchrun
_TIME_TO_FREEZE = 0.5  # for the other nodes to hear of a hang before their workers lose a peer
_SILENT_WAIT = 15.0


class NotNeeded(Exception):
    """The job has ended while this node, one more than `--nnodes` admits, waited for a place."""


class Supervisor:
    """Runs this node's workers, generation after generation, until the job has ended or failed."""

    def __init__(self, args: argparse.Namespace, workers: Workers, group: WorkerGroup) -> None:
        self._args = args
        self._workers = workers
        self._group = group
        self._join_timeout = join_timeout(group.spec.rdzv_handler)
        self._rendezvous = handler if isinstance(handler := group.spec.rdzv_handler, Rendezvous) else None
        if self._rendezvous:
            self._rendezvous.stopping, self._rendezvous.on_surplus = workers.stopping, self._wait_as_spare
        self._generations = Generations(handler, args.max_nodes, workers.stopping)
        workers.restart_cause = self._generations.why
        group.spec.rdzv_handler = self._generations
        group.spec.master_port = None  # each generation has its own
        self._elastic = args.min_nodes < args.max_nodes and self._generations.get_backend() != "static"
        if args.min_nodes < args.max_nodes and not self._elastic:
            say(f"a static rendezvous needs all {args.max_nodes} nodes; --rdzv-backend=c10d is elastic")
        if args.standby and not args.max_restarts and not self._elastic:
            say("--standby has no effect without --max-restarts")
        self._result = RunResult(WorkerState.INIT)
        self._restarts = 0
        self._unreported: Restart | None = None
        self._script_restores = False
        self._alone = False
        self._progress = Progress()
        self._noticed = 0.0  # when the last generation ended, by the wall clock

    def run(self) -> RunResult:
        try:
            self._check_health()
            self._meet()
            while cause := self._run_generation():
                self._prepare_restart(cause)
        except RendezvousGracefulExitError:
            raise NotNeeded from None  # torchelastic would swallow it, and then trip over the missing result
        except (JobFailed, RendezvousError, DistError) as error:
            self._stop_workers()
            if not self._result.is_failed():
                raise
            say(str(error))  # and torchelastic goes on to describe the failed workers
        return self._result

    def shared_store(self) -> Store | None:
        """Returns the store through which this node hears from the others, while it depends on that."""
        if (
            self._alone
            or self._args.max_nodes == 1
            or (self._rendezvous and self._rendezvous.outlasts_its_host)
        ):
            return None
        return self._generations.store_if_joined()

    def is_stuck(self) -> bool:
        return bool(self._rendezvous and self._rendezvous.is_stuck)

    def _wait_as_spare(self) -> None:
        say(f"the job has its {self._args.max_nodes} nodes, so this one waits as a spare")
        self._workers.warm_up(self._group.commands())

    def _check_health(self) -> None:
        command, seconds = self._args.health_check, self._args.health_check_timeout
        if command and (problem := health.find_problem(command, seconds, self._workers)):
            self._generations.is_leaving = True
            raise JobFailed(f"this node leaves the job, because its health check failed: {problem}")

    def _note_no_progress(self, what: str) -> None:
        count, limit = self._progress.fruitless, self._args.max_restarts_without_progress
        text = f"no progress in {'1 start' if count == 1 else f'{count} starts in a row'}: {what}"
        if limit is not None and count >= limit:
            reason = f"{text} (--max-restarts-without-progress={limit})"
            self._generations.give_up(reason)
            raise JobFailed(reason)
        if limit is not None or self._script_restores:
            say(text)

    def _meet(self) -> bool:
        with _after(_SILENT_WAIT, lambda: say("waiting for the other nodes")):
            return self._generations.meet()

    def _run_generation(self) -> Cause | None:
        """Runs the workers once. Returns why they must start again, or `None` if the job is done."""
        self._result = RunResult(WorkerState.INIT)
        try:
            self._group.start()
        except (GenerationEnded, HostLost):
            self._noticed = time.time()
            return self._generations.end(Cause(Kind.MEMBERS, "the nodes changed while ranks were assigned"))
        try:
            cause = self._watch()
            self._noticed = time.time()
        finally:
            self._report_restart(now=True)
        if cause:
            self._check_progress()
        if cause and cause.kind is Kind.HANG:
            self._print_stacks(cause)
        self._stop_workers()
        return cause

    def _watch(self) -> Cause | None:
        """Waits until this generation ends. Returns the cause for a restart, or None if all have finished."""
        while True:
            failed = self._workers.wait_for_failure(self._args.monitor_interval)
            self._check_signal()
            self._report_restart()
            if not self._unreported:
                self._check_progress()
            if failed:
                return self._end_after(failed)
            self._result = self._group.poll()
            if self._result.state is WorkerState.SUCCEEDED:
                return self._wait_for_others()
            if self._result.state is not WorkerState.HEALTHY:  # it happened just now, or torch found a wedge
                first = next(iter(self._result.failures.values()), None)
                text = (
                    self._workers.current[first.local_rank].describe_exit() if first else "a worker is stuck"
                )
                return self._end(Cause(Kind.FAILURE, text))
            if cause := self._remote_cause() or self._hang():
                return self._end(cause)

    def _check_progress(self) -> None:
        resumes = [worker.liveness.resume() for worker in self._workers.current]
        if self._progress.note_resumes(resumes):
            step = next((resume.step for resume in resumes if resume and resume.step), None)
            self._note_no_progress(f"the job is back at step {step}" if step else "nothing has been saved")

    def _end_after(self, failed: Worker) -> Cause:
        """Tells the other nodes first, so that the cause is this failure and not one that follows from it."""
        try:
            return self._end(Cause(Kind.FAILURE, failed.describe_exit()))
        finally:
            with self._kill_timer():
                self._result = self._group.poll()

    def _end(self, cause: Cause) -> Cause:
        if self._alone:
            raise JobFailed(f"{cause.text}, and another node has finished and left")
        return self._generations.end(cause)

    def _remote_cause(self) -> Cause | None:
        """Returns the cause for a restart that another node has posted, or that the members have changed."""
        if self._alone:
            return None
        cause = self._generations.cause()
        # A silent launcher may only be paused, which is no reason to end a job that cannot restart.
        if not cause and self._args.max_nodes > 1 and (self._elastic or self._group.restarts_left):
            cause = self._generations.change_of_members()
        self._alone = cause is not None and cause.kind is Kind.LEFT
        return None if self._alone else cause

    def _hang(self) -> Cause | None:
        limit = self._args.hang_timeout
        running = self._workers.running()
        if limit is None or not running:
            return None
        quietest = min(running, key=lambda worker: worker.liveness.last_heartbeat())
        if time.monotonic() - quietest.liveness.last_heartbeat() < limit:
            return None
        return Cause(Kind.HANG, f"rank {quietest.rank} hung (no save or heartbeat for {limit:g} s)")

    def _wait_for_others(self) -> Cause | None:
        """Stays until all nodes have finished, since a failure elsewhere needs this node to restart."""
        deadline = time.monotonic() + _WAIT_FOR_OTHERS_TO_FINISH
        self._report_restart(now=True)
        try:
            if not self._alone:
                self._generations.finish()
            while not self._alone and not self._generations.all_finished():
                if cause := self._remote_cause():  # a node that has seen all finish looks lost
                    return None if self._generations.all_finished() else self._end(cause)
                if time.monotonic() > deadline:
                    self._generations.end(Cause(Kind.LEFT, "a node finished"))
                    break
                self._workers.stopping.wait(0.05)
                self._check_signal()
        except HostLost:
            return None if self._rendezvous and self._rendezvous.has_job_ended() else NODE_LOST
        except (DistError, RendezvousConnectionError):  # the store's host may finish first
            pass
        return None

    def _check_signal(self) -> None:
        """Raises after a signal, once the main thread has ended the workers.

        Their logs are followed until then.
        """
        if self._workers.stopping.is_set():
            while self._workers.running():
                time.sleep(0.01)
            raise Stopping

    def _print_stacks(self, cause: Cause) -> None:
        self._workers.send(signal.SIGSTOP)
        say(cause.text)
        if self._generations.members.world_size > 1:
            time.sleep(_TIME_TO_FREEZE)
        abort_with_stacks(self._workers.running())
        self._workers.kill()

    def _kill_timer(self) -> contextlib.AbstractContextManager[None]:
        seconds = self._args.shutdown_timeout
        return _after(_TIME_TO_EXIT if seconds is None else seconds, self._workers.kill)

    def _stop_workers(self) -> None:
        self._check_signal()
        with self._kill_timer():
            self._group.stop()
        self._workers.kill()

    def _prepare_restart(self, cause: Cause) -> None:
        """Meets the other nodes again, and spends a restart unless only the members have changed."""
        heartbeats = [worker.liveness.last_heartbeat() for worker in self._workers.current]
        last_progress = min(heartbeats, default=time.monotonic())
        self._workers.clear()
        before = self._generations.members.world_size
        is_suspect = cause.kind is Kind.HANG or self._result.is_failed()
        if self._args.health_check and is_suspect and not self._generations.change_of_members():
            self._check_health()  # if a node was lost, that explains the failure
        if not self._elastic:
            self._spend_restart(cause)
        self._wait_for_free_space()
        if self._meet() and self._args.max_nodes > 1:
            cause = _describe_change(before, self._generations.members.world_size)
        elif self._elastic and cause.kind is not Kind.MEMBERS:
            self._spend_restart(cause)
        if self._progress.note_restart(is_failure=cause.kind is not Kind.MEMBERS):
            self._note_no_progress("the workers failed before any restore")
        self._generations.tell_why(f"{self._noticed} {cause.text}")
        if self._unreported:  # its workers never started, so this restart is still the same one
            last_progress = self._unreported.last_progress
        else:
            self._restarts += 1
        self._unreported = Restart(
            self._restarts, cause.text, last_progress, time.monotonic(), self._script_restores
        )

    def _wait_for_free_space(self) -> None:
        """Waits until the next workers' files can be made, for as long as other nodes wait for this one."""
        workers, stopping = self._group.spec.local_world_size, self._workers.stopping
        try:
            free_space.wait(workers, self._args.log_dir, self._join_timeout, stopping)
        except CheckpointError as error:
            raise JobFailed(f"the workers cannot restart. {error}") from error
        self._check_signal()

    def _spend_restart(self, cause: Cause) -> None:
        if self._group.restarts_left <= 0:
            reason = f"{cause.text}, and no restart is left (--max-restarts={self._args.max_restarts})"
            with contextlib.suppress(HostLost):
                self._generations.give_up(reason)
            raise JobFailed(reason)
        self._group.spend_restart()

    def _report_restart(self, now: bool = False) -> None:
        """Prints the line that sums up the last restart, once the workers have resumed or `now`."""
        resumes = [worker.liveness.resume() for worker in self._workers.current]
        self._script_restores |= any(resumes)
        if self._unreported and (now or self._unreported.is_over(resumes)):
            say(self._unreported.line(resumes))
            self._unreported = None


def _describe_change(before: int, after: int) -> Cause:
    if before == after:
        return Cause(Kind.MEMBERS, "a node was replaced")
    what = "a node joined" if after > before else "a node was lost"
    return Cause(Kind.MEMBERS, f"{what} ({before} -> {after} nodes)")


@contextlib.contextmanager
def _after(seconds: float, action: Callable[[], None]) -> Iterator[None]:
    """Does `action` if the block takes longer than `seconds`."""
    timer = threading.Timer(seconds, action)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
