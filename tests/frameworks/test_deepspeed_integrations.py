"""DeepSpeed under the Trainer, Accelerate and the DLRover layer."""

import json
import os
import warnings

import pytest
import torch
import torch.distributed as dist

from flashckpt import (
    Checkpointer,
    CheckpointWarning,
    UsageError,
)
from frameworks.deepspeed_engines import Net, build, train

pytestmark = pytest.mark.frameworks


def test_dlrovers_checkpointer_takes_over_from_the_engines_own_checkpoint(ranks, folder):
    def job(_):
        from flashckpt.compat.dlrover import DeepSpeedCheckpointer, StorageType

        train(engine := build(2), 1)
        assert DeepSpeedCheckpointer(engine, folder).load_checkpoint(folder) == (None, None)
        engine.save_checkpoint(folder, client_state={"epoch": 0})
        with Checkpointer(folder) as ckpt, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", CheckpointWarning)
            assert ckpt.restore({"model": engine}) is None
        assert dist.get_rank() or "DeepSpeed has saved global_step1" in str(caught[0].message)
        with pytest.raises(UsageError, match="allow_pickle"):
            DeepSpeedCheckpointer(engine, folder).load_checkpoint(folder)
        checkpointer = DeepSpeedCheckpointer(engine, folder, allow_pickle=True)
        assert checkpointer.load_checkpoint(folder)[1]["epoch"] == 0
        for storage in (StorageType.DISK, StorageType.MEMORY):
            train(engine, 1)
            checkpointer.save_checkpoint(
                folder, client_state={"epoch": engine.global_steps}, storage_type=storage
            )
        checkpointer.wait_latest_checkpoint()
        expected, resumed = train(engine, 2), DeepSpeedCheckpointer(build(3, seed=1), folder)
        assert resumed.load_checkpoint(folder, "global_step2", load_module_only=True)[1] == {"epoch": 2}
        assert resumed.engine.global_steps == 0
        assert resumed.load_checkpoint(folder) == (f"{folder}/global_step3", {"epoch": 3})
        assert train(resumed.engine, 2) == pytest.approx(expected, rel=0.02)

    ranks(2, job)


def zero_config(stage):
    """Returns a config for Accelerate, which is told that DeepSpeed also trains on several CPU ranks."""
    import accelerate

    os.environ.update(ACCELERATE_USE_DEEPSPEED="true", LOCAL_WORLD_SIZE="2")
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_CPU)
    sizes = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    automatic = dict.fromkeys(
        ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"
    )
    return {**automatic, "zero_optimization": {"stage": stage, **sizes}}


@pytest.mark.parametrize("stage", [2, 3])
def test_the_trainer_resumes_bit_for_bit_and_loads_its_best_model(ranks, tmp_path, stage):
    def job(rank, name, dies_at=None):
        import transformers

        from flashckpt.integrations.transformers import Trainer
        from harness import die

        class Kill(transformers.TrainerCallback):
            def on_step_begin(self, arguments, state, control, **_):
                if state.global_step == dies_at:
                    dist.barrier()
                    die()

        (config := tmp_path / f"{rank}.json").write_text(json.dumps(zero_config(stage)))
        arguments = transformers.TrainingArguments(
            tmp_path / name,
            deepspeed=str(config),
            **{
                "max_steps": 8,
                "logging_steps": 1,
                "save_steps": 4,
                "eval_steps": 4,
                "eval_strategy": "steps",
            },
            **{"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 1e-2},
            **{"load_best_model_at_end": True, "optim": "adamw_torch"},
        )
        transformers.set_seed(0)
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=1, n_head=2)
        )
        data = [{"input_ids": row, "labels": row} for row in torch.randint(99, (40, 8))]
        trainer = Trainer(
            model, arguments, train_dataset=data, eval_dataset=data[:4], callbacks=[Kill()], memory_every=1
        )
        trainer.train()
        assert type(trainer.model_wrapped).__name__ == "DeepSpeedEngine"
        assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], trainer.resumed

    unbroken, _ = ranks(2, job, "unbroken")[0]
    ranks(2, job, "run", 6)
    losses, resumed = ranks(2, job, "run")[0]
    assert (losses, resumed.step, resumed.source) == (unbroken, 6, "memory")


def test_accelerate_resumes_bit_for_bit(ranks, folder):
    def job(_, seed):
        from accelerate import DeepSpeedPlugin

        from flashckpt.integrations.accelerate import Accelerator

        accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero_config(3)))
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(torch.randint(301, (24, 9)), batch_size=2, shuffle=True)
        torch.manual_seed(seed)
        optimizer = torch.optim.AdamW((net := Net()).parameters(), lr=1e-2)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        engine, optimizer, loader, scheduler = accelerator.prepare(net, optimizer, loader, scheduler)
        accelerator.load_state(folder, missing_ok=True)
        losses = []
        for batch in loader:
            accelerator.backward(loss := engine(batch))
            scheduler.step()
            losses.append(loss.item())
            if engine.global_steps == 3:
                accelerator.save_state(folder / "step_3")
        accelerator.wait_for_saves()
        return losses

    assert [losses[3:] for losses in ranks(2, job, 0)] == ranks(2, job, 1)
