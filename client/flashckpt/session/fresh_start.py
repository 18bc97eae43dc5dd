"""Warns when a restore finds nothing although there are signs of earlier saves."""

import os
from collections.abc import Iterator
from contextlib import suppress

from flashckpt import user_warnings
from flashckpt.session import restorable
from flashckpt.session.run_session import RunSession
from flashckpt_proto.errors import CheckpointError, some_of
from flashckpt_proto.formats.folder import run_ids
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import NO_SAVE, SaveId
from flashckpt_proto.storage import Folder
from flashckpt_proto.storage.local import LocalFolder


def warn_of_earlier_saves(session: RunSession) -> None:
    """Rank 0 looks into the run's folder, and the first rank of each node asks its agent."""
    signs = []
    if session.group.rank == 0:
        signs += session.with_deadline(lambda run: list(_signs_on_disk(run)))
    if session.group.rank == session.trainer.node_ranks[0]:
        with suppress(CheckpointError):
            signs += _signs_in_memory(session, session.agent.status() or pb.StatusReply())
    for sign in signs:
        user_warnings.warn(
            f"{session.folder.location} has no save of its own, so this is a fresh start, but {sign}"
        )
    warn_of_withheld_save(session, NO_SAVE)


def warn_of_withheld_save(session: RunSession, restored: SaveId) -> None:
    """Warns if an agent in another container has a newer save than `restored`, and did not hand it over."""
    if (seal := session.withheld) and SaveId.of(seal) > restored:
        user_warnings.warn(
            f"Step {seal.step} of {session.folder.location} was passed over: it is in the memory of another "
            "agent on this node, which did not hand it over. To resume from it, end that agent and start "
            "again."
        )


def _signs_on_disk(run: Folder) -> Iterator[str]:
    if inner := restorable.inner_runs(run):
        yield f"there are other runs in it: {some_of(inner)}. To resume one, name its folder instead."
    if strays := restorable.strays(run):
        yield f"there are checkpoints in it: {some_of(strays)}. To resume from one, pass its name as folder=."
    if "latest" in run.list() and (engines := restorable.children_where(run, _holds_deepspeed_files)):
        yield f"DeepSpeed has saved {some_of(engines)} in it. To resume that, call its `load_checkpoint`."


def _holds_deepspeed_files(folder: Folder) -> bool:
    return any(name.endswith("_model_states.pt") for name in folder.list())


def _signs_in_memory(session: RunSession, status: pb.StatusReply) -> Iterator[str]:
    """Yields a sign for each other run that had this path, unless its folder was simply deleted."""
    own = session.trainer.run
    for run in status.runs:
        steps = [slot.step for slot in run.slots if slot.HasField("step")]
        if not steps or run.directory != own.directory or run.policy.id in ("", own.id):
            continue
        held = f"this node's memory holds step {max(steps)} of another run that had this path"
        if (run.policy.device, run.policy.parent_inode) != (own.device, own.parent_inode):
            yield f"{held}, on other storage. If a share is not mounted, stop the job and mount it."
        elif own.device and (moved := _moved_to(session, run.policy.id)):
            yield f"{held}, which is now {moved}."


def _moved_to(session: RunSession, run_id: str) -> str | None:
    def search(run: Folder) -> list[str]:
        parent = LocalFolder(os.path.dirname(run.location))
        return list(
            map(parent.path, restorable.children_where(parent, lambda other: run_id in run_ids(other)))
        )

    return next(iter(session.with_deadline(search)), None)
