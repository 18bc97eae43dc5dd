"""Training scripts as Accelerate's users write them."""

import os
from pathlib import Path

import accelerate
import pytest
import torch
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration
from torch.utils.data import DataLoader

import flashckpt
from flashckpt.integrations.accelerate import Accelerator
from harness.states import assert_same
from integrations.scripts.common import (
    BATCH,
    EPOCHS,
    STEPS_PER_EPOCH,
    Diary,
    Samples,
    dataset,
    loss_of,
    network,
)


class Average:
    def __init__(self):
        self.value = torch.zeros(())

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def train(folder, diary, *, flash=True, stop=None, data="shuffled", skip=False, disk_every=100, **loading):
    stateful, accumulate = loading.pop("stateful", False), loading.pop("accumulate", 1)
    config = DataLoaderConfiguration(
        use_stateful_dataloader=stateful, use_seedable_sampler=data == "seedable"
    )
    # With stateful loaders the random stream is not Accelerate's own, so the reference only leaves out saves.
    kind, extra = (
        (Accelerator, {"disk_every": disk_every}) if flash or stateful else (accelerate.Accelerator, {})
    )
    accelerator = kind(cpu=True, dataloader_config=config, gradient_accumulation_steps=accumulate, **extra)
    accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=3)  # Accelerate makes one only on GPUs
    diary, model, average = Diary(diary, stop), network(), Average()
    batches = STEPS_PER_EPOCH * accumulate
    samples = dataset(data, batches)
    loader = DataLoader(samples, BATCH, shuffle=data != "stream", **loading)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    model, optimizer, loader, scheduler, held_out = accelerator.prepare(
        model, optimizer, loader, scheduler, DataLoader(Samples(3), BATCH)
    )
    accelerator.register_for_checkpointing(average)
    diary.start(resumed := flash and accelerator.load_state(folder, missing_ok=True))
    step = resumed.step if resumed else 0
    for _ in range(step // STEPS_PER_EPOCH, EPOCHS):
        done = step % STEPS_PER_EPOCH * accumulate
        for batch in accelerator.skip_first_batches(loader, done) if skip and done else loader:
            with accelerator.accumulate(model):
                loss = loss_of(model, batch)
                average.value = average.value / 2 + loss.detach()
                diary.note(step + 1, batch["id"], average.value + accelerator.scaler.get_scale() / 2**16)
                accelerator.backward(loss)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                step += 1
                average.value = average.value + next(iter(held_out))["id"].sum()
                if flash:
                    accelerator.save_state(f"{folder}/step_{step}")
    accelerator.end_training()


def mixture_of_experts(folder, steps, *, load=False, save=False):
    """Experts are spread over the ranks, and FSDP2 shards the rest."""
    from accelerate.state import PartialState
    from torch.distributed.tensor import DTensor
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM
    from transformers.distributed import DistributedConfig

    ranks, rank = torch.distributed.get_world_size(), torch.distributed.get_rank()
    weights = Path(folder).with_name("weights")
    config = Qwen3MoeConfig(
        vocab_size=64,
        hidden_size=32,
        moe_intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        num_experts=4,
        num_experts_per_tok=2,
        attention_dropout=0.1,
    )
    torch.manual_seed(0)
    Qwen3MoeForCausalLM(config).save_pretrained(weights)
    torch.distributed.barrier()
    parallel = DistributedConfig(tp_size=ranks, ep_size=ranks, tp_plan={})
    model = Qwen3MoeForCausalLM.from_pretrained(weights, distributed_config=parallel).train()
    experts = [layer.mlp.experts for layer in model.model.layers]
    accelerator = Accelerator(cpu=True)
    # On CPUs Accelerate drops FSDP without a word, so it is put back by hand.
    accelerator.state.distributed_type = accelerate.DistributedType.FSDP
    PartialState._shared_state["distributed_type"] = accelerate.DistributedType.FSDP
    accelerator.state.device = torch.device("cpu")
    accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        transformer_cls_names_to_wrap=["Qwen3MoeDecoderLayer"],
        ignored_modules=experts,
    )
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, foreach=False)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    tokens = torch.randint(64, (4 * BATCH * ranks, 8))
    model, optimizer, scheduler, loader = accelerator.prepare(
        model, optimizer, scheduler, DataLoader(tokens, BATCH, shuffle=True)
    )
    assert isinstance(model, torch.distributed.fsdp.FSDPModule)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    assert [len(part.gate_up_proj.to_local()) for part in experts] == [4 // ranks] * 2
    assert len(model.lm_head.weight.to_local()) == 64 // ranks
    torch.manual_seed(rank)
    resumed, losses = load and accelerator.load_state(folder), []
    for _, batch in zip(range(steps), loader):
        accelerator.backward(loss := model(input_ids=batch, labels=batch).loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if save:
        accelerator.save_state(folder)
    return losses, resumed and resumed.source


def small(kind=Accelerator, **options):
    accelerator, model = kind(cpu=True, **options), network()
    loader = DataLoader(Samples(20), BATCH, shuffle=True)
    return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)


def take(accelerator, model, optimizer, loader, steps):
    ids = []
    for _, batch in zip(range(steps), loader):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        ids += batch["id"].tolist()
    return ids


def weights(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def automatic_naming(folder):
    def start():
        project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=2)
        return small(project_config=project)

    accelerator, model, *rest = start()
    for _ in range(4):
        take(accelerator, model, *rest, 1)
        last = accelerator.save_state()
    accelerator.end_training()
    expected = weights(model)
    accelerator, model, *rest = start()
    assert accelerator.load_state().folder == last.name == "checkpoint_3"
    assert_same(weights(model), expected)
    assert accelerator.save_state().name == "checkpoint_4"
    accelerator.end_training()
    assert sorted(os.listdir(last.parent)) == ["_flashckpt", "checkpoint_3", "checkpoint_4"]


def chosen_folders(folder):
    accelerator, model, *rest = small()
    saved = {}
    for name in ("epoch_0", "best", "epoch_1", "best"):
        take(accelerator, model, *rest, 1)
        (accelerator.save_state(f"{folder}/{name}") / "notes.txt").write_text("the script's own")
        saved[name] = weights(model)
    accelerator.wait_for_saves()
    os.rename(f"{folder}/epoch_0", f"{folder}/renamed")
    saved["renamed"], saved[""] = saved.pop("epoch_0"), saved["epoch_1"]
    for name, expected in saved.items():
        accelerator.load_state(f"{folder}/{name}")
        assert_same(weights(model), expected)
    assert sorted(os.listdir(f"{folder}/best")) == ["_flashckpt", "latest", "notes.txt"]
    with pytest.raises(flashckpt.CheckpointError, match="epoch_7 has no save"):
        accelerator.load_state(f"{folder}/epoch_7")
    accelerator.end_training()


def skipping(folder):
    accelerator, *parts = small()
    loader = parts[-1]
    used = take(accelerator, *parts, 15)
    accelerator.save_state(folder)
    accelerator.load_state(folder)
    loader.dataset.loaded = 0
    rest = take(accelerator, *parts, 99)
    assert sorted(used + rest) == list(range(40))
    assert loader.dataset.loaded == len(rest) + 2 * BATCH
    accelerator.load_state(folder)
    with pytest.warns(flashckpt.CheckpointWarning, match="after 15 batches.*skips 18"):
        assert len(list(accelerator.skip_first_batches(loader, 18))) == 2
    accelerator.load_state(folder)
    with pytest.warns(flashckpt.CheckpointWarning, match="uses a copy"):
        assert len(take(accelerator, *parts[:2], accelerate.skip_first_batches(loader, 15), 99)) == len(rest)
    assert len(list(loader)) == 20
    accelerator.end_training()


def hooks(folder):
    accelerator, *_ = small()
    seen = []
    accelerator.register_save_state_pre_hook(lambda models, _, where: Path(where, "extra").write_text("mine"))
    accelerator.register_load_state_pre_hook(
        lambda models, where: seen.append(Path(where, "extra").read_text())
    )
    accelerator.save_state(f"{folder}/checkpoint-1")
    accelerator.load_state(folder)
    assert seen == ["mine"]
    with pytest.raises(flashckpt.CheckpointError, match="every save must be DISK"):
        accelerator.save_state(f"{folder}/checkpoint-2", storage=flashckpt.MEMORY)
    accelerator.end_training()


def switching(folder):
    accelerator, model, *rest = small(accelerate.Accelerator)
    accelerator.register_for_checkpointing(Average())
    take(accelerator, model, *rest, 2)
    accelerator.save_state(f"{folder}/step_2")
    expected = weights(model)
    accelerator, model, *rest = small()
    accelerator.register_for_checkpointing(Average())
    with pytest.raises(flashckpt.CheckpointError, match="allow_pickle"):
        accelerator.load_state(folder, missing_ok=True)
    accelerator.end_training()
    accelerator, model, *rest = small(checkpointer_options={"allow_pickle": True})
    accelerator.register_for_checkpointing(Average())
    assert accelerator.load_state(folder).step == 2
    assert_same(weights(model), expected)
    accelerator.end_training()


def refusals(folder):
    with pytest.raises(flashckpt.CheckpointError, match="no option 'keep'"):
        small(checkpointer_options={"keep": 1})
    with pytest.raises(flashckpt.CheckpointError, match="save_on_each_node"):
        small(project_config=ProjectConfiguration(save_on_each_node=True))
    accelerator, *parts = small(gradient_accumulation_steps=2)
    with pytest.raises(flashckpt.CheckpointError, match="missing_ok=True"):
        accelerator.load_state(folder)
    with pytest.raises(flashckpt.CheckpointError, match="exclude_frozen_parameters"):
        accelerator.save_state(folder, exclude_frozen_parameters=True)
    with pytest.raises(flashckpt.CheckpointError, match="weights_only"):
        accelerator.load_state(folder, load_kwargs={"weights_only": False})
    take(accelerator, *parts, 1)
    accelerator.register_for_checkpointing(Average())
    with pytest.warns(flashckpt.CheckpointWarning, match="gradients accumulate"):
        accelerator.save_state(folder)
    accelerator.end_training()
    accelerator, *parts = small()
    with pytest.raises(flashckpt.CheckpointError, match="1 registered objects, and 0"):
        accelerator.load_state(folder)
    accelerator.end_training()


def shared_bytes(folder):
    accelerator, model, *_ = small()
    accelerator.save_state(f"{folder}/step_0")
    accelerator.end_training()
    return sum(parameter.nbytes for parameter in model.parameters())
