"""The subcommands and their options."""

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, help="Checkpoints for PyTorch training.")


@app.callback()
def _root() -> None:
    pass


@app.command()
def demo() -> None:
    """Train on two ranks, kill one, and resume from memory."""
    from flashckpt import demo

    raise typer.Exit(demo.main())


def dispatch(arguments: list[str]) -> int:
    app(arguments, prog_name="flashckpt")
    return 0
