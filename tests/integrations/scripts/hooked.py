"""Accelerate scripts in the manner of diffusers' examples, with hooks and their own pruning."""

import os
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from accelerate.utils import ProjectConfiguration
from torch.utils.data import DataLoader

import flashckpt
from flashckpt.integrations import accelerate_calls
from flashckpt.integrations.accelerate import Accelerator
from harness import die, until
from harness.states import assert_same, with_frozen_base
from integrations.scripts.common import BATCH, Samples, network, rank, seed


def prepared(model, **options):
    accelerator = Accelerator(cpu=True, **options)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad])
    wrapped, optimizer = accelerator.prepare(model, optimizer)

    def save_hook(models, weights, output_dir):
        weights.pop()
        if accelerator.is_main_process:
            os.makedirs(f"{output_dir}/unet", exist_ok=True)
            torch.save(model[-1].state_dict(), f"{output_dir}/unet/adapter.pt")

    accelerator.register_save_state_pre_hook(save_hook)
    accelerator.register_load_state_pre_hook(
        lambda models, input_dir: models.pop()[-1].load_state_dict(torch.load(f"{input_dir}/unet/adapter.pt"))
    )
    return accelerator, wrapped, optimizer


def listed(folder):
    return sorted(
        (name for name in os.listdir(folder) if name.startswith("checkpoint")), key=lambda n: int(n[11:])
    )


def popped_model(folder):
    accelerator, model, optimizer = prepared(with_frozen_base())
    accelerator.backward(model(torch.ones(600)).sum())
    optimizer.step()
    accelerator.save_state(f"{folder}/checkpoint-1")
    accelerator.end_training()
    (new := with_frozen_base(1, 1))[0].bfloat16()
    base = new[0].weight.data.clone()
    accelerator, _, new_optimizer = prepared(new)
    assert accelerator.load_state(folder).step == 1
    assert_same(new[0].weight.data, base)
    assert_same(new[1].state_dict(), model[1].state_dict())
    assert_same(new_optimizer.state_dict()["state"], optimizer.state_dict()["state"])


def frozen_average(folder):
    def start():
        accelerator = Accelerator(cpu=True, checkpointer_options={"frozen": "omit"})
        return accelerator, *accelerator.prepare(with_frozen_base(), network().requires_grad_(False))

    accelerator, _, average = start()
    average[0].weight.data += 1
    accelerator.save_state(f"{folder}/checkpoint-1")
    accelerator.end_training()
    assert max(f.stat().st_size for f in Path(folder).glob("*/*")) < 200_000
    accelerator, _, fresh = start()
    accelerator.load_state(folder)
    assert_same(fresh.state_dict(), average.state_dict())


def own_pruning(folder, limit, killed=False):
    accelerator, model, _ = prepared(network())
    os.makedirs(folder, exist_ok=True)
    for step in range(1, 13):
        accelerator.backward(model(torch.ones(136)).sum())
        if accelerator.is_main_process:
            for name in listed(folder)[: max(0, len(listed(folder)) - limit + 1)]:
                shutil.rmtree(f"{folder}/{name}")
        accelerator.save_state(f"{folder}/checkpoint-{step}")
        assert rank() or len(listed(folder)) == min(step, limit)
    if killed:
        assert list(Path(folder).glob("checkpoint-12/*.manifest.json"))
        die()
    accelerator.wait_for_saves()
    return listed(folder)


def total_limit(folder):
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=2)
    accelerator, *_ = prepared(network(), project_config=project)
    for _ in range(5):
        accelerator.save_state()
    accelerator.end_training()
    return listed(f"{folder}/checkpoints")


def uncommitted_folder(folder):
    accelerator, *_ = prepared(network())
    accelerator.save_state(f"{folder}/checkpoint-1")
    shutil.copytree(f"{folder}/checkpoint-1/unet", f"{folder}/checkpoint-2/unet")
    for missing_ok in (False, True):
        with pytest.raises(flashckpt.AbsentError, match=r"newest sound one is .*checkpoint-1:"):
            accelerator.load_state(f"{folder}/checkpoint-2", missing_ok=missing_ok)


def own_skipping(folder):
    def epoch(done, save_at, **loading):
        seed(done)
        accelerator, seen = Accelerator(cpu=True), []
        loader = accelerator.prepare(DataLoader(Samples(8, noisy=True), BATCH, shuffle=True))
        if done:
            accelerator.load_state(f"{folder}/step_{done}", **loading)
        for step, batch in enumerate(loader, 1):
            if loading and step <= done:
                continue
            seen.append((batch["id"].tolist(), batch["x"].sum().item(), torch.rand(()).item()))
            if step == save_at:
                accelerator.save_state(f"{folder}/step_{step}")
        accelerator.end_training()
        return seen

    unbroken = epoch(0, 3)
    assert epoch(3, 5, resume_loaders=False) == unbroken[3:]
    assert epoch(5, None) == unbroken[5:]


def main_process_alone(folder):
    accelerate_calls._PATIENCE = 0.2
    accelerator, *_ = prepared(network())
    warnings.simplefilter("always")
    warnings.showwarning = lambda message, *_: Path(f"{folder}-warning").write_text(str(message))
    if not accelerator.is_main_process:
        until(lambda: os.path.exists(f"{folder}-warning") and Path(f"{folder}-warning").read_text())
    accelerator.save_state(f"{folder}/checkpoint-1")
    accelerator.wait_for_saves()
    return Path(f"{folder}-warning").read_text()


def swapped_weights(folder):
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=1)
    accelerator, model, _ = prepared(
        network(), project_config=project, checkpointer_options={"overlap": True}
    )
    expected = model[0].weight.data.clone()
    accelerator.save_state()
    accelerator.wait_captured()
    model[0].weight.data.zero_()
    accelerator.end_training()
    assert_same(flashckpt.load(f"{folder}/checkpoints")["model"]["0.weight"], expected)
