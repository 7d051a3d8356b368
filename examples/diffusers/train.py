"""A tiny diffusion model learns to draw discs, under Accelerate, with a moving average (EMA) of its weights."""

import os
from pathlib import Path

import torch
from accelerate import Accelerator
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel
from torch import nn
from torch.utils.data import Dataset

from steadystep.integrations.accelerate import Run

SIDE, TIMESTEPS = 8, 1000


class Discs(Dataset):
    """Each sample brings its noise and its timestep. Drawn in the loop, they would depend on the job's size."""

    def __init__(self, count=110):
        generator = torch.Generator().manual_seed(0)
        centres = 2 + (SIDE - 5) * torch.rand(count, 2, generator=generator)
        pixels = torch.cartesian_prod(*[torch.arange(SIDE)] * 2).to(centres.dtype)
        self.images = (2.5 - torch.cdist(centres, pixels)).tanh().view(count, 1, SIDE, SIDE)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], torch.randn(1, SIDE, SIDE), torch.randint(TIMESTEPS, ())


def build_unet():
    torch.manual_seed(0)
    return UNet2DModel(
        sample_size=SIDE,
        in_channels=1,
        out_channels=1,
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )


def main():
    accelerator = Accelerator()
    unet, noising = build_unet(), DDPMScheduler(TIMESTEPS)
    ema = EMAModel(unet.parameters())
    model, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters()))

    run = Run(accelerator, model, optimizer, Discs(), state={"ema": ema})
    ema.to(accelerator.device)  # after the Run, which may have loaded it on the CPU
    for images, noise, timesteps in run.batches():
        with accelerator.accumulate(model):
            predicted = model(noising.add_noise(images, noise, timesteps), timesteps).sample
            run.backward(nn.functional.mse_loss(predicted, noise))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:  # once a step, and on every process
            ema.step(unet.parameters())

    if accelerator.is_main_process:
        ema.copy_to(unet.parameters())
        DDPMPipeline(unet, noising).save_pretrained(Path(os.environ["STEADYSTEP_OUTPUT_DIR"]) / "pipeline")


if __name__ == "__main__":
    main()
