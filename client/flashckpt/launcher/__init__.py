"""`flashckpt run`: torchrun with an agent beside it, reliable restarts and an up-to-date disk at exit.

arguments    torchrun's flags and ours
job          the main thread: signals, the agent, the last wait for the disk
supervisor   the loop that starts workers, watches them and decides on a restart
health       the user's check of this node
progress     whether the restarts get anywhere
rendezvous   which nodes are the members, and which wait
host_watch   a deadline for a rendezvous host that has vanished
generations  what the nodes tell each other between two rendezvous
workers      this node's processes; `guard` ends them if the launcher is killed
free_space   whether the temporary and runtime folders can take the workers' files
standby      spare interpreters, each of which runs `spare`
elastic      every private name of torchelastic that we use
"""


def main(argv: list[str]) -> int:
    """Runs a job with torchrun's arguments and returns the exit code. Call it on the main thread."""
    # Imported here because they import torch, which the other commands do without.
    from flashckpt.launcher.arguments import parse
    from flashckpt.launcher.job import run_job

    try:
        args = parse(argv)
    except SystemExit as stop:  # argparse has printed the help or the mistake
        return int(stop.code or 0)
    return run_job(args)
