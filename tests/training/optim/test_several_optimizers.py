import copy

import pytest
import torch
from torch import nn

import steadystep
from support.recipes import STEPS, assert_same, plain_loop
from support.training import batches_of, cosine


def test_each_keeps_its_ratio_to_the_jobs_schedule(recipe_lab):
    run = recipe_lab.train_roughly("TwoOptimizers", 3, learningRate={"schedule": "Cosine", "peak": 0.02})

    assert_same(run, plain_loop("TwoOptimizers", cosine(0.02, STEPS)))


def test_each_gets_the_scripts_scheduler_and_resumes(recipe_lab):
    recipe_lab.train("TwoSchedulers", resize="3:3,7:0")

    assert_same(recipe_lab.train("TwoSchedulers", replicas=2), plain_loop("TwoSchedulers"))


@pytest.mark.unit
@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="came with torch 2.9")
def test_muon_with_adamw():
    def optimizers(model):
        return [torch.optim.Muon([model.weight], lr=0.02), torch.optim.AdamW([model.bias], lr=0.001)]

    def loss_fn(model, batch):
        return model(batch).square().mean()

    inputs, model = torch.randn(16, 4), nn.Linear(4, 4)
    plain = copy.deepcopy(model)
    list(steadystep.Run(model, optimizers(model), inputs, global_batch_size=8, steps=4).train(loss_fn))
    both = optimizers(plain)
    for ids in batches_of(16, 8, steps=4):
        plain.zero_grad()
        loss_fn(plain, inputs[ids]).backward()
        for optimizer in both:
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.unit
def test_a_parameter_in_two_optimizers_is_refused():
    model = nn.Linear(2, 2)
    optimizers = [torch.optim.SGD(model.parameters()), torch.optim.SGD([model.bias])]
    with pytest.raises(ValueError, match="updated twice"):
        steadystep.Run(model, optimizers, [1, 2], global_batch_size=1, steps=1)
