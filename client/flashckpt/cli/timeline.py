"""Draws a report's timeline as an SVG picture, with one lane for each kind of time."""

from html import escape

from flashckpt.cli import output
from flashckpt_proto import goodput

_LEFT, _WIDTH, _TOP, _LANE = 170, 760, 52, 24
_LANES = {
    goodput.TRAINING: "#2e8b57",
    goodput.DETECTION: "#c0392b",
    goodput.RESTART: "#e08a00",
    goodput.RESTORE: "#2a6fbb",
    goodput.REPEATED: "#7d4fa3",
}
_TICKS = 5


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def draw(report: goodput.Report) -> str:
    start = min(span.start for span in report.timeline)
    length = max(span.end for span in report.timeline) - start
    bottom = _TOP + _LANE * len(_LANES)

    def x(time: float) -> float:
        return round(_LEFT + _WIDTH * (time - start) / length, 1)

    stalls = report.seconds[goodput.STALLS] / report.total
    incidents = output.counted(len(report.incidents), "incident")
    title = f"Goodput {report.goodput:.1%}, with {incidents} and {stalls:.1%} in stalls"
    parts = [f'<text x="10" y="22" font-size="15" font-weight="bold">{title}</text>']
    for lane, (kind, colour) in enumerate(_LANES.items()):
        y, share = _TOP + _LANE * lane, report.seconds[kind] / report.total
        parts.append(f'<text x="10" y="{y + 14}">{kind.replace("_", " ")} {share:.1%}</text>')
        parts.append(f'<rect x="{_LEFT}" y="{y}" width="{_WIDTH}" height="18" fill="#f2f2f2"/>')
        for span in (span for span in report.timeline if span.kind == kind):
            width = max(x(span.end) - x(span.start), 1)
            parts.append(
                f'<rect x="{x(span.start)}" y="{y}" width="{width:.1f}" height="18" fill="{colour}"/>'
            )
    for incident in report.incidents:
        cause = escape(output.printable(incident.cause))
        parts.append(f'<circle cx="{x(incident.time)}" cy="{_TOP - 9}" r="4"><title>{cause}</title></circle>')
    for offset in (length * tick / _TICKS for tick in range(_TICKS + 1)):
        parts.append(
            f'<text x="{x(start + offset)}" y="{bottom + 12}" text-anchor="middle">{duration(offset)}</text>'
        )
    size = f'viewBox="0 0 {_LEFT + _WIDTH + 40} {bottom + 24}" font-family="sans-serif" font-size="12"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size}>\n<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([head, *parts, "</svg>\n"])
