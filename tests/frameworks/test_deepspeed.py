"""A real DeepSpeed engine in a state: every stage and precision, and other sizes."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import flashckpt
from flashckpt import (
    MEMORY,
    Checkpointer,
    CheckpointWarning,
    MismatchError,
    UnsupportedValueError,
)
from frameworks.deepspeed_engines import Net, build, train

pytestmark = pytest.mark.frameworks
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def net_in_bf16():
    """DeepSpeed casts the parameters, and leaves the buffers."""
    net = Net()
    for parameter in net.parameters():
        parameter.data = parameter.data.bfloat16()
    return net


def gathered(engine):
    """Returns the whole weights, masters and moments, as DeepSpeed's own calls give them."""
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if engine.zero_optimization_stage() == 2:  # DeepSpeed has linked only the first group's moments
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        found = {key: value.clone() for key, value in engine.module.state_dict().items()}
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad and engine.zero_optimization_stage():
            found[f"master {name}"] = safe_get_full_fp32_param(parameter).detach().clone()
            for moment in ("exp_avg", "exp_avg_sq"):
                found[f"{moment} {name}"] = safe_get_full_optimizer_state(parameter, moment).clone()
    return found


def assert_equal(found, expected):
    shared = found.keys() & expected.keys()
    assert len(shared) >= 9
    assert [key for key in shared if not torch.equal(found[key], expected[key])] == []


def check_exact_resume(folder, *arguments, **options):
    def train_and_save(steps):
        for _ in range(steps):
            losses.extend(train(engine, 1))
            ckpt.save_checkpoint(engine.global_steps, {"model": engine}, MEMORY)

    engine, losses = build(*arguments, **options), []
    with Checkpointer(folder, rescue=False, overlap=True) as ckpt:
        train_and_save(5)
        counters = engine.global_steps, engine.global_samples, engine.skipped_steps, engine.micro_steps
        expected = train(engine, 4)
        for resumed in (
            build(*arguments, seed=1, **options),
            engine,
        ):  # a fresh one, and one that has gone on
            assert ckpt.restore({"model": resumed}).step == 5
            assert (
                resumed.global_steps,
                resumed.global_samples,
                resumed.skipped_steps,
                resumed.micro_steps,
            ) == counters
            assert train(resumed, 4) == expected
    assert len(set(expected)) == len(expected)


@pytest.mark.parametrize("precision", DTYPES)
def test_every_stage_resumes_bit_for_bit(ranks, folder, precision):
    ranks(2, lambda _: [check_exact_resume(folder / str(stage), stage, precision) for stage in range(4)])


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        (1, {"data_types": {"grad_accum_dtype": "fp32"}}),
        (2, {"zero": {"round_robin_gradients": True, "parameter_alignment": True}}),
        (2, {"gradient_accumulation_steps": 3, "gradient_clipping": 0.5}),
        (2, {"zero": {"offload_optimizer": {"device": "cpu"}}, "zero_force_ds_cpu_optimizer": False}),
        (3, {"zero": {"offload_param": {"device": "cpu"}}}),
        (3, {"optimizer": torch.optim.RMSprop}),
    ],
    ids=[
        "fp32 gradients",
        "reordered",
        "accumulation",
        "offloaded optimizer",
        "offloaded weights",
        "RMSprop",
    ],
)
def test_other_settings_resume_bit_for_bit(ranks, folder, stage, options):
    ranks(2, lambda _: check_exact_resume(folder, stage, **options))


def test_the_fused_16_bit_wrapper_and_an_int_step_resume_bit_for_bit(ranks, folder):
    class IntStep(torch.optim.SGD):
        """Counts its steps in an int, as DeepSpeed's compiled optimizers do."""

        def step(self):
            for parameter in (parameter for group in self.param_groups for parameter in group["params"]):
                self.state[parameter]["step"] = count = self.state[parameter].get("step", 0) + 1
                parameter.grad = None if parameter.grad is None else parameter.grad / count
            super().step()

    def job(_):
        from deepspeed.runtime import engine

        check_exact_resume(folder / "int", 2, optimizer=lambda groups, lr: IntStep(groups, lr, momentum=0.9))
        engine.FusedAdam = torch.optim.AdamW  # the real one needs a compiler
        assert type(build(0, "fp16").optimizer).__name__ == "FP16_Optimizer"
        check_exact_resume(folder / "fused", 0, "fp16")

    ranks(2, job)


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_a_save_of_any_stage_restores_under_any_other_on_three_ranks(ranks, folder, precision):
    def save(_):
        found = {}
        for stage in (0, 2, 3):
            train(engine := build(stage, precision), 3)
            with Checkpointer(folder / str(stage)) as ckpt:
                ckpt.save_checkpoint(
                    3, {"model": engine, **({"optimizer": engine.optimizer} if stage else {})}
                )
            found[stage] = gathered(engine), train(engine, 3)
        return found

    def resume(_, saved):
        for saved_stage, (tensors, losses) in saved.items():
            for stage in (0, 1, 3):
                engine = build(stage, precision, seed=1)
                with Checkpointer(folder / str(saved_stage)) as ckpt:
                    ckpt.restore({"model": engine})
                assert_equal(gathered(engine), tensors)
                assert train(engine, 3) == pytest.approx(losses, rel=0.02 if precision == "bf16" else 1e-4)

    ranks(3, resume, ranks(2, save)[0])


def test_a_save_loads_into_a_plain_module_and_exports(ranks, folder, tmp_path):
    from safetensors.torch import load_file

    def save(_):
        train(engine := build(3), 2)
        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(2, {"model": engine})
        return gathered(engine)

    whole = ranks(2, save)[0]
    flashckpt.load(folder, {"model": (net := net_in_bf16())})
    assert_equal(net.state_dict(), whole)
    with pytest.warns(CheckpointWarning, match="no master weights of frozen.weight, frozen.bias"):
        flashckpt.load(folder, {"model": (net := Net())})
    assert torch.equal(net.head.weight, whole["master embedding.weight"])
    assert torch.equal(net.frozen.weight, whole["frozen.weight"].float())
    for name, read in (("model.safetensors", load_file), ("model.pt", torch.load)):
        command = [sys.executable, "-m", "flashckpt", "export", folder, tmp_path / name, "--key", "model"]
        subprocess.run(command, check=True)
        exported = read(tmp_path / name)
        assert exported.keys() == net.state_dict().keys()
        assert_equal(exported, whole)
    state = {"model": net_in_bf16().state_dict()}
    dcp.load(state, checkpoint_id=folder / "step-2", no_dist=True)
    assert_equal(state["model"], whole)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_weights_alone_also_become_the_master_weights(ranks, folder, stage):
    def job(_):
        engine = build(stage, seed=1)
        with Checkpointer(folder) as ckpt:
            with pytest.raises(MismatchError, match="_deepspeed"):
                ckpt.restore({"model": engine})
            assert ckpt.restore({"model": engine}, strict=False).missing == ["model._deepspeed"]
        assert train(engine, 3) == train(build(stage), 3)

    torch.manual_seed(0)
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(0, {"model": net_in_bf16()})
    ranks(2, job)


def test_an_engine_that_the_first_release_saved_as_a_module_still_opens(ranks, folder):
    def job(_):
        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(0, {"model": build(1).state_dict()})
            ckpt.restore({"model": (engine := build(1, seed=1))})
        assert train(engine, 3) == train(build(1), 3)

    ranks(2, job)


def test_a_save_calls_no_collective_and_what_it_cannot_hold_is_refused(ranks, folder, monkeypatch):
    def job(_):
        train(engine := build(3), 1)
        with Checkpointer(folder) as ckpt:
            collectives = dist.group.WORLD._get_sequence_number_for_group
            before = collectives(), engine.seq_data_parallel_group._get_sequence_number_for_group()
            ckpt.save_checkpoint(1, {"model": engine}).wait()
            assert (collectives(), engine.seq_data_parallel_group._get_sequence_number_for_group()) == before
            for state, advice in [
                ({"model": engine.module}, "not its module"),
                ([engine.optimizer], "its engine"),
            ]:
                with pytest.raises(UnsupportedValueError, match=advice):
                    ckpt.save_checkpoint(2, state)
            from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadOptimizerConfig as Offload

            engine._config.zero_config.offload_optimizer = Offload(
                device="nvme"
            )  # the real thing needs libaio
            with pytest.raises(UnsupportedValueError, match="NVMe offload"):
                ckpt.save_checkpoint(2, {"model": engine})

    ranks(2, job)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_the_scripts_own_optimizer_may_stand_beside_its_engine(ranks, folder, stage):
    def job(_):
        engine, resumed = build(stage), build(stage, seed=1)
        train(engine, 3)
        with Checkpointer(folder) as ckpt:
            ckpt.save_checkpoint(3, {"model": engine, "optimizer": engine.basic_optimizer}, MEMORY)
            ckpt.restore({"model": resumed, "optimizer": resumed.basic_optimizer})
        assert torch.equal(resumed.module.norm.bias, engine.module.norm.bias)  # ZeRO-3 keeps it whole
        assert train(resumed, 3) == train(engine, 3)

    ranks(2, job)
