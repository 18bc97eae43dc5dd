"""`flashckpt doctor`: whether this machine suits flashckpt, and what to change where it does not.

machine    settings, limits and what the folder allows
measure    copying, pinning and the disk, tried out
"""

from collections.abc import Callable, Iterator

from flashckpt.cli import output
from flashckpt.cli.doctor import machine, measure
from flashckpt.cli.doctor.finding import Finding
from flashckpt.cli.output import Exit
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.storage import open_folder


def report(directory: str | None, state_bytes: int | None, quick: bool, as_json: bool) -> Exit:
    findings = {name: _run(check) for name, check in _checks(directory, state_bytes, quick)}
    sound = all(finding.state != "problem" for finding in findings.values())
    if as_json:
        checks = [{"name": name, **vars(finding)} for name, finding in findings.items()]
        output.show_json({"ok": sound, "checks": checks})
    else:
        rows: list[list[object]] = []
        for name, finding in findings.items():
            rows.append([name, finding.state, finding.detail])
            rows += [["", "", f"Fix: {finding.fix}"]] if finding.fix else []
        output.show(*output.table(["CHECK", "STATE", "FINDING"], rows))
    return Exit.OK if sound else Exit.FAILED


def _checks(
    directory: str | None, state_bytes: int | None, quick: bool
) -> Iterator[tuple[str, Callable[[], Finding]]]:
    folder = None if directory is None else open_folder(directory)
    yield "runtime", machine.runtime_folder
    yield "agent", lambda: machine.agent(state_bytes)
    yield "shm", lambda: machine.shared_memory(state_bytes)
    yield "memory", lambda: machine.memory(state_bytes)
    yield "huge-pages", machine.huge_pages
    yield "remove-ipc", machine.remove_ipc
    if folder:
        yield "folder", lambda: machine.checkpoint_folder(folder, state_bytes)
    if not quick:
        yield "copy", measure.copy_rate
        if folder:
            yield "disk", lambda: measure.disk_rate(folder)
        yield "pinning", measure.pinning


def _run(check: Callable[[], Finding]) -> Finding:
    """Runs one check. Its failure becomes a finding, and does not keep the others from running."""
    try:
        return check()
    except (CheckpointError, OSError) as error:
        return Finding("problem", str(error))
