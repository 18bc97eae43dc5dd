"""Fine-tuning with PEFT."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import flashckpt
from flashckpt import Checkpointer, CheckpointWarning
from flashckpt.cli import export
from flashckpt.integrations.transformers import Trainer
from harness.states import assert_same
from integrations.scripts.common import seed
from integrations.scripts.hugging_face import gpt2, make
from integrations.scripts.pretrained import assert_like_stock, logits

LORA = {"task_type": "CAUSAL_LM", "r": 2, "fan_in_fan_out": True, "target_modules": ["c_attn"]}
CONFIGS = {
    "lora": lambda: peft.LoraConfig(**LORA),
    "dora with extras": lambda: peft.LoraConfig(**LORA, use_dora=True, bias="all", modules_to_save=["ln_f"]),
    "own biases": lambda: peft.LoraConfig(**LORA, bias="lora_only"),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM", fan_in_fan_out=True),
    "prompt": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


def base():
    config = transformers.GPT2Config(**{**gpt2().config.to_dict(), "n_positions": 16})
    seed(0)
    return transformers.GPT2LMHeadModel(config)


def tuned(method="lora"):
    return peft.get_peft_model(base(), CONFIGS[method]())


def exported(folder, key):
    options = {"step": None, "dtype": None, "shard_size": None, "omit_tied": False, "allow_pickle": False}
    export.report(folder, out := f"{folder}-export-{key}/", key=key, as_json=False, **options)
    return out


def under_the_trainer(folder, method, frozen):
    make(f"{folder}-stock", transformers.Trainer, model=tuned(method), max_steps=3).train()
    options = {"checkpointer_options": {"frozen": frozen}}
    (trainer := make(folder, Trainer, options, model=tuned(method), max_steps=3)).train()
    assert_like_stock(f"{folder}/checkpoint-3", f"{folder}-stock/checkpoint-3")
    for path in [f"{folder}/checkpoint-3", *([] if method == "prompt" else [exported(folder, "model")])]:
        assert_same(logits(peft.PeftModel.from_pretrained(base(), path)), logits(trainer.model))
    if method == "prompt":
        with pytest.raises(flashckpt.UsageError, match=r"^Only PEFT can write"):
            exported(folder, "model")
    (again := make(folder, Trainer, options, model=tuned(method), max_steps=4)).train()
    assert again.resumed.step == 3


def another_base(folder):
    for frozen, noticed in (
        ("keep", pytest.warns(CheckpointWarning)),
        ("omit", pytest.raises(flashckpt.MismatchError)),
    ):
        options = {"checkpointer_options": {"frozen": frozen}}
        make(folder + frozen, Trainer, options, model=tuned(), max_steps=1).train()
        with noticed as found:
            (repaired := tuned()).get_input_embeddings().weight.data[-1, -1] += 1
            make(folder + frozen, Trainer, options, model=repaired, max_steps=2).train()
        message = str(found.value if frozen == "omit" else found.pop(CheckpointWarning).message)
        assert "frozen weights" in message and "another output_dir" in message


def random_head(folder):
    for steps in (1, 2):
        (model := base()).transformer.ln_f.weight.data += steps
        model = peft.get_peft_model(model, peft.LoraConfig(**LORA, modules_to_save=["ln_f"]))
        (
            trainer := make(
                folder, Trainer, {"checkpointer_options": {"frozen": "omit"}}, model=model, max_steps=steps
            )
        ).train()
    assert trainer.resumed.step == 1


def in_a_plain_loop(folder, method):
    model = tuned(method)
    model.add_adapter("second", CONFIGS["lora"]())
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(f"{folder}-stock")
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, {"model": model, "bare": model.state_dict()})
    for key in ("model", ""):
        out = exported(folder, key)
        assert_same(logits(peft.PeftModel.from_pretrained(base(), out)), logits(model))
        for file in ("adapter_model.safetensors", "second/adapter_model.safetensors"):
            stock = load_file(Path(f"{folder}-stock", file))  # which has the bias of a saved module twice
            assert load_file(Path(out, file)).keys() == {key for key in stock if "modules_to_save" not in key}
    with pytest.raises(flashckpt.UsageError, match="has LoRA weights"):
        exported(folder, "bare")
