"""Measures flashckpt beside other checkpointers, an earlier commit and the hardware's limits.

Each part's figures go into the results file as soon as it ends, and the other parts there stay. A part that
fails is reported, and the run goes on. Every restore is compared with its save. It needs 20 GB of memory.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # an optimizer imports it; once here is quicker than in each process
from suite import chart, disk, live, ours, results, versions, workloads
from suite.processes import Failed, private_node, run_in_child
from suite.tables import TABLES
from suite.turns import Settings

PARTS = [
    *(f"live-{layout}" for layout in live.RANKS),
    *(f"{tier}-{workload}" for workload in ("large", "many") for tier in ("disk", "memory")),
    "agent",
    "loop",
    "tenfold-tensors",
    "tenfold-bytes",
]
_PART_TIMEOUT = 80  # seconds for each round


def measure(part: str, root: Path, settings: Settings) -> dict[str, Any]:
    kind, _, variant = part.partition("-")
    match kind:
        case "live":
            return live.measure(variant, root, settings)
        case "disk":
            return disk.measure(workloads.named(variant, settings.scale), root, settings)
        case "memory":
            return ours.in_memory(workloads.named(variant, settings.scale), root, settings)
        case "tenfold":
            return ours.tenfold(variant, root, settings)
        case "loop":
            work = workloads.named("large", settings.scale)
            return ours.training_loop(work, root, settings.rounds, seconds=settings.scale)
        case _:
            return ours.agent_start(root, settings.rounds)


def parts_named(word: str) -> list[str]:
    """Returns the part of that name, or all parts that have it as a word in their name."""
    return [part for part in PARTS if word == part or word in part.split("-")]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"or a word of theirs; by default all: {', '.join(PARTS)}")
    add("--out", type=Path, default=Path("runs/bench"), help="a folder on the disk that is measured")
    add("--results", type=Path, help="the JSON file to update; by default results.json in --out")
    add("--baseline", metavar="REV", help="a git revision whose source runs as one more contender")
    add("--peers", type=Path, help="a folder with torch-checkpointing and dlrover installed")
    add("--no-peers", action="store_true", help="run only flashckpt, the baseline and the yardsticks")
    add("--rounds", type=int, default=3, help="turns of each contender; quick figures take more")
    add("--scale", type=float, default=1, help="below 1, smaller states, to try the benchmark")
    add("--minutes", type=float, help="start no further part after so many minutes")
    add("--json", action="store_true", help="print JSON in place of the tables")
    arguments = parser.parse_args()
    for word in arguments.parts:
        if not parts_named(word):
            parser.error(f"there is no part {word!r}; there are {', '.join(PARTS)}")
    if arguments.rounds < 1 or not 0.001 <= arguments.scale <= 1:
        parser.error("--rounds must be at least 1, and --scale from 0.001 to 1")
    try:
        arguments.baseline = arguments.baseline and versions.commit_id(arguments.baseline)
    except ValueError as error:
        parser.error(str(error))
    chosen = [part for word in arguments.parts for part in parts_named(word)]
    arguments.parts = list(dict.fromkeys(chosen)) or PARTS
    arguments.results = arguments.results or arguments.out / "results.json"
    return arguments


def run_parts(arguments: argparse.Namespace, settings: Settings) -> list[str]:
    """Measures and records each part, and returns those that succeeded."""
    measured, started = [], time.monotonic()
    for part in arguments.parts:
        elapsed = time.monotonic() - started
        if arguments.minutes is not None and elapsed > 60 * arguments.minutes:
            break
        print(f"[{elapsed:3.0f} s] {part}", file=sys.stderr, flush=True)
        try:
            with private_node(arguments.out) as root:
                timeout = _PART_TIMEOUT * (1 + settings.rounds)
                figures = run_in_child(partial(measure, part, root, settings), timeout)
                how = {"rounds": settings.rounds, "scale": settings.scale, "baseline": arguments.baseline}
                results.record(arguments.results, part, figures, **how)
        except Failed as error:
            print(f"{part} failed: {error}", file=sys.stderr, flush=True)
        else:
            measured.append(part)
    return measured


def main() -> None:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # it must give its shared memory back
    os.environ.update(FLASHCKPT_THREADS="1", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    if arguments.peers:
        sys.path.append(str(arguments.peers.resolve()))
    with tempfile.TemporaryDirectory(prefix="baseline-") as folder:
        compared = [versions.CURRENT]
        if arguments.baseline:
            compared.append(versions.export_baseline(arguments.baseline, Path(folder)))
        settings = Settings(arguments.rounds, arguments.scale, tuple(compared), not arguments.no_peers)
        measured = run_parts(arguments, settings)
    found = results.load(arguments.results)
    (arguments.out / "chart.svg").write_text(chart.draw(found))
    just_measured = {part: found[part] for part in measured}
    tables = filter(None, (make(just_measured) for name, make in TABLES.items() if name != "headline"))
    print(json.dumps(just_measured, indent=1) if arguments.json else "\n\n".join(tables))
    if missing := [part for part in arguments.parts if part not in measured]:
        sys.exit(f"Not measured: {' '.join(missing)}")


if __name__ == "__main__":
    main()
