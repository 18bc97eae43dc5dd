"""Results as Markdown tables, and against their targets."""

from typing import NamedTuple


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
