"""`flashckpt status`: what this node's agent holds."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from flashckpt.cli import free, output
from flashckpt.cli.output import Exit, counted
from flashckpt.session.agent_client import AgentClient
from flashckpt_proto.errors import DeadlineError
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.runtime import runtime_dir
from flashckpt_proto.sizes import show_size


def report(as_json: bool) -> Exit:
    reply = AgentClient().status()
    if as_json:
        output.show_json(_document(reply))
    else:
        output.show(*_lines(reply), *free.hint())
    return Exit.ABSENT if reply is None else Exit.OK


def watch(interval: float, as_json: bool) -> Exit:
    """Redraws on a terminal. Anywhere else it appends a report whenever something has changed."""
    console = Console()
    with suppress(KeyboardInterrupt):
        if console.is_terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                for reply in _changes(interval):
                    live.update(Group(*_lines(reply)), refresh=True)
        for reply in _changes(interval):
            if as_json:
                output.show_json(_document(reply), indent=None)
            else:
                output.show(output.line(output.local_time(time.time())), *_lines(reply), output.line())
    return Exit.OK


def _changes(interval: float) -> Iterator[pb.StatusReply | None]:
    link = AgentClient()
    yield (shown := link.status())
    while True:
        time.sleep(interval)
        try:
            if (reply := link.status()) != shown:
                yield (shown := reply)
        except DeadlineError as error:  # it may come back
            output.complain(error)


def _step(run: pb.RunStatus, field: Literal["memory_step", "peer_step", "disk_step"]) -> int | None:
    return getattr(run, field) if run.HasField(field) else None


def _document(reply: pb.StatusReply | None) -> dict[str, object]:
    """Returns the status as JSON. Protobuf's own would turn 64-bit numbers into strings, and drop zeros."""
    head = {"running": reply is not None, "runtime_dir": str(runtime_dir())}
    if reply is None:
        return {**head, "pid": None, "runs": []}
    memory = {"shm_dir": reply.shm_dir, "used": reply.used, "budget": reply.budget}
    return {**head, "pid": reply.pid, **memory, "runs": [_run_document(run) for run in reply.runs]}


def _run_document(run: pb.RunStatus) -> dict[str, object]:
    """Returns one run's part of the JSON."""
    slots = [
        {
            "rank": s.rank,
            "capacity": s.capacity,
            "state": s.state,
            "step": s.step if s.HasField("step") else None,
        }
        for s in run.slots
    ]
    return {
        "directory": run.directory,
        "trainers": run.trainers,
        "memory_step": _step(run, "memory_step"),
        "peer_step": _step(run, "peer_step"),
        "disk_step": _step(run, "disk_step"),
        "pending_steps": list(run.pending_steps),
        "slots": slots,
        "peer_problems": list(run.peer_problems),
        "last_error": run.last_error or None,
    }


def _lines(reply: pb.StatusReply | None) -> list[Text]:
    if reply is None:
        return [output.line(f"No agent is running in {runtime_dir()}. One starts when a job needs it.")]
    memory = f"{show_size(reply.used)} of {show_size(reply.budget)} used in {reply.shm_dir}"
    lines = [output.line(f"Agent {reply.pid}: {counted(len(reply.runs), 'run')}, {memory}")]
    if reply.runs:
        header = ["RUN", ">TRAINERS", ">IN MEMORY", ">ON PEERS", ">ON DISK", "WRITING", ">SIZE", "SLOTS"]
        lines += [output.line(), *output.table(header, [_row(run) for run in reply.runs])]
    for run in reply.runs:
        lines += [output.line(f"{run.directory}: {problem}", "yellow") for problem in run.peer_problems]
        if run.last_error:
            lines.append(output.line(f"{run.directory}: last error: {run.last_error}", "red"))
    return lines


def _row(run: pb.RunStatus) -> list[object]:
    states = Counter(slot.state for slot in run.slots)
    return [
        run.directory,
        run.trainers,
        _step(run, "memory_step"),
        _step(run, "peer_step"),
        _step(run, "disk_step"),
        ",".join(map(str, run.pending_steps)) or None,
        show_size(sum(slot.capacity for slot in run.slots)),
        ", ".join(f"{count} {state}" for state, count in sorted(states.items())) or None,
    ]
