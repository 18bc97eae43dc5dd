"""Training scripts as the Trainer's users write them."""

import os
from contextlib import nullcontext

import pytest
import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments
from transformers.distributed import DistributedConfig
from transformers.trainer_utils import get_last_checkpoint

import flashckpt
from flashckpt.integrations.transformers import Seq2SeqTrainer, Trainer
from harness.states import assert_same
from integrations.scripts.common import BATCH, EPOCHS, STEPS_PER_EPOCH, Diary, rank, ranks, seed


def tokens(batches):
    rows = torch.randint(64, (batches * BATCH * ranks(), 8), generator=torch.Generator().manual_seed(3))
    return [{"input_ids": row} for row in rows]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[number] for number in torch.randperm(len(self.rows)).tolist())


def masked(rows):
    """Draws from the global generator, as the collators for masked language models do."""
    ids = torch.stack([row["input_ids"] for row in rows])
    return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(ids.shape) < 0.2, -100)}


def gpt2():
    seed(0)
    sizes = {"n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(vocab_size=64, bos_token_id=0, eos_token_id=0, **sizes))


def sharded_llama(folder):
    """Transformers applies FSDP2 as it loads."""
    seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, attention_dropout=0.1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(where := f"{folder}-weights")
    torch.distributed.barrier()
    parallel = DistributedConfig(fsdp_size=ranks())
    model = transformers.LlamaForCausalLM.from_pretrained(where, distributed_config=parallel)
    assert len(model.lm_head.weight.to_local()) == 64 // ranks()
    return model


def make(
    folder,
    kind=Trainer,
    extra=(),
    stream=False,
    sharded=False,
    arguments=TrainingArguments,
    model=None,
    **settings,
):
    defaults = {"num_train_epochs": EPOCHS, "learning_rate": 0.01, "logging_steps": 3, "disable_tqdm": True}
    batches = {"per_device_train_batch_size": BATCH, "per_device_eval_batch_size": BATCH}
    args = arguments(folder, use_cpu=True, report_to=[], **batches, **{**defaults, **settings})
    rows = tokens(STEPS_PER_EPOCH * args.gradient_accumulation_steps)
    data = {"train_dataset": Stream(rows) if stream else rows, "eval_dataset": tokens(1)}
    return kind(
        sharded_llama(folder) if sharded else model or gpt2(),
        args,
        data_collator=masked,
        **data,
        **dict(extra),
    )


def train(folder, diary, *, flash=True, stop=None, resume=None, memory_every=1, rescue=True, **settings):
    diary = Diary(diary, stop)

    class Noting(Trainer if flash else transformers.Trainer):
        def training_step(self, model, inputs, *arguments):
            loss = super().training_step(model, inputs, *arguments)
            logged = [entry["loss"] for entry in self.state.log_history if "loss" in entry]
            diary.note(self.state.global_step + 1, f"{inputs['input_ids'].tolist()} {logged}", loss)
            return loss

    class Start(TrainerCallback):
        def on_train_begin(self, *_, **__):
            diary.start(getattr(trainer, "resumed", None))

    extra = {"memory_every": memory_every, "checkpointer_options": {"rescue": rescue}} if flash else {}
    settings |= {} if flash else {"save_strategy": "no"}
    trainer = make(
        folder if flash else f"{folder}-stock", Noting, extra, **{"eval_strategy": "epoch", **settings}
    )
    trainer.add_callback(Start)
    trainer.train(resume_from_checkpoint=resume if flash else None)


def weights(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def finished():
    return (
        nullcontext()
        if rank()
        else pytest.warns(flashckpt.CheckpointWarning, match="nothing is left to train")
    )


def final_model(folder):
    trainer = make(folder, save_steps=4, save_total_limit=2)
    trainer.train()
    trainer.save_model()
    torch.distributed.barrier()
    assert_same(weights(GPT2LMHeadModel.from_pretrained(folder)), weights(trainer.model))
    again = make(folder, save_steps=4, save_total_limit=2)
    with finished():
        again.train()
    assert (again.resumed.step, again.state.global_step) == (15, 15)
    assert_same(weights(again.model), weights(trainer.model))
    return (
        sorted(name for name in os.listdir(folder) if name.startswith("checkpoint")) if not rank() else None
    )


def chosen_checkpoint(folder):
    first = make(folder, save_steps=7)
    first.train()
    for where in (folder, f"{folder}-branch"):
        trainer = make(where, save_steps=7)
        trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-7")
        assert trainer.resumed.step == 7
        assert_same(weights(trainer.model), weights(first.model))
    afresh = make(folder, max_steps=1)
    afresh.train(resume_from_checkpoint=False)
    assert (afresh.resumed, afresh.state.global_step) == (None, 1)
    with pytest.raises(flashckpt.CheckpointError, match="checkpoint-8 has no save"):
        make(folder).train(resume_from_checkpoint=f"{folder}/checkpoint-8")
    os.mkdir(f"{folder}/checkpoint-21")  # as a crash in the middle of a save leaves it
    with pytest.warns(flashckpt.CheckpointWarning, match="checkpoint-21 was never complete"):
        (trainer := make(folder, max_steps=2)).train(get_last_checkpoint(folder))
    assert trainer.resumed.step == 1


def switching(folder):
    make(folder, transformers.Trainer, max_steps=5).train()
    trainer = make(folder, max_steps=7)
    result = trainer.train(resume_from_checkpoint=True)
    assert (trainer._initial_global_step, result.global_step) == (5, 7)
    again = make(folder, max_steps=8)
    again.train(resume_from_checkpoint=True)
    assert again.resumed.step == 7


def best_model(folder):
    """The loss falls, so the first evaluation is the "best" by its greatest loss."""
    settings = {"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 1}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    stock = make(f"{folder}-stock", transformers.Trainer, **settings)
    stock.train()
    assert stock.state.best_global_step < 15
    for expectation in (nullcontext(), finished()):
        trainer = make(folder, **settings)
        with expectation:
            trainer.train()
        assert_same(weights(trainer.model), weights(stock.model))
    assert trainer.resumed.step == 15


def callback_state(folder):
    def job(epochs):
        callback = transformers.EarlyStoppingCallback(early_stopping_patience=9)
        settings = {"eval_strategy": "epoch", "metric_for_best_model": "loss", "num_train_epochs": epochs}
        settings |= {"restore_callback_states_from_checkpoint": True, "save_strategy": "epoch"}
        callback.early_stopping_threshold = 99  # so that every evaluation after the first counts
        trainer = make(folder, extra={"callbacks": [callback]}, **settings)
        trainer.train()
        return trainer.pop_callback(type(callback)).early_stopping_patience_counter

    return job(2), job(3)


def sequence_to_sequence(folder):
    for steps in (2, 3):
        trainer = make(
            folder, Seq2SeqTrainer, arguments=transformers.Seq2SeqTrainingArguments, max_steps=steps
        )
        trainer.train()
    return trainer.resumed.step, isinstance(trainer, transformers.Seq2SeqTrainer)


def refusals(folder):
    for name in ("save_only_model", "save_on_each_node", "enable_jit_checkpoint"):
        with pytest.raises(flashckpt.CheckpointError, match=name):
            make(folder, **{name: True})
    with pytest.raises(flashckpt.CheckpointError, match="memory_every"):
        make(folder, extra={"memory_every": 0})
