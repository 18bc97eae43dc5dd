"""The `flashckpt` command. Each subcommand imports what it needs, so only some of them load torch."""

import os
import sys
from typing import NoReturn


def main() -> NoReturn:
    """Runs the command. `run` and `agent` have parsers of their own, and get their arguments untouched."""
    match sys.argv[1:]:
        case ["run", *arguments]:
            from flashckpt import launcher

            sys.exit(launcher.main(arguments))
        case ["agent", *arguments]:
            # An exec, so that signals reach the agent itself and none of the client stays in its memory.
            os.execv(sys.executable, [sys.executable, "-m", "flashckpt_agent", *arguments])
        case arguments:
            from flashckpt.cli import commands

            sys.exit(commands.dispatch(arguments))
