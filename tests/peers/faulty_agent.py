"""The harness's faulty agent, whose peers and whose view of the disk also obey files in DISK_FAULTS.

stall: a replica stops half received. garble: one arrives with a bit flipped. blind: indexes of the ranks that
the file names are not listed.
"""

import os
import runpy
import signal
import time
from pathlib import Path

signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})  # the imports start threads

from flashckpt_proto.peers.connection import Connection  # noqa: E402
from flashckpt_proto.storage.local import LocalFolder  # noqa: E402

faults = Path(os.environ["DISK_FAULTS"])
receive_into, listing = Connection.receive_into, LocalFolder.list


def faulty_receive_into(connection, buffers):
    (buffer,) = buffers
    half = len(buffer) // 2
    receive_into(connection, [buffer[:half]])
    bulk = half > 20_000
    if bulk and (faults / "stall").exists():
        (faults / "stalled").touch()
        while (faults / "stall").exists():
            time.sleep(0.005)
    receive_into(connection, [buffer[half:]])
    if bulk and (faults / "garble").exists():
        buffer[half] ^= 1


def faulty_list(folder):
    names = listing(folder)
    try:
        hidden = [name for name in names if name.endswith(f"rank-{(faults / 'blind').read_text()}.index")]
    except FileNotFoundError:
        return names
    if hidden:
        (faults / "missed").touch()
    return [name for name in names if name not in hidden and not (hidden and "manifest" in name)]


Connection.receive_into, LocalFolder.list = faulty_receive_into, faulty_list
runpy.run_path(str(Path(__file__).parents[1] / "harness" / "faulty_agent.py"))
