import torch

from flashckpt import Checkpointer
from harness import run_ranks


def keys(answer):
    return {item.pop("key"): item for item in answer.json["keys"]}


def test_it_gives_global_shapes_and_who_holds_what(cli, run, trained):
    found = keys(cli("inspect", run, "--json"))
    for name, tensor in trained[1][20].items():
        item = found[f"model.{name}"]
        assert (f"torch.{item['dtype']}", item["shape"], item["bytes"]) == (
            str(tensor.dtype),
            [*tensor.shape],
            tensor.nbytes,
        )
    assert not found["model.0.weight"]["per_rank"] and found["model.1.running_mean"]["per_rank"]
    assert found["epoch"] == {"kind": "value", "ranks": "0-1"}


def test_it_takes_the_newest_save_unless_told(cli, run):
    assert cli("inspect", run, "--json").json["step"] == 20
    assert cli("inspect", run, "--step", 10, "--json").json["step"] == 10
    assert cli("inspect", run / "step-10", "--json").json["step"] == 10
    answer = cli("inspect", run, "--step", 15)
    assert answer.code == 3 and "It has 10, 20." in answer.err


def test_a_key_matches_whole_names(cli, saved):
    folder = saved({"model": {"1.weight": 1, "10.weight": 2}, "model_ema": 3})
    assert list(keys(cli("inspect", folder, "--key", "model", "--json"))) == [
        "model.1.weight",
        "model.10.weight",
    ]
    assert list(keys(cli("inspect", folder, "--key", "model.1.", "--json"))) == ["model.1.weight"]
    answer = cli("inspect", folder, "--key", "mod")
    assert answer.code == 2 and "model, model_ema" in answer.err


def test_tied_weights_count_once(cli, saved):
    weight = torch.zeros(30, 100)
    rows = [
        line.split()
        for line in cli("inspect", saved({"model": {"in": weight, "out": weight}})).out.splitlines()
    ]
    assert rows[4][0] == "model.out" and rows[4][-3:] == ["tied", "to", "model.in"]
    assert rows[-1][:3] == ["model", "1", "3,000"]


def test_a_flat_state_gets_one_total(cli, saved):
    shown = cli("inspect", saved({f"layer{n}": torch.zeros(2) for n in range(30)})).out
    assert shown.splitlines()[-1].split() == ["all", "30", "60", "240", "B", "0"]


def test_ranks_may_have_different_keys(cli, folder):
    def save(rank):
        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(1, {f"stage{rank % 2}": torch.zeros(3), "all": 1})

    run_ranks(3, save)
    found = keys(cli("inspect", folder, "--json"))
    assert {key: item["ranks"] for key, item in found.items()} == {
        "stage0": "0,2",
        "all": "0-2",
        "stage1": "1",
    }
