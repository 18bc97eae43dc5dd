"""`flashckpt agent`: reads the settings and runs the daemon."""

import argparse
import logging
import os
import resource
import sys
from contextlib import suppress

from flashckpt_agent.signals import StopSignals
from flashckpt_proto import runtime
from flashckpt_proto.errors import CheckpointError
from flashckpt_proto.sizes import parse_size


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="flashckpt agent",
        description="Owns this node's checkpoint memory and writes it to disk. FLASHCKPT_RUNTIME_DIR and "
        "FLASHCKPT_SHM_DIR say where its socket and its slots are. On SIGTERM it rescues, then exits.",
    )
    parser.add_argument(
        "--memory-limit",
        metavar="SIZE",
        help="the most memory for slots, like 64GiB (default: FLASHCKPT_MEMORY_LIMIT, else what is free)",
    )
    parser.add_argument(
        "--idle-timeout",
        metavar="SECONDS",
        type=_seconds,
        default=900.0,
        help="how long a run with no trainer keeps its memory (default: 900)",
    )
    role = parser.add_mutually_exclusive_group()
    role.add_argument("--on-demand", action="store_true", help="exit when no run is left")
    role.add_argument("--take-over", action="store_true", help="replace an agent that a job has started")
    parser.add_argument(
        "--metrics",
        metavar="ADDRESS",
        help="serve Prometheus metrics on HOST:PORT, or on a PORT of 127.0.0.1 (default: no TCP port)",
    )
    parser.add_argument("--verbose", action="store_true", help="also log each commit")
    return parser


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number of seconds, such as 900, not {text!r}")


def _memory_limit(flag: str | None) -> int | None:
    setting = "FLASHCKPT_MEMORY_LIMIT" if flag is None else "--memory-limit"
    text = os.environ.get(setting) if flag is None else flag
    return parse_size(text, setting) if text else None


def _shed_the_starters_limits() -> None:
    """Undoes what the job that started this agent has set for itself, because other jobs will use it too."""
    with suppress(OSError):
        os.sched_setaffinity(0, range(os.cpu_count() or 1))
    for limit in (resource.RLIMIT_FSIZE, resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_NOFILE):
        with suppress(OSError, ValueError):
            resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)


def main() -> None:
    arguments = _parser().parse_args()
    level = logging.INFO if arguments.verbose else logging.WARNING
    logging.basicConfig(level=level, format="%(asctime)s flashckpt agent %(levelname)s: %(message)s")
    # Before the imports below start threads: those must not take the signals, and BLAS needs none.
    stop = StopSignals()
    if arguments.on_demand:
        _shed_the_starters_limits()
    os.environ.update(OPENBLAS_NUM_THREADS="1", GRPC_ENABLE_FORK_SUPPORT="0")
    sys.setswitchinterval(0.0005)  # a trainer's call must not queue behind a checksum loop
    from flashckpt_agent.daemon import Settings, serve

    try:
        limit = _memory_limit(arguments.memory_limit)
        folders = runtime.runtime_dir(), runtime.shm_dir()
        role = arguments.on_demand, arguments.take_over
        code = serve(Settings(*folders, limit, arguments.idle_timeout, *role, arguments.metrics), stop)
    except CheckpointError as error:
        print(f"flashckpt agent: {error}", file=sys.stderr, flush=True)
        code = 2
    os._exit(code)  # calls that still wait hold threads; their clients will try again


if __name__ == "__main__":
    main()
