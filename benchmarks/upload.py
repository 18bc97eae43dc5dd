"""The upload of a DISK save to S3, against a stock client's parallel multipart upload.

    python benchmarks/upload.py [--mebibytes 512] [--rounds 5]

The server is a SeaweedFS on loopback, which docs/storage.md says how to install. A save is timed from the
return of `save_checkpoint` to the success of its handle, so with its checksums, commit and pruning. The stock
client is boto3's `upload_file`, or s3fs's `put_file` where boto3 is missing. It uploads the same bytes from a
file in shared memory, once with its defaults and once with flashckpt's part size and parallelism, and the
faster of the two counts. The clients take turns, and the figures are medians. The share is the median of each
round's own, because other load on the machine changes from round to round. Exits with 1 below the target.

The server keeps all that it is sent in TMPDIR until the end: 11 GiB with the defaults.
"""

import argparse
import importlib.util
import os
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import fsspec.config
import s3fs
import torch
from suite import results

from flashckpt import Checkpointer
from flashckpt_proto.storage.multipart import PART_BYTES, SENDERS

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))

from harness import Node  # noqa: E402
from storage.seaweed import BUCKET, Server, settings  # noqa: E402

LEAST_SHARE = 0.80
_OURS = "flashckpt"
_WARM_UP = 2  # rounds in which both slots get their pages, and the server its volumes


def stock_uploads(fs: s3fs.S3FileSystem, file: str) -> dict[str, Callable[[], object]]:
    """Returns the stock client's upload of `file`, with its defaults and with flashckpt's parts."""
    if importlib.util.find_spec("boto3") is None:
        put = partial(fs.put_file, file, f"{BUCKET}/stock")
        return {
            "s3fs, defaults": put,
            "s3fs, same parts": partial(put, chunksize=PART_BYTES, max_concurrency=SENDERS),
        }
    import boto3
    from boto3.s3.transfer import TransferConfig

    upload = partial(boto3.client("s3").upload_file, file, BUCKET, "stock")
    same = TransferConfig(multipart_chunksize=PART_BYTES, max_concurrency=SENDERS)
    return {"boto3, defaults": upload, "boto3, same parts": partial(upload, Config=same)}


def measure(shm: Path, nbytes: int, rounds: int) -> dict[str, list[float]]:
    """Returns the seconds of each client's uploads."""
    data = torch.randint(256, (nbytes,), dtype=torch.uint8)  # nothing that the server could compress
    data.numpy().tofile(file := str(shm / "stock"))
    state = {f"tensor{number}": part for number, part in enumerate(data.split(4 << 20))}
    fs = s3fs.S3FileSystem()
    fs.call_s3("create_bucket", Bucket=BUCKET)
    stock = stock_uploads(fs, file)
    seconds: dict[str, list[float]] = {name: [] for name in (_OURS, *stock)}
    with Checkpointer(f"s3://{BUCKET}/run", keep_last=1) as checkpointer:
        for step in range(_WARM_UP + rounds):
            names, first = list(seconds), step % len(seconds)
            for name in names[first:] + names[:first]:
                os.sync()  # so that no client waits for the server to write the bytes of the one before
                finish = checkpointer.save_checkpoint(step, state).wait if name == _OURS else stock[name]
                started = time.perf_counter()
                finish()
                seconds[name].append(time.perf_counter() - started)
            took = ", ".join(f"{times[-1]:.2f} s ({name})" for name, times in seconds.items())
            print(f"{'Warm-up' if step < _WARM_UP else 'Round'}: {took}", flush=True)
    return {name: times[_WARM_UP:] for name, times in seconds.items()}


def report(seconds: dict[str, list[float]], nbytes: int) -> bool:
    rates = {name: [nbytes / each / 2**20 for each in times] for name, times in seconds.items()}
    medians = {name: statistics.median(each) for name, each in rates.items()}
    print(results.describe_machine())
    for name, each in rates.items():
        print(f"{name:20}{medians[name]:6.0f} MiB/s, from {min(each):.0f} to {max(each):.0f}")
    stock = max(medians.keys() - {_OURS}, key=medians.__getitem__)
    share = statistics.median(ours / theirs for ours, theirs in zip(rates[_OURS], rates[stock]))
    print(f"A save reaches {share:.0%} of the stock client's rate (at least {LEAST_SHARE:.0%}).")
    return share >= LEAST_SHARE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mebibytes", type=int, default=512, help="of state")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if min(arguments.mebibytes, arguments.rounds) < 1:
        parser.error("--mebibytes and --rounds must be at least 1")
    program = shutil.which("weed", path=f"{os.environ['PATH']}:{ROOT}/.venv-seaweedfs/bin")
    if not program:
        parser.error("needs SeaweedFS: micromamba create -y -p ./.venv-seaweedfs -c conda-forge seaweedfs")
    for name in [name for name in os.environ if name.startswith(("AWS_", "FLASHCKPT_STORAGE"))]:
        del os.environ[name]
    fsspec.config.conf.clear()  # it could name another server
    nbytes = arguments.mebibytes << 20
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server and its files go too
    with ExitStack() as cleanup:
        root = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        shm = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        server = Server(program, root, volume_mebibytes=30_000)
        cleanup.callback(server.close)
        server.start()
        os.environ.update(settings(server.port), **cleanup.enter_context(Node()).env)
        seconds = measure(shm, nbytes, arguments.rounds)
    sys.exit(0 if report(seconds, nbytes) else 1)


if __name__ == "__main__":
    main()
