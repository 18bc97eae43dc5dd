"""The command line of `flashckpt run`: whatever the installed torchrun takes, and our own flags."""

import argparse
import contextlib
import io
import math
import os
import signal
from typing import Any

from torch.distributed.run import get_args_parser, parse_min_max_nnodes

from flashckpt.launcher.rendezvous.handler import FOLDER_BACKEND

# A silent node is dropped after four missed keep-alives, and the rest wait three seconds for latecomers.
ELASTIC_DEFAULTS = "keep_alive_interval=2,keep_alive_max_attempt=4,last_call_timeout=3"

_NO_NODE_CHECKS = "give your test of a node as --health-check"
_DLROVER_FLAGS = {
    "--accelerator": "the script chooses its device",
    "--auto-config": "give --nnodes and --nproc-per-node",
    "--auto-tunning": "flashckpt does not tune batch sizes or learning rates",
    "--comm-perf-test": _NO_NODE_CHECKS,
    "--exclude-straggler": _NO_NODE_CHECKS,
    "--membind-policy": "use --numa-binding",
    "--network-check": _NO_NODE_CHECKS,
    "--node-unit": "an elastic job runs on any number of nodes within --nnodes",
    "--numa-affinity": "use --numa-binding",
    "--precheck": _NO_NODE_CHECKS,
    "--training-port": "use --master-port or --rdzv-endpoint",
    "--ucp-device-type": "a restore fits itself to another world size",
}


def parse(argv: list[str]) -> argparse.Namespace:
    """Parses and checks `argv`. Exits as argparse does on `--help` or a mistake."""
    parser = _parser()
    end = _end_of_our_arguments(parser, argv)
    args = parser.parse_args(argv[:end])
    args.training_script_args = argv[end + 1 :] if argv[end : end + 1] == ["--"] else argv[end:]
    try:
        _choose_rendezvous(args)
        _check_numbers(args)
        args.signals = _signals(args)
        _choose_command(args)
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    may_change = args.min_nodes < args.max_nodes or args.rdzv_dir or (args.standby and args.max_nodes > 1)
    if may_change and args.rdzv_backend != "static":
        args.rdzv_conf = f"{ELASTIC_DEFAULTS},{args.rdzv_conf.strip()}".rstrip(",")  # the later key wins
    return args


def _parser() -> argparse.ArgumentParser:
    """Returns torchrun's parser with our flags added."""
    parser = get_args_parser()
    parser.prog = "flashckpt run"
    parser.usage = "%(prog)s [options] script [script arguments]"
    parser.description = "Launch a job as torchrun does, and exit once its checkpoints are on disk."
    ours = parser.add_argument_group("flashckpt")
    ours.add_argument(
        "--standby",
        action="store_true",
        help="Keep a spare interpreter for each worker, with torch imported, so that restarts are quick.",
    )
    ours.add_argument(
        "--preload",
        action="append",
        default=[],
        type=_module_names,
        metavar="MODULE",
        help="Import this module in the spare interpreters too. May be repeated; implies --standby.",
    )
    ours.add_argument(
        *_spellings("--hang-timeout"),
        type=_seconds,
        metavar="SECONDS",
        help="Print all stacks and restart when a worker has neither saved nor called "
        "flashckpt.heartbeat() for this long. Start-up counts.",
    )
    ours.add_argument(
        *_spellings("--grace-period"),
        type=_seconds,
        default=30.0,
        metavar="SECONDS",
        help="Time from SIGTERM or SIGUSR1 until the newest save must be on disk (default: 30). "
        "Workers get the first half of it to exit.",
    )
    ours.add_argument(
        *_spellings("--rdzv-dir"),
        metavar="DIR",
        help="Meet the other nodes through this shared folder, so that any node may be lost.",
    )
    ours.add_argument(
        *_spellings("--health-check"),
        metavar="COMMAND",
        help="Run this shell command before the node joins and after a failure on it, such as 'flashckpt "
        "check-node'. If it fails, the node leaves the job.",
    )
    ours.add_argument(
        *_spellings("--health-check-timeout"),
        type=_seconds,
        default=120.0,
        metavar="SECONDS",
        help="A check that takes longer has failed (default: 120).",
    )
    ours.add_argument(
        *_spellings("--max-restarts-without-progress"),
        type=int,
        metavar="N",
        help="End the job once so many starts in a row have not got past the step that they resumed.",
    )
    ours.add_argument(
        *_spellings("--save-at-breakpoint"),
        action="store_true",
        help="Accepted for dlrover-run's sake: the newest save is rescued after a failure anyway.",
    )
    for flag in _DLROVER_FLAGS:
        ours.add_argument(*_spellings(flag), action=_Lacking, nargs="?", help=argparse.SUPPRESS)
    return parser


def _spellings(flag: str) -> list[str]:
    return sorted({flag, "--" + flag[2:].replace("-", "_")})


class _Lacking(argparse.Action):
    """Refuses a flag that the installed torchrun does not have."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        flag = self.option_strings[0]
        message = f"{flag} is a dlrover-run flag that flashckpt lacks: {_DLROVER_FLAGS[flag]}. Remove it."
        parser.exit(2, f"{parser.prog}: error: {message}\n")


def _end_of_our_arguments(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    """Returns the index after the script's name.

    argparse must not see what follows: it would refuse a script's `--save` as an ambiguous abbreviation of
    two of our flags.
    """
    for index, word in enumerate(argv):
        if word.startswith("-"):
            continue
        quiet = io.StringIO()
        with contextlib.suppress(SystemExit), contextlib.redirect_stderr(quiet):  # noqa: SIM117
            with contextlib.redirect_stdout(quiet):
                parser.parse_args(argv[: index + 1])
                return index + 1
        if "training_script" not in quiet.getvalue():  # wrong for another reason than a missing script
            return index + 1
    return len(argv)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a positive number of seconds, such as 30, not {text!r}")


def _module_names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if text.endswith(".py") or not all(part.isidentifier() for name in names for part in name.split(".")):
        raise argparse.ArgumentTypeError(f"expected a module's name, such as transformers, not {text!r}")
    return names


def _choose_rendezvous(args: argparse.Namespace) -> None:
    if args.rdzv_dir is None:
        return
    if args.standalone or args.rdzv_endpoint or args.rdzv_backend != "static":
        raise ValueError("--rdzv-dir takes the place of --standalone, --rdzv-backend and --rdzv-endpoint")
    if "://" in args.rdzv_dir or not args.rdzv_dir.strip():
        raise ValueError(f"--rdzv-dir must be a folder on a shared file system, not {args.rdzv_dir!r}")
    args.rdzv_backend, args.rdzv_dir = FOLDER_BACKEND, os.path.abspath(os.path.expanduser(args.rdzv_dir))
    args.rdzv_endpoint = args.rdzv_dir  # without one, torchrun would warn that --master-addr is not used


def _check_numbers(args: argparse.Namespace) -> None:
    try:
        args.min_nodes, args.max_nodes = parse_min_max_nnodes(args.nnodes)
    except (ValueError, RuntimeError):
        args.min_nodes = args.max_nodes = 0
    if not 0 < args.min_nodes <= args.max_nodes:
        raise ValueError(f"--nnodes takes N or MIN:MAX, with 1 <= MIN <= MAX, not {args.nnodes!r}")
    if args.nproc_per_node.lstrip("-").isdecimal() and int(args.nproc_per_node) < 1:
        raise ValueError(f"--nproc-per-node must be at least 1, not {args.nproc_per_node}")
    if args.max_restarts < 0:
        raise ValueError(f"--max-restarts must be 0 or more, not {args.max_restarts}")
    if (limit := args.max_restarts_without_progress) is not None and limit < 1:
        raise ValueError(f"--max-restarts-without-progress must be at least 1, not {limit}")
    if not 0 < args.monitor_interval < math.inf:
        raise ValueError(f"--monitor-interval must be positive, not {args.monitor_interval}")
    if args.rdzv_backend == "static" and args.max_nodes > 1 and not 0 <= args.node_rank < args.max_nodes:
        raise ValueError(f"--node-rank must be from 0 to {args.max_nodes - 1}, not {args.node_rank}")
    if getattr(args, "shutdown_timeout", None) is None:  # older torchruns lack the flag
        seconds = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
        args.shutdown_timeout = int(seconds) if seconds else None


def _signals(args: argparse.Namespace) -> set[signal.Signals]:
    """Returns the signals that end the job: torchrun's, and the two that announce a preemption."""
    names = getattr(args, "signals_to_handle", "SIGINT,SIGHUP,SIGQUIT").replace(",", " ").split()
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
            raise ValueError(f"--signals-to-handle: {name!r} is not a signal that can be handled")
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # under nohup
        names = [name for name in names if name != "SIGHUP"]
    return {signal.SIGTERM, signal.SIGUSR1, *(signal.Signals[name] for name in names)}


def _choose_command(args: argparse.Namespace) -> None:
    if args.run_path:
        # torchrun would start these workers through multiprocessing, and a fork cannot use gRPC.
        args.training_script_args.insert(0, args.training_script)
        args.training_script = "flashckpt.launcher.run_path"
        args.run_path, args.no_python, args.module = False, False, True
    args.preload = [name for names in args.preload for name in names]
    args.standby = args.standby or bool(args.preload)
    if args.standby and args.no_python:
        raise ValueError("--standby keeps Python interpreters waiting, so it cannot go with --no-python")
