"""`rename=`, `skip=` and `cast=`, from each kind of source."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

import flashckpt
from flashckpt import MEMORY, Checkpointer, MismatchError, UsageError
from harness import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def network(body, classes, seed):
    torch.manual_seed(seed)
    layers = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7))
    layers[1].running_mean.normal_()
    return nn.ModuleDict(
        {body: layers, "head": nn.Sequential(nn.LayerNorm(classes), nn.BatchNorm1d(classes))}
    )


def write(kind, model, at):
    """Returns the path, and the prefix of the model's keys in it."""
    if kind == "flashckpt":
        with Checkpointer(at / "run") as ckpt:
            ckpt.save_checkpoint(1, {"net": model})
        return at / "run", "net."
    if kind == "dcp":
        dcp.save({"net": model.state_dict()}, checkpoint_id=at / "dcp")
        return at / "dcp", "net."
    (save_file if kind == "safetensors" else torch.save)(model.state_dict(), at / f"model.{kind}")
    return at / f"model.{kind}", ""


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("kind", ["flashckpt", "dcp", "pt", "safetensors"])
def test_a_renamed_body_is_cast_and_a_new_head_is_left_alone(tmp_path, kind, is_nested):
    path, saved_prefix = write(kind, old := network("encoder", 10, 0).bfloat16(), tmp_path)
    new, prefix = network("body", 3, 1), "model." if is_nested else ""
    head = {key: value.clone() for key, value in new.head.state_dict().items()}
    rename = {f"{saved_prefix}encoder.": f"{prefix}body.", f"{saved_prefix}head": f"{prefix}head"}
    found = flashckpt.load(
        path, {"model": new} if is_nested else new, rename=rename, skip=f"{prefix}head", cast=True
    )
    assert sorted(found.skipped) == sorted(f"{prefix}head.{key}" for key in head)
    torch.testing.assert_close(new.head.state_dict(), head, rtol=0, atol=0)
    torch.testing.assert_close(new.body.state_dict(), old.float().encoder.state_dict(), rtol=0, atol=0)


def test_a_restore_casts_into_shards_and_renames_by_a_function(folder):
    def job(_):
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        old, new = (
            nn.Sequential(nn.Linear(5, 7)).bfloat16(),
            fully_shard(nn.Sequential(nn.ReLU(), nn.Linear(5, 7))),
        )
        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(1, {"model": old}, MEMORY)
            ckpt.restore({"model": new}, rename=lambda key: key.replace(".0.", ".1."), cast=True)
        return torch.equal(new[1].weight.full_tensor(), old[0].weight.float())

    assert run_ranks(2, job) == [True, True]


def test_what_the_rules_cannot_reach_is_refused_and_an_overflow_is_named(folder):
    def built(dtype=torch.float32):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to(dtype)
        model[1].weight = model[0].weight
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    (saved := built())["model"][0].bias.data.fill_(1e6)
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, saved)
    with pytest.raises(MismatchError, match=r"tied to model\.0\.weight"):
        flashckpt.load(folder, built(), skip=["model.1", "optimizer"])
    swap = {"model.0.bias": "model.1.bias", "model.1.bias": "model.0.bias"}
    for state, rules in (
        (built(), {"skip": "*.bias"}),
        (built(), {"rename": swap}),
        (built(torch.half), {"cast": True}),
    ):
        with pytest.raises(MismatchError, match=r"optimizer would keep .* Skip it too"):
            flashckpt.load(folder, state, **rules)
    with pytest.warns(flashckpt.CheckpointWarning, match=r"model\.0\.bias has values that are too large"):
        flashckpt.load(folder, built(torch.half), cast=True, skip="optimizer")
    assert "top.bias" in flashckpt.load(folder, rename={"model.1": "model.top"})["model"]
    assert "1.bias" in flashckpt.load(folder, rename={"model": "net"})["net"]


def test_an_optimizer_is_renamed_whole(folder):
    def built():
        return (model := nn.Linear(2, 2)), torch.optim.Adam(model.parameters())

    (model, optimizer), (fresh, resumed) = built(), built()
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"net": model, "opt": optimizer}, MEMORY)
        ckpt.restore({"model": fresh, "optimizer": resumed}, rename={"net": "model", "opt": "optimizer"})
    torch.testing.assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        ({"rename": {"enc": "body"}}, MismatchError, "'enc', which no saved key starts with.* encoder.0"),
        ({"rename": str.lower}, MismatchError, "changes no key"),
        ({"rename": {"encoder.1": "head.1"}}, MismatchError, "two entries"),
        ({"skip": ["head", "haed"]}, MismatchError, "'haed', which matches no key"),
        ({"rename": "body"}, UsageError, "rename must be"),
        ({"skip": [1]}, UsageError, "skip must be"),
    ],
)
def test_a_rule_that_does_not_fit_is_named_and_changes_nothing(tmp_path, rules, error, message):
    path, _ = write("pt", network("encoder", 3, 0), tmp_path)
    with pytest.raises(error, match=message):
        flashckpt.load(path, model := network("encoder", 3, 1), **rules)
    torch.testing.assert_close(model.state_dict(), network("encoder", 3, 1).state_dict(), rtol=0, atol=0)
