"""The subcommands and their options. Each imports its module when it runs, so that all start fast."""

import io
import signal
import sys
from typing import Annotated

import typer

from flashckpt.cli import output
from flashckpt.cli.output import Exit
from flashckpt_proto.errors import AbsentError, CheckpointError, UsageError
from flashckpt_proto.sizes import parse_size

app = typer.Typer(
    help="Checkpoints for PyTorch training at the speed of a memory copy.",
    epilog="Exit codes: 0 done, 1 damage or a failure, 2 wrong usage, 3 no such checkpoint or no agent.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Source = Annotated[str, typer.Argument(help="A run folder, or one step folder.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Step = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="This step instead of the newest on disk.")
]


RunFolder = Annotated[str, typer.Argument(help="A run folder.", show_default=False)]
OneStep = Annotated[int, typer.Option(min=0, metavar="N", help="The step.", show_default=False)]


def dispatch(arguments: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _unwind)
    try:
        app(arguments, prog_name="flashckpt")
    except SystemExit as done:
        return int(done.code or 0)
    except CheckpointError as error:
        output.complain(error)
        return {AbsentError: Exit.ABSENT, UsageError: Exit.USAGE}.get(type(error), Exit.FAILED)
    except OSError as error:
        output.complain(f"{error.filename}: {error.strerror}" if error.filename else error)
        return Exit.FAILED
    return Exit.OK


def _unwind(number: int, _: object) -> None:
    """Turns a signal into an exit, so that an export's draft or the demo's job goes with the command."""
    sys.exit(128 + number)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        typer.echo(f"flashckpt {metadata.version('flashckpt')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


# `main` hands these two their arguments before they get here. They are declared for the help.
@app.command()
def run() -> None:
    """Launch training, with torchrun's arguments."""


@app.command()
def agent() -> None:
    """Run this node's agent in the foreground."""


@app.command()
def status(
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep reporting until interrupted.")] = False,
    interval: Annotated[float, typer.Option(min=0.05, max=3600, help="Seconds between looks.")] = 1.0,
) -> None:
    """Show what this node's agent holds. Never starts one."""
    from flashckpt.cli import status

    raise typer.Exit(status.watch(interval, as_json) if watch else status.report(as_json))


@app.command()
def free(
    run: Annotated[str | None, typer.Argument(help="A run folder. Without one, list the dead runs.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Drop a save even if it is not on disk.")] = False,
    as_json: AsJson = False,
) -> None:
    """Drop the shared memory of a run whose job has ended."""
    from flashckpt.cli import free

    raise typer.Exit(free.list_dead(as_json) if run is None else free.drop(run, force, as_json))


@app.command()
def ls(source: Source, as_json: AsJson = False) -> None:
    """List the steps on disk."""
    from flashckpt.cli import ls

    raise typer.Exit(ls.report(source, as_json))


@app.command()
def rollback(run: RunFolder, step: OneStep) -> None:
    """Make the next restore give this step. Deletes nothing."""
    from flashckpt.cli import going_back

    going_back.rollback(run, step)


@app.command()
def rm(run: RunFolder, step: OneStep) -> None:
    """Remove a step from the disk, and keep it from coming back from any node's memory."""
    from flashckpt.cli import going_back

    going_back.remove(run, step)


@app.command()
def pin(run: RunFolder, step: OneStep) -> None:
    """Keep a step from being pruned."""
    from flashckpt.cli import going_back

    going_back.pin(run, step)


@app.command()
def unpin(run: RunFolder, step: OneStep) -> None:
    """Let a pinned step be pruned again."""
    from flashckpt.cli import going_back

    going_back.unpin(run, step)


@app.command()
def report(
    run: RunFolder,
    svg: Annotated[str | None, typer.Option(metavar="FILE", help="Draw the timeline into this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a run's goodput, where the rest of its time went, and each incident."""
    from flashckpt.cli import report

    report.show(run, svg, as_json)


@app.command()
def check_node(
    min_shm: Annotated[str, typer.Option(metavar="SIZE", help="The least free shared memory.")] = "64MiB",
) -> None:
    """Test each device and the shared memory, as a --health-check."""
    from flashckpt.cli import check_node

    raise typer.Exit(check_node.report(parse_size(min_shm, "--min-shm")))


@app.command()
def inspect(
    source: Source,
    step: Step = None,
    key: Annotated[str, typer.Option(help="Only what lies under this key.", show_default=False)] = "",
    as_json: AsJson = False,
) -> None:
    """Show the keys, dtypes and shapes of one save."""
    from flashckpt.cli import inspect

    raise typer.Exit(inspect.report(source, step, key, as_json))


@app.command()
def verify(
    source: Source,
    step: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only this step.")] = None,
    newest: Annotated[bool, typer.Option("--newest", help="Only the newest save.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check every byte on disk against its checksum."""
    from flashckpt.cli import verify

    if newest and step is not None:
        raise UsageError("Pass --step or --newest, not both.")
    raise typer.Exit(verify.report(source, step, newest, as_json))


@app.command()
def export(
    source: Source,
    out: Annotated[str, typer.Argument(help="NAME.safetensors, NAME.pt, or a Hugging Face folder.")],
    key: Annotated[str, typer.Option(help="Only what lies under this key, named without it.")] = "",
    step: Step = None,
    dtype: Annotated[str | None, typer.Option(help="Cast floats to bf16, fp16, fp32 or fp64.")] = None,
    shard_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The most in each file of a folder.", show_default="5GB"),
    ] = None,
    omit_tied: Annotated[
        bool, typer.Option("--omit-tied", help="Write tied weights under their first name only.")
    ] = False,
    allow_pickle: Annotated[
        bool, typer.Option("--allow-pickle", help="Read pickled values for a .pt file. That runs code.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write one save as safetensors, a Hugging Face folder or a .pt file."""
    from flashckpt.cli import export

    code = export.report(
        source,
        out,
        step=step,
        key=key,
        dtype=dtype,
        shard_size=shard_size,
        omit_tied=omit_tied,
        allow_pickle=allow_pickle,
        as_json=as_json,
    )
    raise typer.Exit(code)


@app.command()
def doctor(
    directory: Annotated[str | None, typer.Argument(help="A checkpoint folder to check too.")] = None,
    state_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="What this node's ranks save together, like 40GiB.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Measure nothing, and do not load torch.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check this machine, and say how to fix what is wrong."""
    from flashckpt.cli import doctor

    state_bytes = None if state_size is None else parse_size(state_size, "--state-size")
    raise typer.Exit(doctor.report(directory, state_bytes, quick, as_json))


@app.command()
def demo() -> None:
    """Train on two ranks, kill one, and resume from memory."""
    from flashckpt import demo

    raise typer.Exit(demo.main())
