"""What fine-tuning costs: pretrained weights in, live weights out, the Trainer's stalls and its disk.

    python benchmarks/finetuning.py [--rounds 5] [--small] [load] [follow] [stall] [size]

All of it runs on the CPU, and each time is a median. The last two parts download distilgpt2, and need the
PEFT of `make .venv-libraries`. Exits with 1, and says why, if a figure misses its target.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from suite import following, pretrained, trainer_costs
from suite.processes import private_node

ROOT = Path(__file__).resolve().parents[1]
# Each prints a table, and yields the targets that were missed.
PARTS = {
    "load": pretrained.report,
    "follow": following.report,
    "stall": trainer_costs.report_stalls,
    "size": trainer_costs.report_sizes,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--small", action="store_true", help="tiny models, to see that it runs")
    parser.add_argument("--folder", type=Path, default=tempfile.gettempdir(), help="on the disk to measure")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part named {min(unknown)}")
    sys.path.append(str(ROOT / ".venv-libraries"))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    missed = []
    for number, name in enumerate(arguments.parts or PARTS):
        if number:
            print(flush=True)
        with private_node(arguments.folder) as root:
            missed += PARTS[name](root, arguments.rounds, arguments.small)
    sys.exit("\n".join(f"Missed: {target}." for target in missed) or None)


if __name__ == "__main__":
    main()
