"""`flashckpt report` shows where a run's time went, from the journal in its folder."""

import os
from dataclasses import asdict
from pathlib import Path

from flashckpt.cli import output, timeline
from flashckpt.cli.listing import read_catalog
from flashckpt_proto import goodput
from flashckpt_proto.errors import AbsentError
from flashckpt_proto.formats import journal
from flashckpt_proto.storage import open_folder


def show(path: str, svg: str | None, as_json: bool) -> None:
    run = open_folder(path)
    report = goodput.account(journal.read(run))
    if report.goodput is None:
        read_catalog(path)  # it says what the path is, if it is no run
        raise AbsentError(f"{run.location} has no journal. A run's folder gets one at a job's first save.")
    if svg is not None:
        Path(os.path.expanduser(svg)).write_text(timeline.draw(report), encoding="utf-8")
    if as_json:
        incidents = list(map(asdict, report.incidents))
        head = {"directory": run.location, "goodput": report.goodput, "total_seconds": report.total}
        spans = [span._asdict() for span in report.timeline]
        return output.show_json(
            {**head, "seconds": report.seconds, "incidents": incidents, "timeline": spans}
        )
    count = output.counted(len(report.incidents), "incident")
    rows = [
        [kind.replace("_", " "), f"{seconds:,.1f}", f"{seconds / report.total:.1%}"]
        for kind, seconds in report.seconds.items()
    ]
    output.show(
        output.line(f"Goodput {report.goodput:.1%} over {timeline.duration(report.total)}, with {count}."),
        output.line(),
        *output.table(["TIME IN", ">SECONDS", ">SHARE"], rows),
    )
    if report.incidents:
        header = ["WHEN", ">AT STEP", ">RESUMED", "FROM", ">SECONDS LOST", "CAUSE"]
        output.show(output.line(), *output.table(header, list(map(_row, report.incidents))))


def _row(incident: goodput.Incident) -> list[object]:
    when, lost = output.local_time(incident.time), f"{sum(incident.lost.values()):,.1f}"
    return [when, incident.reached_step, incident.resumed_step, incident.source or None, lost, incident.cause]
