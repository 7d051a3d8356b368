"""Common kinds of training, small. The library and the plain reference loop are given the same ones."""

import copy

import torch
from torch import nn
from torch.nn import functional

SAMPLES = 50


class Recipe:
    """A sample is its own index."""

    encode = scheduler = None
    max_grad_norm = 0.5

    def __init__(self):
        torch.manual_seed(0)
        self.inputs, self.targets = torch.randn(SAMPLES, 6).double(), torch.randn(SAMPLES).double()
        self.model, self.state = self.make_model().double(), {}
        self.optimizers = self.make_optimizers()

    def make_model(self):
        return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))

    def make_optimizers(self):
        return [torch.optim.AdamW(self.model.parameters(), lr=0.1)]

    def errors(self, model, ids):
        return model(self.inputs[ids]).squeeze(1) - self.targets[ids]

    def loss(self, model, ids):
        return self.errors(model, ids).square().mean()

    def metrics(self, model, ids):
        errors, is_odd = self.errors(model, ids), ids % 2 == 1
        return {"error": errors.abs().mean(), "step": (errors[is_odd].sum(), is_odd.sum())}

    def after_step(self, number, held_out_loss):
        pass


class TwoOptimizers(Recipe):
    def make_optimizers(self):
        matrices, rest = ([p for p in self.model.parameters() if p.dim() == dim] for dim in (2, 1))
        return [torch.optim.AdamW(rest, lr=0.1), torch.optim.SGD(matrices, lr=0.025, momentum=0.9)]


class TwoSchedulers(TwoOptimizers):
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR


class Plateau(Recipe):
    def make_optimizers(self):
        optimizers = super().make_optimizers()
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizers[0], patience=2, threshold=0.5)
        self.state["plateau"] = self.plateau
        return optimizers

    def after_step(self, number, held_out_loss):
        self.plateau.step(held_out_loss())


class UnsavedPlateau(Plateau):
    def __init__(self):
        super().__init__()
        self.state = {}


class Towers(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.left = nn.Sequential(nn.Linear(6, 8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 4))
        self.right, self.temperature = nn.Linear(6, 4, bias=False), nn.Parameter(torch.ones(()))
        self.register_buffer("centre", torch.zeros(4))


class Contrastive(Recipe):
    """The loss has a parameter and a buffer of its own, and depends on the order of the samples."""

    dropout = 0

    def make_model(self):
        return Towers(self.dropout)

    def encode(self, model, ids):
        inputs = self.inputs[ids]
        ids += 1  # on purpose: the second pass must not see it
        return {"pair": (model.left(inputs), model.right(inputs.flip(1))), "ids": ids}

    def loss(self, model, encoded):
        left, right = encoded["pair"]
        scores = (left - model.centre) @ right.T * model.temperature
        model.centre.lerp_(left.detach().mean(0), 0.1)
        losses = functional.cross_entropy(scores, torch.arange(len(left)), reduction="none")
        return (losses * torch.linspace(1, 2, len(left)) * (1 + encoded["ids"] % 2)).mean()

    def metrics(self, model, encoded):
        return {"samples": len(encoded["ids"])}


class ContrastiveWithoutBuffers(Contrastive):
    def make_model(self):
        model = super().make_model()
        del model.centre
        return model

    def loss(self, model, encoded):
        left, right = encoded["pair"]
        return functional.cross_entropy(left @ right.T * model.temperature, torch.arange(len(left)))


class ContrastiveWithDropout(Contrastive):
    dropout = 0.3


class ContrastiveWithOwnGenerator(Contrastive):
    generator = torch.Generator().manual_seed(0)

    def encode(self, model, ids):
        inputs = self.inputs[ids] + torch.randn(len(ids), 6, generator=self.generator)
        return {"pair": (model.left(inputs), model.right(inputs)), "ids": ids}


class ContrastiveInLittleMemory(Contrastive):
    def encode(self, model, ids):
        if len(ids) > 2 and 7 in ids:
            raise torch.OutOfMemoryError
        return super().encode(model, ids)


class LowRank(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.base = nn.Linear(width, width, bias=False, dtype=torch.float64).requires_grad_(False)
        self.down, self.up = nn.Linear(width, 2, bias=False), nn.Linear(2, width, bias=False)

    def forward(self, inputs):
        return (self.base(inputs) + self.up(self.down(inputs))).tanh()


class Adapters(Recipe):
    width, layers = 300, 3

    def make_model(self):
        ends = nn.Linear(6, self.width).requires_grad_(False), nn.Linear(self.width, 1)
        return nn.Sequential(ends[0], *(LowRank(self.width) for _ in range(self.layers)), ends[1])

    def make_optimizers(self):
        return [torch.optim.AdamW(self.model.parameters(), lr=0.01)]


class LargeAdapters(Adapters):
    """512 MB are frozen."""

    width, layers = 4000, 4


class ChangingAdapters(Adapters):
    """One frozen layer is trained later, one is changed by hand, and an average of all follows each step."""

    def __init__(self):
        super().__init__()
        self.state = {"average": copy.deepcopy(self.model).requires_grad_(False)}

    def after_step(self, number, held_out_loss):
        if number == 6:
            self.model[1].base.requires_grad_(True)
        if number == 7:
            self.model[2].base.weight.data[0, 0] += 1
        for average, value in zip(self.state["average"].parameters(), self.model.parameters(), strict=True):
            average.data.lerp_(value.data, 0.1)
