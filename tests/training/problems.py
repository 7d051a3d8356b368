"""Small training problems. The library and the plain reference loop are given the same ones."""

import copy
import os
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from steadystep.contract.order import EpochOrder

SCHEDULERS = {
    "halving": lambda optimizer, total: lr_scheduler.StepLR(optimizer, 10, 0.5),
    "quartering": lambda optimizer, total: lr_scheduler.StepLR(optimizer, 10, 0.25),
    "cosine": lambda optimizer, total: lr_scheduler.CosineAnnealingLR(optimizer, total),
    "one_cycle": lambda optimizer, total: lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=total),
    "numpy_lambda": lambda optimizer, total: lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / total)),
    "chained": lambda optimizer, total: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=60), lr_scheduler.MultiStepLR(optimizer, [3, 55, 70], 0.5)]
    ),
    "sequential": lambda optimizer, total: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5), lr_scheduler.CosineAnnealingLR(optimizer, total - 5)],
        [5],
    ),
}


class Regression:
    """A sample is its own index, so a batch shows which samples it holds."""

    dtype = torch.float64
    max_grad_norm = None

    def __init__(self, samples):
        torch.manual_seed(0)
        self.inputs, self.targets = torch.randn(samples, 6, dtype=self.dtype), torch.randn(samples, dtype=self.dtype)
        self.dataset = list(range(samples))
        self.model = self.make_model().to(self.dtype)
        self.state = {}
        self.optimizer = self.make_optimizer()

    def make_model(self):
        return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0.1)

    def loss(self, model, ids):
        inputs, targets = self.inputs.to(ids.device)[ids], self.targets.to(ids.device)[ids]
        return functional.mse_loss(model(inputs).squeeze(1).to(self.dtype), targets)

    def after_step(self, number):
        pass


class Single(Regression):
    dtype = torch.float32


class Half(Single):
    """Gradients small enough for fp16 at the first loss scale, and an optimizer that a wrong scale would upset."""

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=1)

    def loss(self, model, ids):
        return super().loss(model, ids) / 10


class Clipped(Single):
    """Its gradients have odd lengths, so most of them would start unevenly in a flat buffer."""

    max_grad_norm = 0.01

    def make_model(self):
        return nn.Sequential(nn.Linear(6, 37), nn.Tanh(), nn.Linear(37, 41), nn.Tanh(), nn.Linear(41, 1))


class Resident(Half):
    """Its loss never waits for the device."""

    max_grad_norm = 0.5

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def loss(self, model, ids):
        self.inputs, self.targets = self.inputs.to(ids.device), self.targets.to(ids.device)
        return super().loss(model, ids)


class ResidentAndFused(Resident):
    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0.01, fused=True)


class Middling(Regression):
    """With tensors that are just too large to travel in one bundle, so that a joiner draws them from several peers."""

    def make_model(self):
        return nn.Sequential(nn.Linear(6, 1400), nn.Tanh(), nn.Linear(1400, 1))

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9)


class Wide(Regression):
    """Large enough for several of DDP's buckets."""

    def make_model(self):
        return nn.Sequential(nn.Linear(6, 2000), nn.Linear(2000, 2000), nn.Linear(2000, 1))

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=1e-3)


class WideWithMomentum(Wide):
    def make_model(self):
        model = super().make_model()
        model[1].weight.data = model[1].weight.data.t()  # so that it is not contiguous
        return model

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9)


class Recomputed(Regression):
    """With reentrant activation checkpointing, of one layer twice."""

    def make_model(self):
        return nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 1))

    def loss(self, model, ids):
        hidden = model[0](self.inputs[ids])
        for _ in range(2):
            hidden = checkpoint(model[1], hidden, use_reentrant=True).tanh()
        return functional.mse_loss(model[2](hidden).squeeze(1), self.targets[ids])


class SumOfWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.zeros(6)), nn.Parameter(torch.ones(6))

    def forward(self, inputs):
        return inputs @ (self.first.view(6, 1) + self.second.view(6, 1))


class SharedGradient(Regression):
    """Autograd gives both of its parameters the same memory for a gradient."""

    def make_model(self):
        return nn.Sequential(SumOfWeights())

    def loss(self, model, ids):
        errors = model(self.inputs[ids]).squeeze(1) - self.targets[ids]
        return errors.square().sum(), 2 * len(ids)  # with a count, the gradient is corrected in place

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.01)


class UnitGradient(Regression):
    def make_model(self):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=1)

    def loss(self, model, ids):
        return model.weight.sum()


class OwnWeight(UnitGradient):
    """Weight i moves by what sample i weighs in its step."""

    def make_model(self):
        model = nn.Embedding(len(self.dataset), 1)
        nn.init.zeros_(model.weight)
        return model

    def loss(self, model, ids):
        return model(ids).mean()


class TwoShards(UnitGradient):
    """One token with a loss of 4, and three with 6 in all."""

    def loss(self, model, ids):
        losses, tokens = torch.tensor([4.0, 6.0]).double()[ids], torch.tensor([1, 3])[ids]
        return losses.sum() * (1 + model.weight.sum()), tokens.sum()


class FewTargets(Regression):
    """Most samples have no target, so some passes, workers and steps have none."""

    def counts(self, ids):
        return torch.where(ids % 5 == 0, ids % 3 + 1, 0)

    def loss(self, model, ids):
        counts = self.counts(ids)
        errors = (model(self.inputs.to(ids.device)[ids]).squeeze(1) - self.targets.to(ids.device)[ids]) ** 2
        mean = (errors * counts).sum() / counts.sum()  # NaN without a target, as a framework's loss would be
        return mean * counts.sum(), counts.sum()


class KnownNoise(Regression):
    """A sample's gradient is drawn from a known distribution, as the weights never move."""

    mean, spread = torch.linspace(0.02, 0.2, 400).double(), torch.linspace(1.2, 0.1, 400).double()

    def make_model(self):
        self.gradients = (self.mean + self.spread * torch.randn(len(self.dataset), 400)).to(self.dtype)
        return nn.Linear(400, 1, bias=False)

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0)

    def loss(self, model, ids):
        return model(self.gradients[ids]).mean() / 64


class KnownNoiseInHalf(KnownNoise):
    dtype = torch.float32


class KnownNoiseUnderAdam(KnownNoise):
    def make_optimizer(self):
        return torch.optim.Adam(self.model.parameters(), lr=0, betas=(0.9, 0.99))


class KnownNoiseByToken(KnownNoise):
    def loss(self, model, ids):
        tokens = ids % 4 + 1
        return (model(self.gradients[ids]).squeeze(1) * tokens).sum(), tokens.sum()


class NoisyRegression(Regression):
    """As the fit nears its floor the gradient shrinks and its noise stays, so the noise scale grows."""

    def make_model(self):
        self.held_out = torch.randn(20000, 6, dtype=self.dtype)
        self.targets = self.noisy_targets(self.inputs)
        return super().make_model()

    def noisy_targets(self, inputs):
        return (inputs[:, 0] - inputs[:, 1]).tanh() + inputs[:, 2] / 2 + torch.randn(len(inputs)) / 2


class AwkwardModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.first, self.tied = nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 6), nn.Linear(6, 6)
        self.tied.weight = self.first.weight
        self.rare = nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
        self.never, self.head = nn.Linear(6, 6), nn.Linear(6, 1)

    def forward(self, inputs, rare):
        outputs = self.head(self.tied(self.first(self.frozen(inputs)).tanh())).squeeze(1)
        if rare.any():
            outputs = outputs + rare * self.rare(inputs.repeat(1, 2).view(-1, 3, 2, 2)).sum((1, 2, 3))
        return outputs


class Awkward(Regression):
    """Frozen, tied and unused parameters, one outside the model, two groups, clipping, and an EMA."""

    max_grad_norm = 0.5

    def make_model(self):
        return AwkwardModel()

    def make_optimizer(self):
        self.temperature = nn.Parameter(torch.ones((), dtype=self.dtype))
        self.state = {"ema": copy.deepcopy(self.model)}
        groups = [{"params": self.model.parameters()}, {"params": [self.temperature], "lr": 0.025}]
        return torch.optim.AdamW(groups, lr=0.1, weight_decay=0.1)

    def loss(self, model, ids):
        return functional.mse_loss(model(self.inputs[ids], ids % 11 == 0) * self.temperature, self.targets[ids])

    def after_step(self, number):
        if number == 7:
            self.model.frozen.requires_grad_(True)
        with torch.no_grad():
            for average, value in zip(self.state["ema"].parameters(), self.model.parameters(), strict=True):
                average.lerp_(value, 0.1)


class Normalized(Regression):
    def make_model(self):
        layers = [nn.BatchNorm1d(6, momentum=None), nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh()]
        return nn.Sequential(*layers, nn.Linear(8, 1))

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)


class Noisy(Single):
    def make_model(self):
        return nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.Dropout(0.5), nn.Tanh(), nn.Linear(32, 1))


class AugmentedSamples:
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), np.random.rand(), random.random()], dtype=torch.float64)


class Augmented(Regression):
    def __init__(self, samples):
        super().__init__(samples)
        self.dataset = AugmentedSamples(samples)

    def loss(self, model, rows):
        return super().loss(model, rows[:, 0].long()) * rows[:, 1:].mean()


class InAnyOrder(Regression):
    """Layers of one shape, whose order in the model and in the optimizer differs between processes, as a set's does."""

    max_grad_norm = 0.5

    def make_model(self):
        layers = [(name, nn.Linear(6, 6, bias=False)) for name in "abcde"]
        random.Random(os.getpid()).shuffle(layers)
        return nn.ModuleDict(layers)

    def make_optimizer(self):
        return torch.optim.AdamW(random.Random(-os.getpid() - 1).sample(list(self.model.parameters()), 5), lr=0.05)

    def loss(self, model, ids):
        hidden = self.inputs[ids]
        for name in "abcde":
            hidden = model[name](hidden)
        return functional.mse_loss(hidden[:, 0], self.targets[ids])


class Damped(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = 1.0
        self.register_buffer("offset", torch.zeros(()), persistent=False)

    def forward(self, inputs):
        return (inputs * 0.5 if self.training else inputs) / self.temperature + self.offset


class CountingSGD(torch.optim.SGD):
    """Its count is in no state_dict."""

    count = 0

    def step(self):
        self.count += 1
        for parameter in self.param_groups[0]["params"]:
            parameter.grad /= self.count
        super().step()


class OutsideTheStateDict(Regression):
    """The body changes a mode, a number and a buffer that does not persist."""

    def make_model(self):
        return nn.Sequential(nn.Linear(6, 8), Damped(), nn.Linear(8, 1))

    def make_optimizer(self):
        return CountingSGD(self.model.parameters(), lr=0.1)

    def after_step(self, number):
        if number == 2:
            self.model[1].eval()
        self.model[1].temperature *= 1.1
        self.model[1].offset += 0.01


class MasterWeightsSGD(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            assert state.setdefault("kind", "fp64") == "fp64"
            parameter.copy_(state.setdefault("master", parameter.double()).sub_(parameter.grad, alpha=0.01))


class WithMasterWeights(Single):
    def make_optimizer(self):
        return MasterWeightsSGD(self.model.parameters())


class Annealed(Regression):
    """The loss reads a plain variable, which the body changes."""

    penalty = 1.0

    def loss(self, model, ids):
        return super().loss(model, ids) + self.penalty * model(self.inputs[ids]).square().mean()

    def after_step(self, number):
        self.penalty *= 0.5


class SwitchedOnLate(Annealed):
    """The body counts its own calls, which a joiner has had fewer of."""

    penalty, calls = 0.0, 0

    def after_step(self, number):
        self.calls += 1
        self.penalty = float(self.calls >= 6)


class AnnealedAndPoisoned(Annealed):
    def __init__(self, samples):
        super().__init__(samples)
        self.targets[EpochOrder(samples, 0, 1)[2]] = torch.nan


class Detached(Regression):
    """The same loss as Regression's, with another gradient."""

    def loss(self, model, ids):
        return functional.mse_loss(model[2](model[:2](self.inputs[ids]).detach()).squeeze(1), self.targets[ids])


class Pruned(Regression):
    def after_step(self, number):
        if number == 5:
            prune.l1_unstructured(self.model[0], "weight", 0.5)


class OwnGenerator(Regression):
    generator = np.random.default_rng(0)

    def loss(self, model, ids):
        return super().loss(model, ids) * self.generator.uniform(0.9, 1.1)


class InBatchNegatives(Regression):
    def loss(self, model, ids):
        hidden = model[0](self.inputs[ids])
        return functional.cross_entropy(hidden @ hidden.T, torch.arange(len(ids))) + super().loss(model, ids)


class Poisoned(Regression):
    """Sample 7 has a target that is NaN."""

    def __init__(self, samples):
        super().__init__(samples)
        self.targets[7] = torch.nan


class Count:
    def __init__(self):
        self.value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Counting(Noisy):
    """Each call of the loss leaves a trace in the model and in `state`, and the next loss depends on it."""

    def __init__(self, samples):
        super().__init__(samples)
        self.model.calls, self.state = 0, {"count": Count()}

    def loss(self, model, ids):
        model.calls += 1
        self.state["count"].value += 1
        return super().loss(model, ids) * (1 + model.calls / 100) * (1 + self.state["count"].value / 100)
