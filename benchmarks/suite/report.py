"""Results as Markdown tables, and against their targets."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from suite.contenders import CONTENDERS, OURS, RAW, TORCH_SAVE

Results = dict[str, Any]


class Row(NamedTuple):
    figure: str
    value: float
    limit: float
    unit: str = "×"  # noqa: RUF001
    at_least: bool = False

    @property
    def met(self) -> bool:
        return self.value >= self.limit if self.at_least else self.value <= self.limit

    def cells(self) -> list[str]:
        target = f"{'≥' if self.at_least else '≤'} {self.limit:g}{self.unit}"
        return [self.figure, f"{self.value:.3g}{self.unit}", target, "met" if self.met else "missed"]


def table(head: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(head, *rows)]
    lines = [head, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def against_targets(rows: list[Row]) -> str:
    return table(["figure", "measured", "target", ""], [row.cells() for row in rows])


def beside_peers(results: Results, workload: str) -> str:
    columns = [("save", "stall"), ("save", "first"), ("save", "durable"), ("restore", "restore")]
    rows = []
    for name in CONTENDERS:
        found = [(results.get(f"{part}-{workload}", {}).get(name, {}), key) for part, key in columns]
        failed = ["not installed" if each.get("error") == "not installed" else "fails" for each, _ in found]
        cells = [
            f"{each[key]:.3f}" if key in each else word * ("error" in each)
            for (each, key), word in zip(found, failed)
        ]
        rows.append([name, *cells])
    return table([f"{workload}, seconds", "stall", "first stall", "durable", "cold restore"], rows)


def targets(results: Results) -> list[Row]:
    return [row for part, rows in _PARTS.items() if part in results for row in rows(results[part])]


def _memory(name: str, stall: float, restore: float, found: Results) -> Iterator[Row]:
    yield Row(f"steady stall, {name} / bare copy", found["stall"] / found["bare"], stall)
    if overlap := found.get("overlap"):
        yield Row(f"stall with overlap, {name} / bare copy", overlap["stall"] / overlap["bare"], 0.1)
    yield Row(f"first save after prepare, {name} / bare copy", found["first"] / found["bare"], 2)
    ratio = found["restore"]["seconds"] / found["restore"]["bare"]
    yield Row(f"restore from memory in a new process, {name} / bare copy", ratio, restore)
    yield Row(f"trainer's memory beyond the slots, {name}", found["trainer_bytes"] / 1e6, 100, " MB")
    yield Row(f"idle agent's memory beyond the slots, after {name}", found["agent_bytes"] / 1e6, 80, " MB")


def _durable(name: str, found: Results) -> Iterator[Row]:
    if "durable" in found[RAW]:
        ratio = found[OURS]["durable"] / found[RAW]["durable"]
        yield Row(f"call to durable, {name} / (bare copy + raw write)", ratio, 1.2)


def _cold(name: str, found: Results) -> Iterator[Row]:
    ratio = found[OURS]["restore"] / found[TORCH_SAVE]["restore"]
    yield Row(f"restore from a cold disk, {name} / torch.load", ratio, 1)


def _tenfold(what: str, found: Results) -> Iterator[Row]:
    for key in found["small"]:
        yield Row(f"ten times the {what}: {key}", found["large"][key] / found["small"][key], 11)


def _loop(found: Results) -> Iterator[Row]:
    figure = f"a step of {found['step']:.2f} s is slowed by a save with overlap"
    yield Row(figure, 100 * (found["overlap"] - 1), 2, "%")


_PARTS: dict[str, Callable[[Results], Any]] = {
    "memory-large": lambda found: _memory("large", 1.1, 2.5, found),
    "memory-many": lambda found: _memory("many", 1.3, 4, found),
    "save-large": lambda found: _durable("large", found),
    "save-many": lambda found: _durable("many", found),
    "restore-large": lambda found: _cold("large", found),
    "restore-many": lambda found: _cold("many", found),
    "loop": _loop,
    "tenfold-bytes": lambda found: _tenfold("bytes", found),
    "tenfold-tensors": lambda found: _tenfold("tensors", found),
    "agent": lambda found: [Row("agent's start to its first answer", found["start"], 0.5, " s")],
}
