"""What users of the Trainer do with its checkpoints' folders."""

import json
import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TrainerCallback

import flashckpt
from flashckpt import CheckpointWarning
from flashckpt.integrations.transformers import Trainer
from harness import until
from harness.states import assert_same
from integrations.scripts.common import rank, seed
from integrations.scripts.hugging_face import gpt2, make, weights

PROMPT = torch.arange(8)[None]


def logits(model):
    with torch.no_grad():
        return model.eval()(PROMPT).logits


def checkpoints(folder):
    return sorted(path.name for path in Path(folder).glob("checkpoint-*"))


def assert_like_stock(ours, stock):
    """It has the stock checkpoint's files, but for those that only a resume needs, with the same weights."""
    resumable = {"optimizer.pt", "scheduler.pt", "rng_state.pth"}
    assert {
        path.name for path in Path(ours).iterdir() if not path.name.startswith(("save-", ".metadata"))
    } == {path.name for path in Path(stock).iterdir()} - resumable
    for file in Path(stock).rglob("*.safetensors"):
        found, expected = load_file(Path(ours, file.relative_to(stock))), load_file(file)
        assert_same(dict(sorted(found.items())), dict(sorted(expected.items())))
    for file in Path(stock).rglob("*config.json"):
        assert json.loads(Path(ours, file.relative_to(stock)).read_text()) == json.loads(file.read_text())


def tokenizer():
    return transformers.GPT2Tokenizer(vocab={"a": 0, "b": 1}, merges=[])


def whole_model(folder):
    for where, kind in ((f"{folder}-stock", transformers.Trainer), (folder, Trainer)):
        (trainer := make(where, kind, {"processing_class": tokenizer()}, max_steps=4, save_steps=2)).train()
    for name in ("checkpoint-2", "checkpoint-4"):
        assert_like_stock(f"{folder}/{name}", f"{folder}-stock/{name}")
    assert_same(logits(AutoModelForCausalLM.from_pretrained(f"{folder}/checkpoint-4")), logits(trainer.model))
    assert (
        transformers.TrainerState.load_from_json(f"{folder}/checkpoint-2/trainer_state.json").global_step == 2
    )


def sharded_model(folder):
    (trainer := make(folder, sharded=True, max_steps=3, save_strategy="no")).train()
    expected = logits(trainer.model)
    assert_same(logits(AutoModelForCausalLM.from_pretrained(f"{folder}/checkpoint-3")), expected)


def experts(folder):
    seed(0)
    sizes = {
        "hidden_size": 16,
        "moe_intermediate_size": 16,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    config = transformers.Qwen3MoeConfig(
        vocab_size=64, num_hidden_layers=1, num_experts=4, num_experts_per_tok=2, **sizes
    )
    (trainer := make(folder, model=transformers.Qwen3MoeForCausalLM(config), max_steps=2)).train()
    assert_same(logits(AutoModelForCausalLM.from_pretrained(f"{folder}/checkpoint-2")), logits(trainer.model))


def over_a_stock_run(folder):
    make(folder, transformers.Trainer, max_steps=2, learning_rate=0.5).train()
    gpt2().save_pretrained(f"{folder}/checkpoint-2", max_shard_size=5000)
    Path(folder, "checkpoint-2/notes.txt").touch()
    for rate in (0.01, 0.02):  # and then over our own
        (trainer := make(folder, max_steps=2, learning_rate=rate)).train(False)
        assert_same(
            logits(AutoModelForCausalLM.from_pretrained(f"{folder}/checkpoint-2")), logits(trainer.model)
        )
    left = os.listdir(f"{folder}/checkpoint-2")
    assert "notes.txt" in left and not [name for name in left if name.startswith(("model-", "optimizer"))]


class Noting(TrainerCallback):
    def on_save(self, args, state, control, **_):
        home = Path(args.output_dir, f"checkpoint-{state.global_step}")
        (home / "samples").mkdir()
        (home / "samples/text.txt").write_text("sample")
        (home / "generation_config.json").write_text('{"max_length": 77}')


def limit_and_best(folder):
    """The loss falls, so an early evaluation is the "best" by its greatest loss."""
    settings = {"eval_strategy": "steps", "eval_steps": 3, "save_steps": 3, "save_total_limit": 3}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    (stock := make(f"{folder}-stock", transformers.Trainer, {"callbacks": [Noting]}, **settings)).train()
    (trainer := make(folder, extra={"callbacks": [Noting]}, **settings)).train()
    best = trainer.state.best_model_checkpoint
    assert checkpoints(folder) == checkpoints(f"{folder}-stock") and trainer.state.best_global_step < 9
    assert best == stock.state.best_model_checkpoint.replace("-stock", "")
    assert_like_stock(best, stock.state.best_model_checkpoint)
    assert_same(weights(trainer.model), weights(stock.model))
    (again := make(f"{folder}-branch", **settings)).train(best)
    assert again.resumed.step == trainer.state.best_global_step


def subclasses(folder):
    class WithCard(transformers.Trainer):  # as TRL's are
        def _save_checkpoint(self, model, trial):
            Path(self.args.output_dir, "README.md").write_text(str(self.state.global_step))
            super()._save_checkpoint(model, trial)

    class WithOwnFiles(WithCard):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            shutil.copy(f"{output_dir}/model.safetensors", f"{output_dir}/second.safetensors")

    for base in (WithCard, WithOwnFiles):
        where = f"{folder}-{base.__name__}"
        make(f"{where}-stock", base, max_steps=2).train()
        make(where, type("Mine", (Trainer, base), {}), max_steps=2).train()
        assert Path(where, "README.md").read_text() == "2"
        assert_like_stock(f"{where}/checkpoint-2", f"{where}-stock/checkpoint-2")
        assert flashckpt.load(where, {}).step == 2


def limit_after_a_crash(folder):
    class Failing(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            assert state.global_step < 3

    settings = {"max_steps": 8, "save_steps": 4, "save_total_limit": 2}
    with pytest.raises(AssertionError):
        make(folder, extra={"callbacks": [Failing], "memory_every": 1}, **settings).train()
    until(Path(folder, "checkpoint-3/model.safetensors").exists)
    make(folder, **settings).train()
    assert checkpoints(folder) == ["checkpoint-4", "checkpoint-8"]


def files_of_callbacks(folder):
    class Writing(TrainerCallback):
        def on_save(self, args, state, control, **_):
            for name in ("trainer_state.json", *own):
                Path(folder, "checkpoint-1", name).write_text("mine")

    own = ("model.safetensors", "optimizer.pt")
    make(folder, transformers.Trainer, max_steps=1).train()
    make(folder, extra={"callbacks": [Writing]}, max_steps=1).train(False)
    assert [Path(folder, "checkpoint-1", name).read_text() for name in own] == ["mine", "mine"]


def half_a_folder(folder):
    """The Trainer itself has written the weights, and the job ends before the save."""

    class Own(Trainer):
        def _save(self, *arguments, **options):
            super()._save(*arguments, **options)
            if self.state.global_step == 4:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make(folder, Own, save_steps=2).train()
    with pytest.raises(flashckpt.AbsentError, match=r"never complete.*checkpoint-2"):
        make(folder, Own).train(f"{folder}/checkpoint-4")


def interrupted(folder):
    class Interrupting(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if stops and state.global_step == stops[0]:
                raise KeyboardInterrupt(stops.pop(0))

    (unbroken := make(f"{folder}-unbroken", max_steps=9)).train()
    stops, trainer = [7], make(folder, extra={"callbacks": [Interrupting], "memory_every": 3}, max_steps=9)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.train()
    assert trainer.resumed.step == 6
    assert_same(weights(trainer.model), weights(unbroken.model))
    stops, trainer = [2], make(f"{folder}-early", extra={"callbacks": [Interrupting]}, max_steps=3)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    with pytest.warns(CheckpointWarning, match="ended at step 2, before its first save"):
        trainer.train()


def another_experiment(folder):
    make(folder, max_steps=2).train()
    with pytest.warns(
        CheckpointWarning, match=r"learning_rate was 0.01 and is now 0.3.*resume_from_checkpoint=False"
    ):
        make(folder, max_steps=3, learning_rate=0.3).train()
    with pytest.warns(CheckpointWarning, match=r"learning_rate was 0.01"):
        make(folder, max_steps=4, learning_rate=0.3).train()
    make(folder, model=AutoModelForCausalLM.from_pretrained(f"{folder}/checkpoint-4"), max_steps=5).train()
    (model := gpt2()).config.layer_norm_epsilon = 0.5
    with pytest.warns(CheckpointWarning, match="layer_norm_epsilon was"):
        make(folder, model=model, max_steps=6).train()
    wider = transformers.GPT2LMHeadModel(transformers.GPT2Config(**{**gpt2().config.to_dict(), "n_embd": 32}))
    with pytest.raises(flashckpt.MismatchError, match=r"another experiment.*another output_dir"):
        make(folder, model=wider).train()


def omitting_a_whole_models_layers(folder):
    class Thawing(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            model.transformer.h.requires_grad_(state.global_step > 0)

    (model := gpt2()).transformer.h.requires_grad_(False)
    extra = {"checkpointer_options": {"frozen": "omit"}, "callbacks": [Thawing]}
    with pytest.warns(CheckpointWarning, match=r"gets no model.safetensors"):
        make(folder, extra=extra, model=model, max_steps=2, save_steps=1).train()
    assert not list(Path(folder).glob("checkpoint-1/*.safetensors"))
    assert_same(logits_of(f"{folder}/checkpoint-2"), logits(model))


def train(folder, steps, warning=None):
    with pytest.warns(CheckpointWarning, match=warning) if warning and not rank() else nullcontext():
        (trainer := make(folder, max_steps=steps, save_steps=1, lr_scheduler_type="constant")).train()
    return logits(trainer.model)


def logits_of(folder):
    return logits(AutoModelForCausalLM.from_pretrained(folder))
