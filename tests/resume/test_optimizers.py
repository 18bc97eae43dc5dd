"""An optimizer's state comes back under any key, with any shape, type and strides."""

import random
from collections import deque

import pytest
import torch
from torch import nn

import flashckpt
from flashckpt import MEMORY, Checkpointer, CheckpointWarning, MismatchError
from harness import run_ranks
from harness.states import assert_same
from resume import test_modules
from resume.stock import assert_resumes_like_stock, mlp, run, trained_by
from sharded import layouts

pytestmark = test_modules.pytestmark


def column_major(state, key, grad, _):
    """Moves along a basis that `qr` returns in column order, as SOAP does."""
    basis = state.setdefault(key, [torch.linalg.qr(torch.randn(len(grad), len(grad))).Q])[0]
    return basis @ grad * basis.stride(0)


def transposed(state, key, grad, _):
    moment = state.setdefault(key, grad.t().clone(memory_format=torch.contiguous_format).t())
    return moment.lerp_(grad, 0.1) * moment.stride(0)


def low_rank(state, key, grad, _):
    return grad + state.setdefault(key, grad[:2].clone()).lerp_(grad[:2], 0.1).sum()


def growing(state, key, grad, _):
    state[key] = torch.cat([state.get(key, grad.new_zeros(0)), grad.sum().view(1)])
    return grad * state[key].mean()


def queue(state, key, grad, _):
    state.setdefault(key, deque(maxlen=3)).append(grad.clone())
    return sum(state[key])


def nested(state, key, grad, _):
    inner = state.setdefault(key, {"count": 0, 1: [torch.zeros_like(grad), None]})
    inner["count"] += 1
    return inner[1][0].add_(grad) / inner["count"]


def tied(state, key, grad, _):
    if key not in state:
        state[key] = state[f"{key} again"] = torch.zeros_like(grad)
    state[key].add_(grad)
    return state[f"{key} again"]


def sparse(state, key, grad, _):
    state[key] = (grad * (grad > 0)).to_sparse() + state.get(key, torch.zeros_like(grad).to_sparse())
    return state[key].to_dense()


def shared_counter(_, key, grad, optimizer):
    optimizer.state[key] = optimizer.state.get(key, 0) + 1
    return grad / optimizer.state[key]


def shared_tensor(_, key, grad, optimizer):
    return grad * optimizer.state.setdefault((key, 1), torch.ones(2, dtype=torch.float64)).mul_(0.9)[0].item()


def group_counter(_, key, grad, optimizer):
    group = optimizer.param_groups[0]
    group[key] = group.get(key, 0) + 1
    return grad / group[key]


RULES = [column_major, transposed, low_rank, growing, queue, nested, tied, sparse]
RULES += [shared_counter, shared_tensor, group_counter]
KEYS = ["exp_avg", "momentum_buffer", "sum", "k", "weight", "0.weight", "a.b", "state"]
NESTABLE = [name for name in test_modules.MODELS if name not in ("a lenient load_state_dict", "scripted")]


class Odd(torch.optim.Optimizer):
    """Passes each gradient through some rules, each of which keeps a state under its key."""

    def __init__(self, parameters, rules):
        super().__init__(parameters, {"lr": 0.01})
        self.rules = rules

    @torch.no_grad()
    def step(self):
        for parameter in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            for key, rule in self.rules.items():
                parameter -= 0.01 * rule(self.state[parameter], key, parameter.grad, self).tanh()


class OddWithOwnStateDict(Odd):
    def state_dict(self):
        return {**super().state_dict(), "extra": [1]}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_state_of_any_form_resumes(folder, rule):
    def make():
        return trained_by(mlp(), Odd, rules={"exp_avg": rule, "0.weight": shared_counter})

    assert_resumes_like_stock(folder, make, stock=rule is not queue)  # torch drops a deque's `maxlen`


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.long) for n in range(12, 300))]
)
def test_random_models_with_random_optimizers_resume(folder, seed):
    rng = random.Random(seed)
    names = rng.choices(NESTABLE, k=3)
    rules = dict(zip(rng.sample(KEYS, 4), rng.choices([rule for rule in RULES if rule is not queue], k=4)))
    kind = rng.choice([Odd, OddWithOwnStateDict])

    def make():
        layers = [layer for name in names for layer in (test_modules.MODELS[name](), nn.Linear(3, 6))]
        return trained_by(nn.Sequential(*layers[:-1]), kind, rules=rules)

    assert_resumes_like_stock(folder, make, overlap=bool(seed % 2))


@pytest.mark.parametrize("name", [name for name in torch.optim.__all__ if name[0].isupper()])
def test_each_of_torchs_optimizers_resumes(folder, name):
    def train(state):
        def closure():
            state["optimizer"].zero_grad()
            loss = state["model"](words).square().mean()
            loss.backward()
            return loss

        words = torch.randint(6, (5,))
        return state["optimizer"].step(closure).item()

    def make():
        model = nn.Embedding(6, 3, sparse=name in ("SparseAdam", "SGD"))
        options = {"momentum": 0.9} if name == "SGD" else {}  # which is sparse too
        return trained_by(model, getattr(torch.optim, name.replace("Optimizer", "Adam")), lr=0.01, **options)

    assert_resumes_like_stock(folder, make, train)


def test_hundreds_of_groups_resume(folder):
    def make():
        model = nn.Sequential(mlp(), *(nn.LayerNorm(3) for _ in range(200)))
        return {"model": model, "optimizer": torch.optim.AdamW([{"params": [p]} for p in model.parameters()])}

    assert_resumes_like_stock(folder, make, steps=1)


def test_an_adam_file_whose_step_is_an_int_trains_on(tmp_path):
    run(old := trained_by(mlp()), range(3))
    saved = {key: part.state_dict() for key, part in old.items()}
    saved["optimizer"]["state"] = {
        n: {**s, "step": int(s["step"])} for n, s in saved["optimizer"]["state"].items()
    }
    for name in ("fused", "foreach", "capturable", "maximize"):
        del saved["optimizer"]["param_groups"][0][name]
    torch.save(saved, tmp_path / "old.pt")
    flashckpt.load(tmp_path / "old.pt", new := trained_by(mlp()))
    assert run(new, range(3)) == run(old, range(3))


def test_going_back_to_before_the_first_step_forgets_what_the_steps_added(folder):
    state = trained_by(mlp(), Odd, rules={"k": shared_counter, "n": group_counter})
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(0, state, MEMORY)
        expected = run(state, range(3))
        ckpt.restore(state)
    assert run(state, range(3)) == expected


def test_a_saved_state_dict_keeps_its_strides_in_a_live_optimizer_and_without_one(folder):
    run(old := trained_by(mlp(), Odd, rules={"moment": transposed}), range(2))
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {key: part.state_dict() for key, part in old.items()})
        ckpt.restore(new := trained_by(mlp(), Odd, rules={"moment": transposed}))
        assert ckpt.load_checkpoint()["optimizer"]["state"][0]["moment"].stride() == (1, 8)
    assert run(new, range(2)) == run(old, range(2))


def test_state_follows_a_parameter_that_is_now_channels_last(folder):
    old, new = (
        trained_by(nn.Conv2d(3, 4, 3).to(memory_format=f))
        for f in (torch.contiguous_format, torch.channels_last)
    )
    old["model"](torch.randn(1, 3, 5, 5)).sum().backward()
    old["optimizer"].step()
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, old, MEMORY)
        ckpt.restore(new)
    assert new["optimizer"].state[new["model"].weight]["exp_avg"].stride() == new["model"].weight.stride()


def test_another_algorithm_is_refused_and_a_near_one_warns(folder, tmp_path):
    def build(kind):
        return trained_by(nn.Linear(6, 3, bias=False), kind)

    run(old := build(torch.optim.AdamW), range(2))
    torch.save({key: part.state_dict() for key, part in old.items()}, tmp_path / "adamw.pt")
    muon = build(torch.optim.Muon)
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, old)
        with pytest.raises(MismatchError, match="optimizer was saved from AdamW, and is Muon here"):
            ckpt.restore(muon)
        with pytest.raises(MismatchError, match="unlike Muon"):
            flashckpt.load(tmp_path / "adamw.pt", muon)
        assert not muon["optimizer"].state
        ckpt.restore({"model": muon["model"]})
        with pytest.warns(CheckpointWarning, match="Muon"):
            ckpt.restore(muon, strict=False)
        with pytest.warns(CheckpointWarning, match="from AdamW, and is Adam here"):
            ckpt.restore(build(torch.optim.Adam))


def test_sharded_state_goes_by_what_it_is_and_each_ranks_own_stays_on_its_ranks(folder):
    from torch.distributed.fsdp import fully_shard

    def odd_rule(state, key, grad, _):
        state.setdefault(key, [torch.zeros_like(grad)])[0].add_(grad)
        state.setdefault("exp_avg", grad.to_local().clone()[:1]).add_(1)  # a plain tensor of this rank's own
        return state[key][0]

    def build():
        return trained_by(
            fully_shard(mlp(), mesh=layouts.line()), Odd, rules={"x": odd_rule, "k": shared_counter}
        )

    def job(_):
        torch.manual_seed(0)
        run(old := build(), range(2))
        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(1, old)
            ckpt.restore(new := build())
        assert run(new, range(2)) == run(old, range(2))

    def on_other_ranks(_):
        with pytest.raises(MismatchError, match=r"exp_avg differed between the ranks.*same ranks"):
            flashckpt.load(folder, build())

    run_ranks(2, job)
    run_ranks(1, on_other_ranks)


def test_a_parameter_that_differs_by_rank_is_never_mixed_or_picked_in_silence(folder):
    from torch.distributed.tensor import Shard, distribute_tensor

    def job(rank):
        torch.manual_seed(rank)
        state = {"model": nn.Linear(2, 2), "plain": torch.full((4,), float(rank)), "equal": torch.arange(4.0)}
        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(1, state)
            sharded = distribute_tensor(torch.zeros(4), layouts.line(), [Shard(0)])
            with pytest.raises(MismatchError, match="plain differed between the ranks"):
                ckpt.restore({"plain": sharded})
            ckpt.restore({"equal": sharded})
            assert_same(sharded.full_tensor(), state["equal"])

    run_ranks(2, job)
    with pytest.raises(MismatchError, match=r"model\.weight differed between the ranks"):
        flashckpt.load(folder)
