"""The share of an undisturbed run's steps that a job keeps under one seeded fault a minute.

    python benchmarks/goodput.py [--minutes 20] [--seed 1] [--out runs/goodput]

Three jobs run side by side: one that never saves and has no faults; flashckpt on two nodes with a spare; and
torchrun with `dcp.async_save`, which gets only the faults that it survives, half a minute apart from ours.
Exits with 1 below 90%, or if `flashckpt report` is more than two points off.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from suite.cluster import Cluster

FAULTS = ("worker", "agent", "node", "hang", "NaN")
SIGNALS = {"worker": signal.SIGKILL, "hang": signal.SIGUSR2, "NaN": signal.SIGUSR1}
SURVIVED_BY_TORCHRUN = ("worker", "hang")
STEP_SECONDS, HANG_SECONDS, TARGET, AGREEMENT = 0.5, 8, 0.9, 0.02
OURS, STOCK, UNDISTURBED = "flashckpt", "torchrun with dcp.async_save", "undisturbed"


def schedule(minutes, period, choices):
    """Returns the time, the job and the kind of each fault. Each five minutes have each kind once."""
    kinds = [kind for _ in range(minutes) for kind in choices.sample(FAULTS, len(FAULTS))][:minutes]
    events = []
    for minute, kind in enumerate(kinds):
        at = period * (minute + choices.uniform(0.1, 0.2))
        events.append((at, OURS, kind))
        events += [(at + period / 6, OURS, "new spare")] * (kind == "node")
        events += [(at + period / 2, STOCK, kind)] * (kind in SURVIVED_BY_TORCHRUN)
    return sorted(events)


def measure(out, minutes, period, seed):
    """Returns each job's kept steps over time, the faults, and the goodput that `flashckpt report` gives."""
    choices, torchrun = random.Random(seed), (["torch.distributed.run"], "--standalone", "--nproc-per-node=2")
    flags = ["--nnodes=2", "--standby", f"--hang-timeout={HANG_SECONDS}", f"--rdzv-dir={out}/ours/nodes"]
    between_faults = period * len(FAULTS) / len(SURVIVED_BY_TORCHRUN)
    with ExitStack() as stack:
        jobs = {
            UNDISTURBED: stack.enter_context(Cluster(out / "none", "none", STEP_SECONDS)),
            STOCK: stack.enter_context(Cluster(out / "dcp", "dcp", STEP_SECONDS, between_faults)),
            OURS: stack.enter_context(Cluster(out / "ours", "flashckpt", STEP_SECONDS)),
        }
        for name in (UNDISTURBED, STOCK):
            jobs[name].start(*torchrun)
            jobs[name].wait_for(jobs[name].steps)
        ours = jobs[OURS]
        for _ in range(2):
            ours.start(["flashckpt", "run"], *flags)
        ours.wait_for(ours.steps)
        ours.wait_until_warm(ours.start(["flashckpt", "run"], *flags))
        began, events = time.monotonic(), schedule(minutes, period, choices)
        for at, name, kind in events:
            time.sleep(max(0, began + at - time.monotonic()))
            worker = choices.choice(jobs[name].workers())
            print(f"{at:6.0f} s  {name}: {kind}", flush=True)
            if kind in SIGNALS:
                os.kill(worker.pid, SIGNALS[kind])
            elif kind == "new spare":
                ours.start(["flashckpt", "run"], *flags)
            else:
                (ours.kill_agent if kind == "agent" else ours.lose)(worker.node)
        time.sleep(max(0, began + minutes * period - time.monotonic()))
        curves = {
            name: [(step.time - began, step.number) for step in job.steps()] for name, job in jobs.items()
        }
        command = [
            sys.executable,
            "-m",
            "flashckpt",
            "report",
            out / "ours/run",
            "--json",
            "--svg",
            out / "timeline.svg",
        ]
        report = json.loads(subprocess.check_output(command))
    return curves, [event for event in events if event[2] in FAULTS], report


def steps_until(curve, seconds):
    def last_before(moment):
        return next(number for when, number in reversed(curve) if when <= moment)

    return last_before(seconds) - last_before(0)


def chart(curves, faults, length, shares):
    """Returns an SVG of the seconds by which each job is behind the undisturbed one."""
    times = range(int(length) + 1)
    behind = {
        name: [
            STEP_SECONDS * (steps_until(curves[UNDISTURBED], at) - steps_until(curves[name], at))
            for at in times
        ]
        for name in shares
    }
    most, parts = max(max(values) for values in behind.values()) or 1, []
    for row, (name, colour) in enumerate(((OURS, "#2e8b57"), (STOCK, "#c0392b"))):
        points = " ".join(
            f"{50 + 730 * at / length:.0f},{270 - 200 * behind[name][at] / most:.0f}" for at in times
        )
        label = f"{name}: {shares[name]:.1%} under {sum(job == name for _, job, _ in faults)} faults"
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<text x="60" y="{42 + 16 * row}" fill="{colour}">{label}</text>')
    parts += [
        f'<text x="44" y="{274 - 50 * n}" text-anchor="end">{most * n / 4:.0f} s</text>' for n in range(5)
    ]
    parts += [
        f'<text x="{50 + 182 * n}" y="290" text-anchor="middle">{length * n / 240:g} min</text>'
        for n in range(5)
    ]
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 810 300" style="font: 12px sans-serif">'
    frame = (
        '<rect width="100%" height="100%" fill="white"/><path d="M50 70V270H780" fill="none" stroke="#888"/>'
    )
    title = (
        '<text x="10" y="20" font-size="14" font-weight="bold">Time lost against an undisturbed run</text>'
    )
    return "\n".join([head, frame, title, *parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", type=int, default=20)
    parser.add_argument("--period", type=float, default=60, help="the seconds of a minute, for a quick trial")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/goodput"))
    args = parser.parse_args()
    out, length = args.out.resolve(), args.minutes * args.period
    for job in ("none", "dcp", "ours"):
        shutil.rmtree(out / job, ignore_errors=True)
    curves, faults, report = measure(out, args.minutes, args.period, args.seed)
    undisturbed = steps_until(curves[UNDISTURBED], length)
    shares = {name: steps_until(curves[name], length) / undisturbed for name in (OURS, STOCK)}
    (out / "goodput.svg").write_text(chart(curves, faults, length, shares))
    for name, share in shares.items():
        print(
            f"{name:30} {share:.1%} of {undisturbed} steps, under "
            f"{sum(job == name for _, job, _ in faults)} faults"
        )
    print(
        f"{'flashckpt report':30} {report['goodput']:.1%}",
        {kind: round(s, 1) for kind, s in report["seconds"].items()},
    )
    return int(shares[OURS] < TARGET or abs(report["goodput"] - shares[OURS]) > AGREEMENT)


if __name__ == "__main__":
    sys.exit(main())
