import pytest
import torch
from torch import nn

from steadystep.training.base.errors import Refusal
from steadystep.training.sharding.independence import check_independence

pytestmark = pytest.mark.unit


class Counting(torch.optim.AdamW):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0)
        self.calls = []

    def step(self):
        self.calls.append(self.before_step([one for one in self.param_groups[0]["params"] if one.grad is not None]))
        super().step()

    def before_step(self, parameters):
        pass


class Clipping(Counting):
    def before_step(self, parameters):
        nn.utils.clip_grad_norm_(parameters, 50)


class Noisy(Counting):
    def before_step(self, parameters):
        for one in parameters:
            one.grad += torch.randn_like(one)


def test_the_trial_of_a_sound_optimizer_leaves_no_trace():
    model = nn.Linear(9, 7)
    optimizer, weight, generator = Counting(model.parameters()), model.weight.clone(), torch.get_rng_state()
    optimizer.register_step_post_hook(lambda *_: model.weight.data.zero_())
    torch.optim.lr_scheduler.ConstantLR(optimizer)
    check_independence(optimizer)

    assert (optimizer.calls, optimizer.state, optimizer.param_groups[0]["lr"]) == ([], {}, 0)
    assert torch.equal(model.weight, weight)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("kind", [Clipping, Noisy])
def test_an_update_that_depends_on_other_parameters_is_refused(kind):
    with pytest.raises(Refusal, match=f"does not go with {kind.__name__}"):
        check_independence(kind(nn.Linear(9, 7).parameters()))
