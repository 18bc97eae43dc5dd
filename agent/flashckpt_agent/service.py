"""The service answers the gRPC calls. agent.proto says what each is for."""

import functools
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import grpc

from flashckpt_agent.disk.commit import check_run
from flashckpt_agent.memory import reservations
from flashckpt_agent.node import Node
from flashckpt_agent.retirement import dead_runs, retire
from flashckpt_agent.run import Run
from flashckpt_proto.errors import CheckpointError, DeadlineError, NoSpaceError, UnavailableError, UsageError
from flashckpt_proto.findings import Finding
from flashckpt_proto.formats.manifest import FROZEN_VERSION
from flashckpt_proto.helper_threads import within
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.rpc.agent_pb2_grpc import AgentServicer
from flashckpt_proto.runtime import ERROR_KIND
from flashckpt_proto.saves import SaveId, run_key

Request = TypeVar("Request")
Reply = TypeVar("Reply")
_MESSAGE_CHARACTERS = 1500  # gRPC drops a status that is larger than 8 KiB when percent-encoded


class _UnknownTrainerError(Exception):
    """The agent does not know the caller, as after a restart. The client then calls Open again."""


def _rpc(method: Callable[["Service", Request], Reply]) -> Callable[..., Any]:
    """Makes a gRPC handler of a method. Its errors reach the client with their type and their text."""

    @functools.wraps(method)
    def serve(self: "Service", request: Request, context: grpc.ServicerContext) -> Reply:
        try:
            return method(self, request)
        except _UnknownTrainerError:
            context.abort(grpc.StatusCode.NOT_FOUND, "The agent does not know this trainer.")
        except (CheckpointError, OSError) as error:
            context.set_trailing_metadata(((ERROR_KIND, type(error).__name__),))
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error)[:_MESSAGE_CHARACTERS])
        finally:
            self.last_call = time.monotonic()

    return serve


class Service(AgentServicer):
    """Turns each call into changes of a run, under the node's lock."""

    def __init__(self, node: Node) -> None:
        self.last_call = time.monotonic()
        self._node = node

    @_rpc
    def Status(self, request: pb.StatusRequest) -> pb.StatusReply:
        store = self._node.store
        budget = min(store.budget.total(), max(store.default_job_limit or sys.maxsize, store.budget.used))
        with self._node.lock:
            runs = [run.status() for run in self._node.runs.values() if run.trainers or run.ledger.slots]
        return pb.StatusReply(
            pid=os.getpid(), shm_dir=str(store.folder), used=store.budget.used, budget=budget, runs=runs
        )

    @_rpc
    def Open(self, request: pb.Trainer) -> pb.OpenReply:
        folder = self._node.object_stores.folder(request.run, request.access)
        if request.attempt:
            try:
                within(request.run.timeout, folder.location, lambda: check_run(folder, request.run.id))
            except DeadlineError:
                raise
            except OSError as error:
                raise UsageError(f"The agent cannot read {folder.location}: {error.strerror}.") from error
        with self._node.holding(run_key(request.run), for_open=True):
            return pb.OpenReply(peer_address=self._node.join(request))

    @_rpc
    def Warm(self, request: pb.WarmRequest) -> pb.WarmReply:
        with self._node.lock:
            run, trainer = self._trainer(request.trainer)
            run.slots.near_cpus[trainer.rank] = list(request.near_cpus)
            return pb.WarmReply(slots=reservations.preallocate(run.slots, trainer, request.capacity))

    @_rpc
    def Reserve(self, request: pb.ReserveRequest) -> pb.SlotFile:
        try:
            return self._reserve_and_reclaim(request)
        except CheckpointError as error:
            with self._node.lock, suppress(_UnknownTrainerError):
                run, trainer = self._trainer(request.trainer)
                run.note_failure(SaveId(trainer.attempt, request.sequence), str(error))
            raise

    @_rpc
    def Seal(self, request: pb.SealRequest) -> pb.Progress:
        with self._node.lock:
            run, trainer = self._trainer(request.trainer)
            if slot := run.slots.seal(trainer, request):
                self._node.checksum(run, slot)
                self._node.counters.stalls.add(request.stall)
            run.wake()
            progress = run.progress(SaveId.of(request.seal))
            run.note_failure(SaveId.of(request.seal), progress.error)
            if request.seal.HasField("review"):
                progress.news.CopyFrom(run.ledger.news(trainer))
            return progress

    @_rpc
    def Confirm(self, request: pb.ConfirmRequest) -> pb.Empty:
        with self._node.lock:
            run = self._run(request.run_key)
            if request.of_replicas:
                run.ledger.decide(SaveId.of(request.save), request.error)
            elif request.error:
                run.ledger.fail(SaveId.of(request.save), request.error)
                run.note_failure(SaveId.of(request.save), request.error)
            else:
                run.ledger.confirm(SaveId.of(request.save))
            run.publish()
        return pb.Empty()

    @_rpc
    def Persist(self, request: pb.PersistRequest) -> pb.Empty:
        with self._node.lock:
            run, trainer = self._trainer(request.trainer)
            if not run.persist(trainer, SaveId.of(request.save)):
                raise UnavailableError(f"The newest save of {run.policy.directory} is no longer in memory.")
        return pb.Empty()

    @_rpc
    def Promote(self, request: pb.PersistRequest) -> pb.Empty:
        with self._node.lock:
            run, _ = self._trainer(request.trainer)
            if not run.promote(SaveId.of(request.save)):
                raise UnavailableError(f"That save of {run.policy.directory} is not in this node's memory.")
        return pb.Empty()

    @_rpc
    def Judge(self, request: pb.JudgeRequest) -> pb.Empty:
        with self._node.lock:
            run, verdict = self._run(request.run_key), request.verdict
            run.ledger.judge(SaveId.of(verdict.save), Finding.of(verdict.finding), to_disk=verdict.to_disk)
            run.publish()
        return pb.Empty()

    @_rpc
    def GetNews(self, request: pb.NewsRequest) -> pb.News:
        with self._node.lock:
            run, trainer = self._trainer(request.trainer)
            return run.news(
                trainer, until_written=request.until_written, until_assembled=request.until_assembled
            )

    @_rpc
    def Watch(self, request: pb.WatchRequest) -> pb.WatchReply:
        with self._node.lock:
            run = self._run(request.run_key)
            run.slots.changed.wait_for(lambda: run.slots.version != request.version, min(request.wait, 60))
            saves = [run.progress(SaveId.of(save)) for save in request.saves]
            return pb.WatchReply(version=run.slots.version, saves=saves)

    @_rpc
    def Offer(self, request: pb.OfferRequest) -> pb.OfferReply:
        with self._node.holding(request.run_key):
            if request.reader:
                self._trainer(pb.TrainerRef(run_key=request.run_key, token=request.reader))
            attempt, slots = 0, []
            if run := self._node.runs.get(request.run_key):
                attempt = max([run.ledger.attempt, *(trainer.attempt for trainer in run.trainers.values())])
                slots = run.slots.offer(request.reader, with_findings=request.wants_findings)
                if request.reader:  # its restore may find damage
                    run.persister.frozen_files.distrust()
            withheld = self._node.withheld(request.run_key)
            return pb.OfferReply(
                node=self._node.token,
                attempt=attempt,
                slots=slots,
                withheld=withheld,
                format_version=FROZEN_VERSION,
            )

    @_rpc
    def Release(self, request: pb.TrainerRef) -> pb.Empty:
        with self._node.lock:
            self._run(request.run_key).slots.release(request.token)
        return pb.Empty()

    @_rpc
    def Restored(self, request: pb.RestoredRequest) -> pb.Empty:
        with self._node.lock:
            if request.source in self._node.counters.restores:
                self._node.counters.restores[request.source] += 1
        return pb.Empty()

    @_rpc
    def Flush(self, request: pb.FlushRequest) -> pb.Empty:
        deadline = time.monotonic() + request.timeout
        with self._node.lock:
            runs = [
                run
                for key, run in self._node.runs.items()
                if key == request.run_key or (request.job and request.job in run.jobs)
            ]
            for run in runs:
                run.rescue()
            failures = []
            for run in runs:  # all of them, also after one has failed
                try:
                    run.flush(deadline, leaving=bool(request.job))
                except CheckpointError as error:
                    failures.append(error)
        if failures:
            raise failures[0]
        return pb.Empty()

    @_rpc
    def Close(self, request: pb.TrainerRef) -> pb.Empty:
        with self._node.lock:
            run = self._node.runs.get(request.run_key)
            if run is None or (trainer := run.trainers.get(request.token)) is None:
                return pb.Empty()
            job_has_ended = run.leave(trainer.token, clean=True)
        if job_has_ended:
            if failure := retire(run):
                raise failure
            self._node.free_leftovers()
        return pb.Empty()

    def _reserve_and_reclaim(self, request: pb.ReserveRequest) -> pb.SlotFile:
        """Reserves a slot. If memory is short, it frees what it can, and else names what a user could."""
        with self._node.lock:
            deadline = time.monotonic() + self._trainer(request.trainer)[1].run.timeout
        is_worth_a_try = True
        while is_worth_a_try:
            with suppress(NoSpaceError):
                return self._reserve(request)
            is_worth_a_try = self._node.reclaim(deadline - time.monotonic())
        try:
            return self._reserve(request)  # another rank's call may have freed some
        except NoSpaceError as error:
            with self._node.lock:
                live = [key for key, run in self._node.runs.items() if run.trainers]
            raise NoSpaceError(f"{error}{dead_runs(self._node.store.folder, live)}") from None

    def _reserve(self, request: pb.ReserveRequest) -> pb.SlotFile:
        with self._node.lock:
            run, trainer = self._trainer(request.trainer)
            run.slots.near_cpus[trainer.rank] = list(request.near_cpus)
            try:
                return reservations.reserve(run.slots, trainer, request)
            finally:
                if trainer.token not in run.trainers:  # it died while it waited
                    run.ledger.depart(trainer.attempt, trainer.rank)

    def _run(self, key: str) -> Run:
        if key not in self._node.runs:
            raise _UnknownTrainerError
        return self._node.runs[key]

    def _trainer(self, reference: pb.TrainerRef) -> tuple[Run, pb.Trainer]:
        run = self._run(reference.run_key)
        if reference.token not in run.trainers:
            raise _UnknownTrainerError
        return run, run.trainers[reference.token]
