"""How commands answer: exit codes, tables for people, JSON for scripts, progress on a terminal."""

import enum
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

_COLOURS = {
    "ok": "green",
    "note": "cyan",
    "warning": "yellow",
    "incomplete": "yellow",
    "problem": "red",
    "damaged": "red",
}


class Exit(enum.IntEnum):
    """The commands' exit codes."""

    OK = 0
    FAILED = 1
    USAGE = 2
    ABSENT = 3  # no such checkpoint, or no agent


def printable(value: object) -> str:
    """Escapes control characters. Keys and paths are other people's text, and must not steer the terminal."""
    text = "-" if value is None else str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def line(text: str = "", style: str = "") -> Text:
    return Text(printable(text), style)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[Text]:
    """Returns a table with one line for each row, so that keys stay whole and grep finds them.

    A heading that starts with `>` aligns its column to the right.
    """
    cells = [[name.lstrip(">") for name in header], *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells)]
    state = header.index("STATE") if "STATE" in header else None
    lines: list[Text] = []
    for row in cells:
        padded = [
            " " * (width - cell_len(cell)) + cell if name[0] == ">" else cell + " " * (width - cell_len(cell))
            for name, width, cell in zip(header, widths, row)
        ]
        text = Text("  ".join(padded).rstrip(), "" if lines else "bold")
        if state is not None and row[state] in _COLOURS:
            start = sum(len(cell) + 2 for cell in padded[:state])
            text.stylize(_COLOURS[row[state]], start, start + len(row[state]))
        lines.append(text)
    return lines


def show(*lines: Text) -> None:
    console = Console(soft_wrap=True)
    with _until_the_reader_leaves():
        for text in lines:
            if console.is_terminal and (text.style or text.spans):
                console.print(text)
            else:
                print(text.plain)  # far faster, which shows with 50,000 keys
        sys.stdout.flush()


def show_json(document: object, *, indent: int | None = 2) -> None:
    with _until_the_reader_leaves():
        print(json.dumps(document, indent=indent), flush=True)


@contextmanager
def _until_the_reader_leaves() -> Iterator[None]:
    """Ignores a closed pipe. After `| head` the exit code would be 1, which here means damage."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)


def complain(message: object) -> None:
    print("flashckpt:", "\n".join(map(printable, str(message).split("\n"))), file=sys.stderr)


def local_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M:%S")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows a bar over `total` bytes if standard error is a terminal, and yields what advances it."""
    from rich import progress as bars

    console = Console(stderr=True)
    columns = bars.DownloadColumn(binary_units=True), bars.TransferSpeedColumn(), bars.TimeRemainingColumn()
    with bars.Progress(
        label, bars.BarColumn(), *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda nbytes: bar.advance(task, nbytes)
