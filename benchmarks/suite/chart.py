"""Draws the comparison with the peers as an SVG of bar charts."""

from typing import Any
from xml.sax.saxutils import escape

from suite.names import BARE, OURS, PEERS, RAW, with_overlap

_PANELS = [
    ("Stall of a save, large", "disk-large", "stall"),
    ("Stall of a save, live", "live-alone", "stall"),
    ("Call to durable, large", "disk-large", "durable"),
    ("Restore from a cold disk, large", "disk-large", "restore"),
]
_WIDTH, _HEIGHT, _LABEL, _BAR, _ROW = 420, 215, 150, 195, 21


def draw(results: dict[str, Any]) -> str:
    shapes = []
    for number, (title, part, key) in enumerate(_PANELS):
        figures = results.get(part, {}).get("figures", {})
        bars = {
            name: figures.get(name, {}).get(key) for name in (BARE, RAW, OURS, with_overlap(OURS), *PEERS)
        }
        if (part, key) == ("disk-large", "stall") and "memory-large" in results:
            bars[with_overlap(OURS)] = results["memory-large"]["figures"][OURS]["overlap"]["stall"]
        found = sorted((seconds, name) for name, seconds in bars.items() if seconds)
        shapes.append(f'<g transform="translate({number % 2 * _WIDTH} {number // 2 * _HEIGHT})">')
        shapes.append(f'<text x="12" y="24" font-weight="bold">{escape(title)}</text>')
        for row, (seconds, name) in enumerate(found):
            label = BARE if name == RAW and key == "stall" else name
            shapes += _bar(36 + row * _ROW, label, seconds, max(1, _BAR * seconds / found[-1][0]))
        shapes.append("</g>")
    size = f'width="{2 * _WIDTH}" height="{2 * _HEIGHT}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#222">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def _bar(top: int, name: str, seconds: float, length: float) -> list[str]:
    colour = "#d9541e" if name.startswith(OURS) else "#333" if name.startswith("bare") else "#a8b0b8"
    return [
        f'<text x="{_LABEL - 6}" y="{top + 13}" text-anchor="end">{escape(name)}</text>',
        f'<rect x="{_LABEL}" y="{top}" width="{length:.1f}" height="16" fill="{colour}"/>',
        f'<text x="{_LABEL + length + 5:.1f}" y="{top + 13}">{seconds * 1000:,.0f} ms</text>',
    ]
