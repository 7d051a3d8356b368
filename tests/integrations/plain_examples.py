"""An example's model and data in a plain torch loop: one process, one pass a step, and no framework's training code.

python plain_examples.py NAME FILE
"""

import runpy
import sys
from pathlib import Path

import torch
from torch import nn

from steadystep.contract.order import sample_seed
from support.training import batches_of, cosine

name, file = sys.argv[1:]
example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / name / "train.py"))


def train(model, batches, loss_of):
    """Yields each step's rate and loss, once its update is made."""
    optimizer, rate_after = torch.optim.AdamW(model.parameters()), cosine(1e-2, len(batches), warmup=4)
    for done, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = rate_after(done)
        optimizer.zero_grad()
        (loss := loss_of(*batch)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield rate_after(done), loss.item()


def deepspeed():
    model, batches = example["build_model"](), [example["global_batch"](step, 48) for step in range(1, 31)]
    steps = list(train(model, batches, lambda points, arms: nn.functional.cross_entropy(model(points), arms)))
    return steps, {"weights": model.state_dict()}


def diffusers():
    torch.set_default_dtype(torch.float64)
    unet, discs = example["build_unet"](), example["Discs"]()
    signal_left = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float32), dim=0).double()

    def sample(epoch, index):
        torch.manual_seed(sample_seed(0, epoch, index))
        return discs[index]

    def loss_of(images, noise, timesteps):
        left = signal_left[timesteps].view(-1, 1, 1, 1)
        return (unet(left.sqrt() * images + (1 - left).sqrt() * noise, timesteps).sample - noise).square().mean()

    batches = [
        torch.utils.data.default_collate([sample(done // 6 + 1, index) for index in indexes])
        for done, indexes in enumerate(batches_of(len(discs), 20, epochs=4))
    ]
    steps, ema = [], {key: weight.clone() for key, weight in unet.state_dict().items()}
    for done, step in enumerate(train(unet, batches, loss_of)):
        steps.append(step)
        decay = (1 + done) / (10 + done) if done else 0  # as diffusers warms it up
        ema = {key: decay * ema[key] + (1 - decay) * weight for key, weight in unet.state_dict().items()}
    return steps, {"weights": unet.state_dict(), "ema": ema}


steps, tensors = {"deepspeed": deepspeed, "diffusers": diffusers}[name]()
torch.save({"rates": [rate for rate, _ in steps], "losses": [loss for _, loss in steps], **tensors}, file)
