"""flashckpt beside other checkpointers and beside the hardware's limits: one rank, one thread.

Prints tables, and writes results.json and chart.svg. Every restore is compared with what was saved. It needs
20 GB of free memory. Parts that are not run keep their figures from the results.json that is there.
"""

import argparse
import json
import os
import platform
import signal
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from suite import chart, ours, peers, report, workloads
from suite.processes import apart, private_node

ON_WORKLOADS = {"memory": ours.in_memory, "save": peers.saves, "restore": peers.restores}
PARTS = [f"{part}-{workload}" for part in ON_WORKLOADS for workload in ("large", "many")]
PARTS += ["loop", "tenfold-bytes", "tenfold-tensors", "agent"]


def measure(part: str, root: Path, rounds: int, scale: float) -> dict[str, Any]:
    kind, _, variant = part.partition("-")
    if kind in ON_WORKLOADS:
        return ON_WORKLOADS[kind](workloads.named(variant, scale), root, rounds)
    if kind == "tenfold":
        count, nbytes = (150, round(4e6 * scale)) if variant == "bytes" else (round(1e4 * scale), 16 << 10)
        larger = (count, 10 * nbytes) if variant == "bytes" else (10 * count, nbytes)
        return ours.scaling([(count, nbytes), larger], root, rounds)
    if kind == "loop":
        return ours.loop(workloads.named("large", scale), root, rounds, seconds=scale)
    return ours.agent(rounds)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all of: {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"), help="also the disk that is measured")
    parser.add_argument(
        "--rounds", type=int, default=3, help="for slow figures; quick ones take five times that"
    )
    parser.add_argument(
        "--scale", type=float, default=1, help="below 1, smaller states, to try the benchmark"
    )
    parser.add_argument("--peers", type=Path, help="a folder with torch-checkpointing and dlrover installed")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}; there are {', '.join(PARTS)}")
    if arguments.rounds < 1 or not 0.001 <= arguments.scale <= 1:
        parser.error("--rounds must be at least 1, and --scale from 0.001 to 1")
    return arguments


def main() -> None:
    arguments = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # it must give its shared memory back
    os.environ.update(FLASHCKPT_THREADS="1", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    if arguments.peers:
        sys.path.append(str(arguments.peers.resolve()))
    machine = {"cores": os.cpu_count(), "linux": platform.release(), "torch": torch.__version__}
    setup, file = {**machine, "scale": arguments.scale}, arguments.out / "results.json"
    results = json.loads(file.read_text()) if file.exists() else {}
    results = results if results.get("setup") == setup else {"setup": setup}
    for part in arguments.parts or PARTS:
        print(f"{part} ...", file=sys.stderr, flush=True)
        with private_node(arguments.out) as root:
            results[part] = apart(partial(measure, part, root, arguments.rounds, arguments.scale))
        file.write_text(json.dumps(results, indent=1) + "\n")
    (arguments.out / "chart.svg").write_text(chart.draw(results))
    tables = [report.beside_peers(results, name) for name in ("large", "many") if f"save-{name}" in results]
    tables += [report.against_targets(report.targets(results)), f"The figures are in {file}."]
    print(file.read_text() if arguments.json else "\n\n".join(tables))


if __name__ == "__main__":
    main()
