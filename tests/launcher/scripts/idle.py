"""A worker without torch. It idles until a file in the working folder tells it to do something else."""

import os
import signal
import subprocess
import sys
import time

from flashckpt import liveness


def say(text):
    os.write(1, f"{text}\n".encode())


def told_to(action):
    return os.path.exists(action) or os.path.exists(f"{action}-{os.environ['RANK']}")


def stuck_in_here():
    time.sleep(600)


def leave(number, _frame):
    say(f"rank {os.environ['RANK']} got {signal.Signals(number).name}")
    if "--stubborn" not in sys.argv:
        sys.exit(0)


for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
    signal.signal(number, leave)
if "--child" in sys.argv:
    say(f"child={subprocess.Popen(['sleep', '600']).pid}")
liveness.report_resume(7, "disk" if os.environ["RANK"] == "1" else "memory")
names = {
    "rank": "RANK",
    "world": "WORLD_SIZE",
    "restarts": "TORCHELASTIC_RESTART_COUNT",
    "port": "MASTER_PORT",
}
settings = " ".join(f"{name}={os.environ[variable]}" for name, variable in names.items())
say(f"started {settings} pid={os.getpid()}")
while not told_to("finish"):
    if told_to("hang") and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        stuck_in_here()
    liveness.heartbeat()
    time.sleep(0.02)
say(f"finished rank={os.environ['RANK']}")
