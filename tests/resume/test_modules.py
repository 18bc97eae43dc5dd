"""A module gets torch's whole load protocol."""

import warnings
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import flashckpt
from flashckpt import MEMORY, Checkpointer, MismatchError, UnsupportedValueError
from flashckpt.adapters import module_restore
from harness import run_ranks
from harness.states import assert_same
from resume.stock import assert_resumes_like_stock, mlp, run, trained_by
from sharded import layouts

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(params=["small owners get copies", "all is in place"])
def either_size(request, monkeypatch):
    if request.param == "all is in place":
        monkeypatch.setattr(module_restore, "_HANDED_BYTES", 0)


class Gain(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("gain", torch.tensor(2.0))

    def forward(self, x):
        return super().forward(x) * self.gain


class InverseGain(Gain):
    _version = 2

    def forward(self, x):
        return nn.Linear.forward(self, x) / self.gain

    def _load_from_state_dict(self, saved, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            saved[prefix + "gain"] = 1 / saved[prefix + "gain"]
        super()._load_from_state_dict(saved, prefix, metadata, *rest)


class History(nn.Linear):
    """Its buffer grows with each step, and its loader makes room."""

    def __init__(self, start):
        super().__init__(6, 3)
        self.register_buffer("seen", start)

    def forward(self, x):
        row = x[:1].detach().clone()
        self.seen = row if self.seen is None else torch.cat([self.seen, row])
        return super().forward(x - self.seen.mean(0))

    def _load_from_state_dict(self, saved, prefix, *rest):
        self.seen = torch.empty_like(saved[prefix + "seen"])
        super()._load_from_state_dict(saved, prefix, *rest)


class Counted(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.sums = []

    def forward(self, x):
        self.sums.append(x.detach().sum(0))
        return super().forward(x + sum(self.sums))

    def get_extra_state(self):
        return {"sums": self.sums}

    def set_extra_state(self, state):
        self.sums = state["sums"]


class Reallocating(nn.Linear):
    def _load_from_state_dict(self, saved, prefix, *rest):
        self.weight.data = torch.empty_like(saved[prefix + "weight"])
        super()._load_from_state_dict(saved, prefix, *rest)


class Resetting(nn.Linear):
    def _load_from_state_dict(self, *arguments):
        self.reset_parameters()
        super()._load_from_state_dict(*arguments)


class Doubled(nn.Linear):
    """Stores its weight doubled."""

    def _save_to_state_dict(self, saved, prefix, keep_vars):
        super()._save_to_state_dict(saved, prefix, keep_vars)
        saved[prefix + "weight"] = saved[prefix + "weight"] * 2

    def _load_from_state_dict(self, saved, prefix, *rest):
        saved[prefix + "weight"] = saved[prefix + "weight"] / 2
        super()._load_from_state_dict(saved, prefix, *rest)


class HeadOnly(nn.Sequential):
    """Its state dict leaves the frozen layer out."""

    def __init__(self):
        super().__init__(*mlp())
        for parameter in self[0].parameters():
            nn.init.constant_(parameter.requires_grad_(False), 0.1)

    def state_dict(self, *arguments, **options):
        return {
            key: value for key, value in super().state_dict(*arguments, **options).items() if key[0] == "2"
        }


class LenientHeadOnly(HeadOnly):
    def load_state_dict(self, saved):
        super().load_state_dict(saved, strict=False)


def observed():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), *mlp(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model.train())


def with_unused_lazy_layer():
    model = nn.Linear(6, 3)
    model.unused = nn.LazyLinear(2)
    return model


def with_shifted_layers():
    """Has one more layer in front, and renames the keys of the model without it."""

    def shift(module, saved, prefix, *_):
        old = {key: saved.pop(key) for key in list(saved)}
        saved.update({f"{int(key[0]) + 1}{key[1:]}": value for key, value in old.items()})

    model = nn.Sequential(nn.Identity(), nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3))
    model.register_load_state_dict_pre_hook(shift)
    return model


MODELS = {
    "version 2 on both sides": InverseGain,
    "a buffer that grows": lambda: History(torch.zeros(1, 6)),
    "a buffer that was empty": lambda: History(torch.zeros(0, 6)),
    "a buffer that was None": lambda: History(None),
    "extra state": Counted,
    "a loader that reallocates": lambda: Reallocating(6, 3),
    "a loader that resets first": lambda: Resetting(6, 3),
    "converted both ways": lambda: Doubled(6, 3),
    "per-channel observers": observed,
    "lazy": lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(3)),
    "lazy and never run": with_unused_lazy_layer,
    "a lenient load_state_dict": LenientHeadOnly,
    "spectral norm by hooks": lambda: nn.utils.spectral_norm(nn.Linear(6, 3)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)),
    "checkpointed": lambda: nn.Sequential(checkpoint_wrapper(nn.Sequential(InverseGain()))),
    "scripted": lambda: torch.jit.script(mlp()),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_resumes(folder, either_size, name):
    assert_resumes_like_stock(folder, lambda: trained_by(MODELS[name]()))


@pytest.mark.parametrize(
    "wrap", [nn.Sequential, checkpoint_wrapper, lambda m: torch.compile(m, backend="eager")]
)
def test_a_newer_version_converts_what_the_older_saved(folder, either_size, wrap):
    with torch.compiler.set_stance("force_eager"):
        old, new = (lambda kind=kind: trained_by(nn.Sequential(wrap(kind()))) for kind in (Gain, InverseGain))
        assert_resumes_like_stock(folder, old, remake=new)


def test_the_optimizer_follows_parameters_that_a_hook_renames(folder):
    norms = (nn.utils.weight_norm, nn.utils.parametrizations.weight_norm)
    old, new = (lambda norm=norm: trained_by(norm(nn.Linear(6, 3))) for norm in norms)
    assert_resumes_like_stock(folder, old, remake=new)


def test_fsdp1_refuses_a_layer_that_converts_its_weight_with_advice_that_works(folder):
    def job(_):
        from resume.test_objects import Wrapper

        for original in (True, False):
            old, new = (
                layouts.fsdp1(nn.Sequential(Doubled(6, 3)), use_orig_params=original) for _ in range(2)
            )
            with Checkpointer(folder / str(original)) as ckpt:
                with pytest.raises(
                    UnsupportedValueError, match=r"converts.*0\.weight.*an object in the state"
                ):
                    ckpt.save_checkpoint(1, {"model": old})
                ckpt.save_checkpoint(1, {"model": Wrapper(old)})
                ckpt.restore({"model": Wrapper(new)})
            assert torch.equal(old(torch.ones(6)), new(torch.ones(6)))

    run_ranks(2, job)


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_a_state_dict_without_metadata_is_not_taken_for_an_old_one(folder, kind):
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"model": kind(InverseGain().state_dict().items())})
        ckpt.restore({"model": (model := InverseGain())})
    assert model.gain == 2


def test_a_hook_may_move_values_between_keys_that_both_sides_have(folder, either_size):
    old, new = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3)), with_shifted_layers()
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"model": old})
        restored = ckpt.restore({"model": new})
    assert (restored.missing, restored.unexpected) == ([], [])
    assert_same(list(new.state_dict().values()), list(old.state_dict().values()))


def test_a_hook_may_keep_the_live_value_and_excuse_keys(folder):
    def keep_bias(module, saved, prefix, *_):
        del saved[prefix + "bias"]

    old, new = Gain(), nn.Linear(6, 3)
    new.register_load_state_dict_pre_hook(keep_bias)
    bias = new.bias.clone()
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"model": old})
        with pytest.raises(MismatchError, match=r"lacks model\.bias.*model\.gain.*overwritten.*: model"):
            ckpt.restore({"model": new})
        restored = ckpt.restore({"model": new}, strict=False)
        assert (restored.missing, restored.unexpected) == (["model.bias"], ["model.gain"])
        new.register_load_state_dict_post_hook(lambda _, keys: [each.clear() for each in keys] and None)
        ckpt.restore({"model": new})
    assert torch.equal(new.weight, old.weight) and torch.equal(new.bias, bias)


def test_frozen_weights_that_the_state_dict_leaves_out_need_strict_false(folder):
    assert_resumes_like_stock(folder, lambda: trained_by(HeadOnly()), strict=False)
    old, new = HeadOnly(), HeadOnly()
    with Checkpointer(folder / "head") as ckpt:
        ckpt.save_checkpoint(1, {"model": old})
        with pytest.raises(MismatchError, match=r"lacks model\.0\.weight.*Nothing was changed.*strict=False"):
            ckpt.restore({"model": new})
        assert not torch.equal(old[2].weight, new[2].weight)
        assert ckpt.restore({"model": new}, strict=False).missing == ["model.0.weight", "model.0.bias"]


@pytest.mark.parametrize("wrong", [lambda: mlp(9), lambda: mlp().double(), lambda: mlp()[:1]])
def test_a_difference_that_no_owner_is_above_changes_nothing(folder, wrong):
    model = nn.Sequential(History(None), nn.BatchNorm1d(3), wrong())
    before = [tensor.clone() for tensor in model.state_dict().values()]
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"model": nn.Sequential(History(torch.ones(2, 6)), nn.BatchNorm1d(3), mlp())})
        with pytest.raises(MismatchError, match=r"model\.2\."):
            ckpt.restore({"model": model})
    assert_same(list(model.state_dict().values()), before)


def test_an_owner_does_not_cast_in_silence_and_its_refusal_is_a_mismatch(folder):
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"model": nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3))})
        model = with_shifted_layers()
        model[3].double()
        with pytest.raises(MismatchError, match=r"cast model\.2\.weight from torch\.float32"):
            ckpt.restore({"model": model})
        model[3] = nn.Linear(6, 4)
        with pytest.raises(MismatchError, match=r"model refused what was saved.*size mismatch.*overwritten"):
            ckpt.restore({"model": model})


def test_where_all_agrees_an_owners_large_tensors_are_read_in_place(folder, monkeypatch):
    monkeypatch.setattr(module_restore, "_HANDED_BYTES", 1000)
    model, given = nn.Linear(100, 100), {}
    model.register_load_state_dict_pre_hook(lambda _, saved, *rest: given.update(saved))
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"model": model}, MEMORY)
        ckpt.restore({"model": model})
    assert given["weight"].data_ptr() == model.weight.data_ptr()


def test_batch_norm_from_before_its_counter_loads(tmp_path):
    saved = {key: value + 1 for key, value in nn.BatchNorm1d(3).state_dict().items() if "num" not in key}
    torch.save(saved, tmp_path / "old.pt")
    flashckpt.load(tmp_path / "old.pt", model := nn.BatchNorm1d(3))
    assert model.running_mean.tolist() == [1, 1, 1]


@pytest.mark.parametrize("saved", [torch.arange(3.0).expand(2, 3), torch.arange(6.0).view(2, 3)])
def test_expanded_and_inference_mode_buffers_are_restored(folder, saved):
    def build(expanded, value):
        model = nn.Linear(2, 2)
        model.register_buffer("expanded", expanded)
        with torch.inference_mode():
            model.register_buffer("cached", torch.full((2, 3), value).t())
        return model

    old, new = build(saved, 7.0), build(torch.zeros(3).expand(2, 3), 0.0)
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"model": old})
        ckpt.restore({"model": new})
    assert_same(new.state_dict(), old.state_dict())
    assert new.expanded.stride() == saved.stride()


def test_a_converted_int8_model_comes_back(folder):
    def convert(seed):
        torch.manual_seed(seed)
        run(state := trained_by(observed()), range(seed))
        return torch.ao.quantization.convert(state["model"].eval())

    with warnings.catch_warnings(), Checkpointer(folder) as ckpt:
        warnings.simplefilter("ignore", UserWarning)
        ckpt.save_checkpoint(1, {"model": (old := convert(1))})
        ckpt.restore({"model": (new := convert(2))})
    assert torch.equal(old(batch := torch.randn(4, 6)), new(batch))


def test_hooks_and_versions_work_on_sharded_parameters(folder):
    def job(_):
        from torch.distributed.fsdp import fully_shard

        old = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3))
        old, new = (
            {"shifted": old, "gain": Gain()},
            {"shifted": with_shifted_layers(), "gain": InverseGain()},
        )
        for model in (*old.values(), *new.values()):
            fully_shard(model, mesh=layouts.line())
        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(1, old, MEMORY)
            ckpt.restore(new)
        batch = torch.ones(2, 6)
        assert all(torch.equal(old[key](batch), new[key](batch)) for key in old)

    run_ranks(2, job)


def test_engines_whose_state_dict_lacks_their_tensors_are_refused(folder):
    model = nn.Linear(2, 2)
    model.weight.data, model.weight.ds_id = torch.empty(0), 0  # as ZeRO-3 leaves a parameter
    methods = {"__module__": "megatron.core.optimizer", "state_dict": dict, "load_state_dict": dict}
    optimizer = type("DistributedOptimizer", (), methods)()
    chain = type("ChainedOptimizer", (), {**methods, "chained_optimizers": [optimizer]})()
    with Checkpointer(folder) as ckpt:
        for part, name in ((model, "ZeRO-3"), (optimizer, "Megatron"), (chain, "Megatron")):
            with pytest.raises(UnsupportedValueError, match=name):
                ckpt.save_checkpoint(1, {"part": part})
