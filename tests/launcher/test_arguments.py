import signal

import pytest
from torch.distributed.run import get_args_parser

from flashckpt.launcher import main
from flashckpt.launcher.arguments import parse


def test_every_torchrun_flag_means_the_same_in_each_spelling():
    stock = get_args_parser()
    for action in stock._actions:
        for flag in set(action.option_strings) - {
            "-h",
            "--help",
            "--print-completion",
            "--print_completion",
            "--run-path",
            "--run_path",
        }:
            value = "SIGHUP" if action.dest == "signals_to_handle" else (action.choices or ["1"])[0]
            argv = [flag, "train.py"] if action.nargs == 0 else [flag, value, "train.py"]
            assert vars(stock.parse_args(argv)).items() <= vars(parse(argv)).items(), flag


@pytest.mark.parametrize(
    "rest", [["--save", "x"], ["--standby", "--help"], ["--n", "-m", ""], ["--network-check", "--", "a b"]]
)
def test_what_follows_the_script_is_the_scripts(rest):
    args = parse(["--nproc-per-node", "2", "train.py", *rest])
    assert (args.training_script, args.training_script_args, args.standby) == ("train.py", rest, False)


def test_our_flags_take_both_spellings():
    for dash in "-_":
        flags = [f"--hang{dash}timeout=1.5", f"--grace{dash}period", "9", f"--save{dash}at{dash}breakpoint"]
        args = parse([*flags, "--preload", "a.b,c", "--preload=d", "train.py"])
        assert (args.hang_timeout, args.grace_period, args.standby) == (1.5, 9, True)
        assert args.preload == ["a.b", "c", "d"]


def test_elastic_defaults_give_way_to_the_users():
    from torch.distributed.run import config_from_args

    args = parse(["--nnodes=1:3", "--rdzv-backend=c10d", "--rdzv-conf=last_call_timeout=20", "train.py"])
    settings = config_from_args(args)[0].rdzv_configs
    assert (settings["last_call_timeout"], settings["keep_alive_interval"]) == ("20", "2")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--network-check", "t.py"], "--network-check is a dlrover-run flag that flashckpt lacks"),
        (["--node_unit=2", "t.py"], "--node-unit is a dlrover-run flag"),
        (["--precheck", "1", "t.py"], "--precheck is a dlrover-run flag"),
        (["--hang-timeout=5m", "t.py"], "positive number of seconds"),
        (["--grace-period=nan", "t.py"], "positive number of seconds"),
        (["--preload=./model.py", "t.py"], "a module's name"),
        (["--standby", "--no-python", "true"], "cannot go with --no-python"),
        (["--nnodes=3:2", "t.py"], "--nnodes takes N or MIN:MAX"),
        (["--nnodes=2", "--node-rank=2", "t.py"], "--node-rank must be from 0 to 1"),
        (["--nproc-per-node=0", "t.py"], "at least 1"),
        (["--max-restarts=-1", "t.py"], "0 or more"),
        (["--bogus", "t.py"], "unrecognized arguments: --bogus"),
        (["--nproc-per-node", "2"], "training_script"),
    ],
)
def test_a_mistake_is_named(argv, message, capsys):
    assert main(argv) == 2
    assert message in capsys.readouterr().err


def test_a_hangup_is_left_alone_under_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        assert signal.SIGHUP in parse(["train.py"]).signals
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        assert signal.SIGHUP not in parse(["train.py"]).signals
    finally:
        signal.signal(signal.SIGHUP, before)


def test_help_lists_both_sets_of_flags(capsys):
    assert main(["--help"]) == 0
    printed = capsys.readouterr().out
    assert "--rdzv-backend" in printed and "--hang-timeout" in printed
