"""Turns results into the Markdown tables of the docs. A table leaves out what was not measured."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from suite import names
from suite.report import table
from suite.results import Results

TIMES = "×"  # noqa: RUF001
_LAYOUTS = {"alone": "alone", "ddp": "DDP", "fsdp2": "FSDP2"}
_Row = tuple[str, Callable[[], str]]  # a label, and its cell, which raises KeyError if it was not measured


def figures(results: Results, part: str, *keys: str) -> Any:
    found = results[part]["figures"]
    for key in keys:
        found = found[key]
    return found


def live_stalls(results: Results) -> str:
    """Returns each contender's stall for the live model, in milliseconds."""
    parts = {f"live-{layout}": title for layout, title in _LAYOUTS.items() if f"live-{layout}" in results}
    contenders = dict.fromkeys(name for part in parts for name in figures(results, part))
    rows = [
        [
            _label(results, name),
            *(_cell(figures(results, part).get(name, {}), "stall", 1000, 1) for part in parts),
        ]
        for name in contenders
    ]
    return table(["*live*, stall in ms", *parts.values()], rows) if rows else ""


def disk_saves(workload: str, results: Results) -> str:
    """Returns each contender's times for one workload on disk, in seconds."""
    if f"disk-{workload}" not in results:
        return ""
    columns = {"stall": "stall", "first": "first stall", "durable": "durable", "restore": "cold restore"}
    rows = [
        [_label(results, name), *(_cell(found, key, 1, 3) for key in columns)]
        for name, found in figures(results, f"disk-{workload}").items()
    ]
    return table([f"*{workload}*, seconds", *columns.values()], rows)


def ratios(results: Results) -> str:
    """Returns the figures that only flashckpt has, each against its yardstick from the same run."""
    return _two_columns("figure", "measured", _ratio_rows(results))


def _ratio_rows(results: Results) -> Iterator[_Row]:
    for workload in ("large", "many"):
        ours = partial(figures, results, f"memory-{workload}", names.OURS)
        yield f"*{workload}*: stall of a MEMORY save / bare copy", partial(_ratio, ours, "stall", "bare")
        overlapped, restored = partial(ours, "overlap"), partial(ours, "restore")
        yield f"*{workload}*: the same with overlap", partial(_ratio, overlapped, "stall", "bare")
        yield f"*{workload}*: first save after `prepare` / bare copy", partial(_ratio, ours, "first", "bare")
        yield (
            f"*{workload}*: restore from memory by a new process / bare copy",
            partial(_ratio, restored, "seconds", "bare"),
        )
        yield f"*{workload}*: trainer's memory beyond the slots", partial(_megabytes, ours, "trainer_bytes")
        yield f"*{workload}*: idle agent's memory beyond the slots", partial(_megabytes, ours, "agent_bytes")
    loop = partial(figures, results, "loop")
    for kind in ("overlap", "blocking"):
        label = (
            f"*large*: cost of {'an overlapped' if kind == 'overlap' else 'a blocking'} save to a step of 1 s"
        )
        yield label, lambda kind=kind: f"{100 * (loop(kind) - 1):.1f}%"
    for what in ("bytes", "tensors"):
        growth = partial(figures, results, f"tenfold-{what}")
        yield (
            f"ten times the {what}: stall, time to durable, restore",
            lambda growth=growth: ", ".join(
                f"{growth('large', key) / growth('small', key):.1f}{TIMES}"
                for key in ("stall", "durable", "restore")
            ),
        )
    yield "agent's start to its first answer", lambda: f"{figures(results, 'agent', 'start'):.2f} s"


def headline(results: Results) -> str:
    """Returns the README's table."""
    memory = partial(figures, results, "memory-large", names.OURS)

    def against(part: str, key: str, yardstick: str) -> str:
        return _times(figures(results, part, names.OURS, key) / figures(results, part, yardstick, key))

    def live(name: str) -> str:
        return f"{1000 * figures(results, 'live-alone', name, 'stall'):.1f} ms"

    rows: list[_Row] = [
        (
            "Stall of a save",
            lambda: (
                f"{_ratio(memory, 'stall', 'bare')} a bare copy; "
                f"{_ratio(partial(memory, 'overlap'), 'stall', 'bare')} with `overlap=True`"
            ),
        ),
        (
            "Stall for a small model of 1,200 tensors",
            lambda: f"{live(names.OURS)}; {live(names.with_overlap(names.OURS))} with `overlap=True`",
        ),
        (
            "Call to durable on disk",
            lambda: f"{against('disk-large', 'durable', names.RAW)} a bare copy and a raw write",
        ),
        (
            "Verified restore",
            lambda: (
                f"{_ratio(partial(memory, 'restore'), 'seconds', 'bare')} a bare copy from memory; "
                f"{against('disk-large', 'restore', names.TORCH_SAVE)} `torch.load`'s time from a cold disk"
            ),
        ),
    ]
    return _two_columns("", "flashckpt", iter(rows))


def replication(results: Results) -> str:
    """Returns replication against raw TCP, and the stall with and without it."""
    if "replication" not in results:
        return ""
    found = figures(results, "replication")

    def row(label: str, without: float, with_replicas: float, change: str) -> list[str]:
        return [label, f"{1000 * without:.0f} ms", f"{1000 * with_replicas:.0f} ms", change]

    tcp, ours, plain, stall = (
        found[key] for key in ("tcp", "wait replicated", "stall plain", "stall replicated")
    )
    rows = [
        row("both nodes' bytes, against raw TCP", tcp, ours, f"{tcp / ours:.0%} of its rate"),
        row("stall, against `replicas=0`", plain, stall, f"{stall / plain - 1:+.0%}"),
    ]
    idle, checksums = found["idle replicated"] / ours, 1000 * found["checksums"]
    profile = f"Meanwhile the cores are {idle:.0%} idle, and each spends {checksums:.0f} ms on checksums."
    return f"{table(['', 'yardstick', '`replicas=1`', ''], rows)}\n\n{profile}"


def machine(results: Results) -> str:
    return "\n".join(
        f"The machine: {name}." for name in sorted({part["machine"] for part in results.values()})
    )


TABLES: dict[str, Callable[[Results], str]] = {
    "live": live_stalls,
    "large": partial(disk_saves, "large"),
    "many": partial(disk_saves, "many"),
    "ratios": ratios,
    "replication": replication,
    "machine": machine,
    "headline": headline,
}


def _two_columns(first: str, second: str, rows: Iterator[_Row]) -> str:
    measured = []
    for label, cell in rows:
        with suppress(KeyError):
            measured.append([label, cell()])
    return table([first, second], measured) if measured else ""


def _label(results: Results, name: str) -> str:
    commits = {part["settings"].get("baseline") for part in results.values()} - {None}
    return name.replace(names.BASELINE, f"{names.OURS} at {', '.join(sorted(commits))}")


def _cell(found: dict[str, Any], key: str, factor: float, decimals: int) -> str:
    if "error" in found:
        return names.NOT_INSTALLED if found["error"] == names.NOT_INSTALLED else "fails"
    return f"{factor * found[key]:.{decimals}f}" if key in found else ""


def _ratio(source: Callable[..., Any], key: str, yardstick: str) -> str:
    return _times(source(key) / source(yardstick))


def _times(ratio: float) -> str:
    return f"{ratio:.2f}{TIMES}"


def _megabytes(source: Callable[..., Any], key: str) -> str:
    return f"{source(key) / 1e6:.0f} MB"
