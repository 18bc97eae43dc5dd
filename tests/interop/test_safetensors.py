"""Folders that `save_pretrained` wrote, and broken ones."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import flashckpt
from flashckpt import DamagedError, MismatchError, UsageError
from harness import run_ranks


def llama(seed):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=101, tie_word_embeddings=True, **sizes))


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_a_pretrained_folder_with_tied_weights_fills_a_model(folder, shard_size):
    (saved := llama(0)).save_pretrained(folder, max_shard_size=shard_size)
    restored = flashckpt.load(folder, fresh := llama(1))
    assert (restored.missing, restored.unexpected) == ([], [])
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_file_loads_into_fsdp2_also_through_a_link_to_a_name_without_a_suffix(tmp_path):
    def network():
        return nn.Sequential(nn.Linear(7, 13), nn.BatchNorm1d(13))

    def job(_):
        from torch.distributed.fsdp import fully_shard

        flashckpt.load(tmp_path / "model.safetensors", model := fully_shard(network()))
        return model[0].weight.full_tensor().tolist()

    save_file((saved := network()).state_dict(), tmp_path / "blob")
    os.symlink(tmp_path / "blob", tmp_path / "model.safetensors")
    assert run_ranks(2, job) == [saved[0].weight.tolist()] * 2
    torch.testing.assert_close(flashckpt.load(tmp_path), load_file(tmp_path / "blob"), rtol=0, atol=0)


def remap(folder, **weight_map):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("harm", "error", "cause"),
    [
        (lambda at: edit(at / "b.safetensors", lambda data: data[:-1]), DamagedError, "its header describes"),
        (lambda at: edit(at / "b.safetensors", lambda data: data[:20]), DamagedError, "cut short"),
        (
            lambda at: edit(at / "b.safetensors", lambda _: b"version https://git-lfs"),
            DamagedError,
            "git lfs pull",
        ),
        (
            lambda at: edit(at / "b.safetensors", lambda data: data.replace(b"[3]", b"[4]")),
            DamagedError,
            "place of bias",
        ),
        (lambda at: (at / "b.safetensors").unlink(), DamagedError, "b.safetensors"),
        (
            lambda at: remap(at, weight="a.safetensors", bias="a.safetensors"),
            DamagedError,
            "bias in a.safetensors",
        ),
        (
            lambda at: remap(at, weight="a.safetensors", bias="../b.safetensors"),
            DamagedError,
            "outside its folder",
        ),
        (lambda at: remap(at, weight="a.safetensors"), MismatchError, "lacks bias"),
        (lambda at: (at / "model.safetensors.index.json").unlink(), UsageError, "lacks their index"),
        (
            lambda at: save_file({"bias": torch.ones(3).half()}, at / "b.safetensors"),
            MismatchError,
            "float16",
        ),
    ],
)
def test_a_broken_folder_is_named_and_the_model_is_unchanged(tmp_path, harm, error, cause):
    save_file({"weight": torch.ones(3, 2)}, tmp_path / "a.safetensors")
    save_file({"bias": torch.ones(3)}, tmp_path / "b.safetensors")
    remap(tmp_path, weight="a.safetensors", bias="b.safetensors")
    harm(tmp_path)
    before = (model := nn.Linear(2, 3)).weight.clone()
    with pytest.raises(error, match=cause):
        flashckpt.load(tmp_path, model)
    assert torch.equal(model.weight, before)
