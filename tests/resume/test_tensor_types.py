"""Tensor subclasses and sparse tensors resume as they are, with no pickle."""

import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard

import flashckpt
from flashckpt import MEMORY, Checkpointer, MismatchError, UnsupportedValueError
from harness import KILLED, die
from resume.stock import assert_resumes_like_stock, fresh, run, trained_by, with_libraries
from sharded import layouts

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


class Graph(nn.Linear):
    def __init__(self, layout):
        super().__init__(6, 3)
        edges = torch.randn(5, 5).relu()  # so a fresh one has another number of elements
        self.register_buffer(
            "edges", edges.to_sparse(layout=layout, blocksize=(1, 1) if "bs" in str(layout) else None)
        )

    def forward(self, x):
        return self.edges.to_dense() @ super().forward(x)


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_a_sparse_buffer_resumes(folder, layout):
    make = lambda: trained_by(Graph(getattr(torch, f"sparse_{layout}")))  # noqa: E731
    assert_resumes_like_stock(folder, make, stock=layout == "coo")


class Tagged(torch.Tensor):
    """A subclass with memory of its own."""


class Opaque(torch.Tensor):
    """A subclass that does not say what is inside it."""

    def __new__(cls, inner):
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return Opaque(operation(*(getattr(each, "inner", each) for each in arguments), **options or {}))


def test_a_subclass_with_its_own_memory_is_filled_or_made_anew(folder):
    from resume.test_objects import Holder

    (saved := torch.ones(3).as_subclass(Tagged)).unit = "m"
    state = {"live": torch.zeros(3).as_subclass(Tagged), "holder": Holder(None)}
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"live": saved, "holder": Holder(saved)})
        ckpt.restore(state)
    made = state["holder"].contents
    assert (state["live"].tolist(), made.tolist(), type(made), made.unit) == ([1] * 3, [1] * 3, Tagged, "m")


def test_a_subclass_without_the_protocol_needs_pickle(folder):
    with (
        Checkpointer(folder) as ckpt,
        pytest.raises(UnsupportedValueError, match=r"table.*allow_pickle=True"),
    ):
        ckpt.save_checkpoint(1, {"table": Opaque(torch.ones(2))})
    with Checkpointer(folder, allow_pickle=True) as ckpt:
        ckpt.save_checkpoint(1, {"table": Opaque(torch.ones(2))})
        ckpt.restore({"table": (live := Opaque(torch.zeros(2)))})
    assert live.inner.tolist() == [1, 1]


def wide(rows=128):
    return nn.Sequential(nn.Linear(6, 128), nn.Linear(128, rows), nn.Linear(rows, 3))


def eagerly():
    warnings.simplefilter("error", flashckpt.CheckpointWarning)
    torch.compiler.set_stance("force_eager")


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchaos_low_bit_optimizers_resume(folder, name):
    def job(_):
        from torchao import optim

        eagerly()
        for overlap in (False, True):
            assert_resumes_like_stock(
                folder, lambda: trained_by(wide(), getattr(optim, name)), overlap=overlap
            )
        run(state := trained_by(wide(), getattr(optim, name)), range(1))
        with Checkpointer(folder / "again") as ckpt:
            ckpt.save_checkpoint(1, state)
            moment = state["optimizer"].state[state["model"][1].weight]["exp_avg"]
            expected = run(state, range(2))
            ckpt.restore(state)
        assert state["optimizer"].state[state["model"][1].weight]["exp_avg"] is moment
        assert run(state, range(2)) == expected

    with_libraries(1, job, group=False)


@pytest.mark.parametrize(
    "rows", [pytest.param(128, marks=pytest.mark.long), 65], ids=["even", "quantized on one rank only"]
)
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit"])
def test_low_bit_adam_under_fsdp2_is_killed_and_resumes_bit_for_bit(folder, name, rows):
    def build(seed):
        from torchao import optim

        eagerly()
        return fresh(
            lambda: trained_by(fully_shard(wide(rows), mesh=layouts.line()), getattr(optim, name)), seed
        )

    def crash(_):
        run(state := build(1), range(3))
        Checkpointer(folder).save_checkpoint(3, state).wait()
        torch.distributed.barrier()
        die()

    def resume(_):
        expected = run(build(1), range(6))[3:]
        with Checkpointer(folder) as ckpt:
            state = build(2)
            assert ckpt.restore(state).source == "memory"
        assert run(state, range(3, 6)) == expected
        flashckpt.load(folder, state)  # from disk, into the state that it has by now
        assert run(state, range(3, 6)) == expected

    def on_other_ranks(_):
        with pytest.raises(MismatchError, match=r"1\.weight\.exp_avg was saved as each rank's own shard"):
            flashckpt.load(folder, state := build(2))
        flashckpt.load(folder, {"model": state["model"]})

    assert with_libraries(2, crash) == [KILLED] * 2
    with_libraries(2, resume)
    with_libraries(1, on_other_ranks)


def test_float8_weights_under_fsdp2_resume_reshard_and_load_into_a_plain_model(folder):
    def layers():
        return nn.Sequential(nn.Linear(16, 32, bias=False), nn.Linear(32, 16, bias=False))

    def build(seed):
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        model = convert_to_float8_training(fresh(layers, seed), config=config)
        return trained_by(fully_shard(model, mesh=layouts.line()))

    def train(state):
        from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

        for parameter in state["model"].parameters():  # gloo cannot gather float8
            parameter.grad = torch.sin(parameter.detach())
        state["optimizer"].step()
        precompute_float8_dynamic_scale_for_fsdp(state["model"])
        return [parameter.to_local()._tensor.tolist() for parameter in state["model"].parameters()]

    def job(_):
        eagerly()
        run(old := build(1), range(2), train)
        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(2, old)
            ckpt.restore(new := build(2))
        saved = old["model"][0].weight.to_local()._tensor.clone()
        assert run(new, range(2), train) == run(old, range(2), train)
        return saved

    def on_one_rank(_):
        flashckpt.load(folder, state := build(3))
        return state["model"][0].weight.to_local()._tensor

    whole = torch.cat(with_libraries(2, job))
    assert torch.equal(with_libraries(1, on_one_rank)[0], whole)
    flashckpt.load(folder, plain := {"model": layers()})
    dcp.load(stock := {"model": layers().state_dict()}, checkpoint_id=folder / "step-2", no_dist=True)
    assert torch.equal(plain["model"][0].weight, whole) and torch.equal(stock["model"]["0.weight"], whole)


def test_nf4_and_int8_weights_resume_onto_another_base(folder):
    def job(_):
        from torchao.quantization import Int8WeightOnlyConfig, quantize_
        from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4

        class Frozen(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(to_nf4(torch.randn(128, 128)), requires_grad=False)

            def forward(self, x):
                return linear_nf4(x, self.weight)

        def int8():
            quantize_((model := wide())[:2].requires_grad_(False), Int8WeightOnlyConfig())
            return trained_by(model)

        eagerly()
        assert_resumes_like_stock(folder, lambda: trained_by(nn.Sequential(wide()[0], Frozen(), wide()[2])))
        assert_resumes_like_stock(folder, int8)

    with_libraries(1, job, group=False)


def qlora():
    import bitsandbytes as bnb
    import peft

    layers = [nn.Linear(6, 128), bnb.nn.Linear4bit(128, 128, quant_type="nf4"), nn.Linear(128, 3)]
    model = nn.Sequential(*layers).to("cpu")
    model.is_loaded_in_4bit = True
    model = peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules=["1"], lora_dropout=0.1))
    return trained_by(model, bnb.optim.AdamW8bit)


def test_qlora_with_bitsandbytes_is_killed_and_resumes_bit_for_bit(folder):
    def crash(_):
        eagerly()
        run(state := fresh(qlora, 1), range(3))
        Checkpointer(folder).save_checkpoint(3, state, MEMORY).wait()
        Path(folder, "losses").write_text(repr(run(state, range(3, 6))))
        die()

    def resume(_):
        eagerly()
        with Checkpointer(folder) as ckpt:
            for seed in (1, 2):  # the same base, and one with other scales
                assert ckpt.restore(state := fresh(qlora, seed)).source == "memory"
                assert repr(run(state, range(3, 6))) == Path(folder, "losses").read_text()
        assert any(each["state1"].dtype is torch.uint8 for each in state["optimizer"].state.values())
        assert_resumes_like_stock(folder / "again", qlora, stock=False)

    assert with_libraries(1, crash, group=False) == [KILLED]
    with_libraries(1, resume, group=False)
