"""Problems for sharding and for preloading."""

import torch
from torch import nn

if __package__:
    from training.problems import Regression, Single
else:  # beside the script that imports it
    from problems import Regression, Single


class Deep(Single):
    """Matrices of unlike sizes, with dropout, BatchNorm and clipping. Its loop's body changes the weights."""

    max_grad_norm = 0.3

    def make_model(self):
        layers = [nn.Linear(6, 150), nn.BatchNorm1d(150), nn.Dropout(0.2), nn.Tanh(), nn.Linear(150, 131), nn.Tanh()]
        return nn.Sequential(*layers, nn.Linear(131, 67), nn.Tanh(), nn.Linear(67, 1))

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def after_step(self, number):
        self.model[4].weight.data.mul_(0.999)


class DeepUnderAdafactor(Deep):
    def make_optimizer(self):
        return torch.optim.Adafactor(self.model.parameters(), lr=0.01)


class DeepUnderMuon(Deep):
    """Muon takes only matrices, so it has AdamW beside it."""

    def make_optimizer(self):
        matrices, rest = (
            [one for one in self.model.parameters() if (one.dim() == 2) is kind] for kind in (True, False)
        )
        return [torch.optim.Muon(matrices, lr=0.01), torch.optim.AdamW(rest, lr=0.01)]


class DeepUnderAdagrad(Deep):
    """It makes its state when it is built."""

    def make_optimizer(self):
        return torch.optim.Adagrad(self.model.parameters(), lr=0.01, initial_accumulator_value=0.1)


class NormalizedSGD(torch.optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_([one for group in self.param_groups for one in group["params"]], 1e-3)
        super().step()


class Coupled(Deep):
    """Its optimizer looks at all gradients to update each parameter."""

    def make_optimizer(self):
        return NormalizedSGD(self.model.parameters(), lr=1)


class CoupledByAHook(Deep):
    def make_optimizer(self):
        def clip(*_):
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1e-3)

        optimizer = torch.optim.SGD(self.model.parameters(), lr=1)
        optimizer.register_step_pre_hook(clip)
        return optimizer


class SummingSGD(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("sum", torch.zeros(())).add_(parameter.grad.square().mean())


class WithPlainState(Regression):
    def make_optimizer(self):
        return SummingSGD(self.model.parameters())


class TwoHeads(Regression):
    """It computes both, and the batch picks one."""

    def make_model(self):
        class Heads(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b = nn.Linear(6, 1), nn.Linear(6, 1)

            def forward(self, inputs):
                return [self.a(inputs), self.b(inputs)][int(inputs[0, 0] > 0)]

        return Heads()


class InPlace(Regression):
    """On three dimensions, a linear layer returns a view."""

    def make_model(self):
        layers = [nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Linear(8, 1)]
        return nn.Sequential(nn.Unflatten(1, (1, 6)), *layers, nn.Flatten())


class FusedAndChannelsLast(Regression):
    def make_model(self):
        layers = [nn.Linear(6, 18), nn.Unflatten(1, (2, 3, 3)), nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 1)]
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0.02, fused=True)


class ShardedByTheScript(Regression):
    """With a parameter that FSDP2 does not know of."""

    def make_optimizer(self):
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("gloo")
        return torch.optim.SGD([*fully_shard(self.model).parameters(), nn.Parameter(torch.ones(1))])


class Tied(Regression):
    """With clipping, a frozen layer, tied weights, and a layer with fewer rows than there are workers."""

    max_grad_norm = 0.3

    def make_model(self):
        model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(3)), nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 1))
        model[0].requires_grad_(False)
        model[2].weight = model[1].weight
        return model

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0.02)


class Large(Single):
    """Just worth preloading."""

    max_grad_norm = 0.3

    def make_model(self):
        hidden = [layer for _ in range(9) for layer in (nn.Tanh(), nn.Linear(512, 512))]
        return nn.Sequential(nn.Linear(6, 512), *hidden, nn.Linear(512, 1))

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=1e-4)


class LargeWithOtherLoss(Large):
    def loss(self, model, ids):
        return 2 * super().loss(model, ids)


class LargeAndDecayed(Large):
    """A joiner cannot follow what the loop's body does."""

    def after_step(self, number):
        self.model[2].weight.data.mul_(0.999)
