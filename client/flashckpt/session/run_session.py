"""Joins one rank to a run: the folder's id, the attempt, the lease, and the agent."""

import fcntl
import os
import secrets
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from flashckpt import user_warnings
from flashckpt.session import job_terms, peer_setup, restorable
from flashckpt.session.agent_client import AgentClient
from flashckpt.session.claim import claim_late, claim_run, run_id
from flashckpt.session.group import JOINING, Group, Result, poll_storage
from flashckpt_proto import runtime
from flashckpt_proto.catalog import newest_manifest
from flashckpt_proto.errors import CheckpointError, UsageError
from flashckpt_proto.findings import UNSCANNED, Finding
from flashckpt_proto.formats import folder as formats
from flashckpt_proto.formats.manifest import FROZEN_VERSION, Manifest
from flashckpt_proto.helper_threads import shielded, within
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId, run_key
from flashckpt_proto.storage import Folder
from flashckpt_proto.storage.local import LocalFolder
from flashckpt_proto.storage.objects import ObjectFolder


class RunSession:
    """One rank's membership of a run, from `Checkpointer(...)` until it leaves. Making one is collective."""

    def __init__(self, folder: Folder, policy: pb.Run, group: Group, replicas: int = 0) -> None:
        self.folder = folder
        self.group = group
        self.agent = AgentClient(policy.timeout, self._open)
        self.trainer = pb.Trainer(run=policy, token=secrets.token_hex(12), rank=group.rank)
        self.read_only = ""  # why, if the folder cannot be written
        self.node_of: list[int] = []  # by rank
        self.addresses: list[str] = []  # of the nodes' peer ports, with replicas
        self.last_sequence = 0  # the number of this attempt's newest save; 0 before the first
        self.newest_seen: pb.SaveId | None = None  # the newest save when this attempt last restored
        self.withheld: pb.Seal | None = None  # the newest save here that another agent did not hand over
        self.baseline: tuple[int, ...] | None = None  # of the run's newest save, as `Finding.tolerated`
        self.has_current_agents = False  # all of the job's agents know frozen weights and attached files
        self._replicas, self._is_claimed = replicas, False
        self._leases: list[BinaryIO] = []
        self._lease_lock, self._has_left = threading.Lock(), False
        try:
            self._join()
        except BaseException as error:
            group.stop_waiting(error, group.phase)
            self.leave()
            if isinstance(error, OSError) and not isinstance(error, CheckpointError):
                raise CheckpointError(f"Cannot join the run in {folder.location}: {error}.") from error
            raise

    @property
    def timeout(self) -> float:
        return self.trainer.run.timeout

    def with_deadline(self, work: Callable[[Folder], Result]) -> Result:
        """Returns `work` of the run's folder, or raises DeadlineError if its storage hangs."""
        return within(self.timeout, self.folder.location, partial(work, self.folder))

    def check_may_save(self) -> None:
        """Raises unless this job may write the run. It is collective only after a start on a full disk."""
        if self.read_only:
            raise CheckpointError(f"Cannot save to {self.folder.location}: {self.read_only}.")
        if not self._is_claimed:
            claim = partial(self.with_deadline, partial(claim_late, attempt=self.trainer.attempt))
            self.group.in_own_phase(
                lambda: self.group.agree("save_checkpoint()", lambda: None, lambda _: claim())
            )
            self._is_claimed = True

    def offer(self, *, hold: bool, with_findings: bool = False) -> pb.OfferReply:
        """Returns the run's sealed slots on this node.

        With `hold`, they stay pinned until they are released.
        """
        reader = self.trainer.token if hold else ""
        return self.agent.offer(
            pb.OfferRequest(run_key=self.reference.run_key, reader=reader, wants_findings=with_findings)
        )

    def leave(self) -> None:
        """Gives up the lease. Unless Close came first, the agent takes that for a crash, and rescues."""
        shielded(self._leave)

    def _leave(self) -> None:
        self.agent.close()
        with self._lease_lock:
            self._has_left = True
            for lease in self._leases:
                lease.close()

    def _join(self) -> None:
        """Agrees with the other ranks on the run and the attempt, and registers with the agent."""
        trainer = self.trainer
        trainer.run.id = self.group.agree(JOINING, lambda: None, lambda _: self.with_deadline(run_id))
        self.reference = pb.TrainerRef(run_key=run_key(trainer.run), token=trainer.token)
        terms = self.group.agree(
            JOINING, self._report_node, lambda reports: self.with_deadline(lambda _: self._terms(reports))
        )
        self.node_of, self.read_only, trainer.attempt = terms["nodes"], terms["read_only"], terms["attempt"]
        if trainer.attempt and isinstance(self.folder, ObjectFolder):  # a mere reader's must not replace them
            trainer.access = self.folder.store.access
        here, self.has_current_agents = self.node_of[trainer.rank], terms["format_version"] >= FROZEN_VERSION
        trainer.node_ranks.extend(rank for rank, node in enumerate(self.node_of) if node == here)
        trainer.whole.extend(_messages(terms["whole"]))
        trainer.partial.extend(_messages(terms["partial"]))
        for save, (health, key) in zip(trainer.whole, terms["health"]):
            trainer.verdicts.add(save=save, finding=pb.Finding(health=health, key=key))
        for name, save in terms["newest"].items():
            getattr(trainer, name).CopyFrom(SaveId(*save).message())
        self._is_claimed, self.baseline = terms["is_claimed"], Finding.from_json(terms["finding"]).tolerated
        self.group.agree(JOINING, self._enter)
        if trainer.attempt and not trainer.rank:
            for warning in filter(None, [terms["warning"], job_terms.slurm_warning(trainer.run)]):
                user_warnings.warn(warning)
        if self._replicas and not self.read_only:
            self.addresses = peer_setup.connect_peers(
                trainer, self.folder, self.group, self.node_of, self._replicas, self._open
            )

    def _report_node(self) -> dict[str, Any]:
        """Returns what this node's agent holds of the run, for rank 0."""
        offer = self.offer(hold=False, with_findings=True)
        self.withheld = offer.withheld if offer.HasField("withheld") else None
        node = f"{offer.node} {self.folder.location}"
        held = [[*SaveId.of(slot.seal), slot.seal.rank] for slot in offer.slots]
        return {
            "node": node,
            "attempt": offer.attempt,
            "format_version": offer.format_version,
            "slots": restorable.report(offer.slots),
            "replicas": self._replicas,
            "copies": held if self._replicas or any(slot.seal.replicas for slot in offer.slots) else [],
        }

    def _terms(self, reports: list[dict[str, Any]]) -> dict[str, Any]:
        """Claims the next attempt, and returns it with what all nodes hold. Only rank 0 runs this."""
        if len(asked := sorted({report["replicas"] for report in reports})) > 1:
            raise UsageError(f"All ranks must ask for the same replicas, and they ask for {asked}.")
        numbers: dict[str, int] = {}
        held = restorable.in_memory(report["slots"] for report in reports)
        terms = {
            "nodes": [numbers.setdefault(report["node"], len(numbers)) for report in reports],
            "format_version": min(report["format_version"] for report in reports),
            "whole": [save.id for save in held if save.complete],
            "health": [save.finding[:2] for save in held if save.complete],
            "partial": [save.id for save in held if not save.complete],
            "newest": peer_setup.fallback_saves(
                {save.id: save.world_size for save in held if save.whole},
                {report["node"]: report["copies"] for report in reports}.values(),
            ),
        }
        claim = claim_run(self.folder, self.trainer.run.id, max(report["attempt"] for report in reports))
        newest: restorable.Candidate | Manifest | None
        newest = max((save for save in held if save.whole), key=lambda save: save.id, default=None)
        if newest is None and claim.attempt > 1:
            with suppress(OSError, CheckpointError):  # a restore reports that
                newest = newest_manifest(self.folder)
        return terms | claim._asdict() | {"finding": newest.finding if newest else UNSCANNED}

    def _enter(self) -> None:
        """Waits until this node sees the attempt in the folder, and then registers with the agent."""

        def visible(folder: Folder) -> bool:
            ours = self.trainer.run.id in formats.run_ids(folder)
            return ours and (not self._is_claimed or self.trainer.attempt in formats.attempts(folder))

        if self.trainer.attempt and not poll_storage(partial(self.with_deadline, visible), self.timeout):
            raise UsageError(
                f"{self.folder.location} is not the folder that rank 0 sees. All ranks must name the same "
                "one, on storage that all nodes share. For a run of one rank alone, pass "
                "process_group=flashckpt.LOCAL."
            )
        if isinstance(self.folder, LocalFolder):
            own, parent = self.with_deadline(lambda run: (os.stat(run.location), os.stat(run.path(".."))))
            self.trainer.run.device, self.trainer.run.parent_inode = own.st_dev, parent.st_ino
            self.with_deadline(partial(job_terms.add_umask, self.trainer.run))
        job_terms.add_resources(self.trainer)
        self._open()

    def _open(self) -> str:
        """Takes the lease and sends the trainer's terms to the agent.

        Returns the peer port's address, if any.
        """
        shielded(
            partial(self._write_lease, self.agent.runtime_dir / f"{self.trainer.token}{runtime.LEASE_SUFFIX}")
        )
        return self.agent.open_trainer(self.trainer).peer_address

    def _write_lease(self, path: Path) -> None:
        with self._lease_lock:
            if self._has_left:
                return
            if path.exists():  # the terms only grow
                os.pwrite(self._leases[-1].fileno(), self.trainer.SerializeToString(), 0)
            while not path.exists():
                os.close(runtime.open_private(self.agent.runtime_dir))
                draft = path.with_suffix(runtime.LEASE_DRAFT_SUFFIX)  # a lease is never unlocked or empty
                self._leases.append(lease := draft.open("wb", buffering=0))
                os.fchmod(lease.fileno(), 0o600)  # it may come to hold the peers' key
                fcntl.lockf(lease, fcntl.LOCK_EX)
                lease.write(self.trainer.SerializeToString())
                with suppress(FileNotFoundError):  # this process was stopped, and the agent swept the draft
                    draft.rename(path)


def _messages(saves: Iterable[tuple[int, int]]) -> list[pb.SaveId]:
    return [SaveId(*save).message() for save in saves]
