"""Trains a small diffusers UNet to draw discs, with an average of its weights, under Accelerate.

    flashckpt run --max-restarts 3 examples/diffusers_ema.py runs/unet

Kill the worker: it goes on from the last save. A hook writes the average into each checkpoint, where
`UNet2DModel.from_pretrained(folder, subfolder="unet_ema")` opens it. `total_limit` removes old folders, with
the hook's files. It needs `accelerate` and `diffusers`.
"""

import argparse
import os

import torch
from accelerate.utils import ProjectConfiguration, set_seed
from diffusers import DDPMScheduler, EMAModel, UNet2DModel

from flashckpt.integrations.accelerate import Accelerator  # was: from accelerate import Accelerator

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--save-steps", type=int, default=20)
args = parser.parse_args()

project = ProjectConfiguration(args.folder, automatic_checkpoint_naming=True, total_limit=2)
on_gpu = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
accelerator = Accelerator(project_config=project, cpu=not on_gpu)

set_seed(0)
pixels = torch.cartesian_prod(torch.arange(16.0), torch.arange(16.0))
discs = (torch.cdist(4 + 8 * torch.rand(80, 2), pixels) < 4).view(-1, 1, 16, 16) * 2.0 - 1
blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
unet = UNet2DModel(16, in_channels=1, out_channels=1, block_out_channels=[32, 64], dropout=0.1, **blocks)
ema = EMAModel(unet.parameters(), model_cls=UNet2DModel, model_config=unet.config)
ema.to(accelerator.device)
optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-3)
loader = torch.utils.data.DataLoader(discs, batch_size=16, shuffle=True)
unet, optimizer, loader = accelerator.prepare(unet, optimizer, loader)
diffusion = DDPMScheduler()
set_seed(0, device_specific=True)  # each rank draws its own noise


def save_average(models, weights, folder):
    if accelerator.is_main_process:
        ema.save_pretrained(f"{folder}/unet_ema")


def load_average(models, folder):
    ema.load_state_dict(EMAModel.from_pretrained(f"{folder}/unet_ema", UNet2DModel).state_dict())
    ema.to(accelerator.device)


accelerator.register_save_state_pre_hook(save_average)
accelerator.register_load_state_pre_hook(load_average)
resumed = accelerator.load_state(missing_ok=True)
accelerator.print(f"starts from {resumed}", flush=True)

step = ema.optimization_step  # `resumed.step` counts saves, as the automatic names do
while step < args.steps:
    for images in loader:  # goes on where it was
        noise = torch.randn_like(images)
        times = torch.randint(len(diffusion), (len(images),), device=images.device)
        guess = unet(diffusion.add_noise(images, noise, times), times).sample
        loss = torch.nn.functional.mse_loss(guess, noise)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        ema.step(unet.parameters())
        step += 1
        accelerator.print(f"step {step} loss {loss.item()!r}", flush=True)
        if step % args.save_steps == 0 or step == args.steps:
            accelerator.save_state()
        if step == args.steps:
            break
accelerator.end_training()
