import gc
import weakref

import pytest
import torch

from steadystep.contract.batch import plan_batch
from steadystep.training.comm.group import Group
from steadystep.training.reduction.buffers import Buffers
from steadystep.training.reduction.ddp import DdpReduction

pytestmark = pytest.mark.unit


def test_a_dropped_step_frees_its_buckets_before_new_ones_are_made(request):
    gc.disable()
    request.addfinalizer(gc.enable)
    model, cpu = torch.nn.Linear(100, 100), torch.device("cpu")
    reduction = DdpReduction(list(model.parameters()), Buffers(model), cpu)
    reduction.begin(Group.alone(cpu), plan_batch(1, 1, None))
    reduction.backward(model(torch.ones(100)).sum(), last=True)
    reduction.finish()
    bucket = weakref.ref(model.weight.grad.untyped_storage())
    assert bucket().nbytes() > model.weight.nbytes

    reduction.discard()
    model.zero_grad()

    assert bucket() is None
