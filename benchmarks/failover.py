"""Seconds from the kill of a node, with its agent and its memory, to the end of a spare's first step.

    python benchmarks/failover.py [--kills 3]

Under c10d the second node is killed, and under `--rdzv-dir` the one that hosts the rendezvous. Exits with 1
if any takes more than three seconds, or goes back behind a save that was replicated.
"""

import argparse
import json
import socket
import sys
import tempfile
from pathlib import Path

import psutil
from suite.cluster import Cluster

TARGET, STEP_SECONDS = 3.0, 0.2


def failovers(folder, kind, kills):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def start():
        is_host = f"--rdzv-conf=is_host={int(not cluster.launchers)}"
        c10d = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", is_host]
        meeting = c10d if kind == "c10d" else [f"--rdzv-dir={folder}/nodes"]
        return cluster.start(["flashckpt", "run"], "--nnodes=2", "--standby", *meeting)

    def hosts(node):
        newest = max(folder.glob("nodes/*/host-*"), key=lambda path: int(path.name[5:]))
        listening = psutil.Process(cluster.launchers[node].pid).net_connections()
        return any(each.laddr.port == json.loads(newest.read_text())[1] for each in listening)

    with Cluster(folder, "flashckpt", STEP_SECONDS) as cluster:
        start(), start()
        cluster.wait_for(cluster.steps)
        for _ in range(kills):
            cluster.wait_until_warm(spare := start())
            nodes = [worker.node for worker in cluster.workers()]
            killed = cluster.lose(nodes[-1] if kind == "c10d" else next(filter(hosts, nodes)))
            steps = cluster.wait_for(
                lambda spare=spare: [step for step in cluster.steps() if step.node == spare]
            )
            reached = max(step.number for step in cluster.steps() if step.time < killed)
            if steps[0].number < reached:  # the save of the last step may have been under way
                raise SystemExit(f"Killed after step {reached}, but the next was {steps[0].number}.")
            yield steps[0].time - killed


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=3)
    kills, worst = parser.parse_args().kills, 0.0
    for kind in ("c10d", "--rdzv-dir"):
        with tempfile.TemporaryDirectory() as folder:
            seconds = list(failovers(Path(folder, "job"), kind, kills))
        print(f"{kind:12}", *(f"{each:.2f} s" for each in seconds), flush=True)
        worst = max(worst, *seconds)
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
