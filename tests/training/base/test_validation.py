import pytest
import torch
from torch import nn
from torch.torch_version import TorchVersion
from torch.utils.data import DataLoader

import steadystep
from support.training import script


class Unsafe:
    def state_dict(self):
        return {"history": [1, object()]}

    def load_state_dict(self, state):
        pass


def make_run(model=None, optimizer=torch.optim.SGD, dataset=None, **arguments):
    model = model or nn.Linear(2, 1)
    dataset = torch.ones(8, 2) if dataset is None else dataset
    arguments = {"global_batch_size": 4, "steps": 2, "loader_workers": 0, **arguments}
    return steadystep.Run(model, optimizer(model.parameters(), lr=0.1), dataset, **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dataset": iter([1])}, "An iterator can be read only once"),
        ({"dataset": {1, 2}}, "needs __len__ and __getitem__, or __iter__"),
        ({"dataset": DataLoader([1])}, "not a DataLoader"),
        ({"dataset": []}, "empty"),
        ({"model": nn.Sequential(nn.SyncBatchNorm(2))}, "'0' is a SyncBatchNorm"),
        ({"model": nn.DataParallel(nn.Linear(2, 1))}, "Pass the model itself"),
        ({"model": nn.Embedding(2, 2, sparse=True)}, "sparse gradients"),
        ({"model": nn.LazyLinear(1)}, "is lazy"),
        ({"optimizer": torch.optim.LBFGS}, "LBFGS is not supported"),
        ({"state": {"tracker": Unsafe()}}, r"state\['tracker'\]\['history'\]\[1\] is a object"),
        ({"state": {"count": 3}}, r"state\['count'\] needs"),
        ({"scheduler": "cosine"}, "function of"),
        ({"scheduler": lambda o, _: torch.optim.lr_scheduler.ReduceLROnPlateau(o)}, "Pass it in `state`"),
        ({"global_batch_size": None}, "global_batch_size"),
        ({"global_batch_size": 0}, "global_batch_size"),
        ({"epochs": 1}, "exactly one of epochs and steps"),
        ({"reproducibility": "Bitwise"}, "max_micro_batch_size"),
        ({"verification": "enforce"}, "verification must be one of Enforce, Warn, Disabled"),
        ({"precision": "fp8"}, "precision"),
        ({"max_grad_norm": 0}, "max_grad_norm"),
        ({"loader_workers": -1}, "loader_workers"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_training(arguments, message):
    with pytest.raises(ValueError, match=message):
        make_run(**arguments)


def test_fsdp_is_refused_unless_the_sharding_is_full(monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(ValueError, match="For FSDP2, set sharding to Full"):
            make_run(fully_shard(nn.Linear(2, 1)))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda model, batch: model(batch), r"tensor of shape \(4, 1\)"),
        (lambda model, batch: None, "NoneType"),
        (lambda model, batch: (model(batch).sum(), -1), "count of -1"),
        (lambda model, batch: model(batch).mean().item(), "does not depend on any parameter"),
    ],
)
def test_a_loss_that_is_not_one_is_refused(loss_fn, message):
    with pytest.raises(ValueError, match=message):
        list(make_run().train(loss_fn))


def mean_output(model, batch):
    return model(batch).mean()


@pytest.mark.parametrize("buffer", [torch.eye(2).to_sparse(), torch.ones(1).expand(3)])
def test_a_buffer_that_cannot_be_restored_is_refused_unless_it_is_a_constant(buffer):
    model = nn.Linear(2, 1)
    model.register_buffer("table", buffer)
    with pytest.raises(ValueError, match=r"'table' of Linear is sparse or expanded.*persistent=False"):
        next(make_run(model).train(mean_output))

    model.register_buffer("table", buffer, persistent=False)
    assert len(list(make_run(model).train(mean_output))) == 2


@pytest.mark.parametrize("place", ["forward", "body"])
def test_a_buffer_that_changes_its_shape_is_refused(place):
    model = nn.Linear(2, 1)
    model.register_buffer("history", torch.zeros(1))

    def grow(*_):
        model.history = torch.zeros(2)

    def train():
        for _ in make_run(model).train(mean_output):
            grow()

    if place == "forward":
        model.register_forward_hook(grow)
    with pytest.raises(ValueError, match=r"'history' of Linear went from shape \(1,\) to \(2,\)"):
        train()


def test_a_group_that_is_added_to_the_optimizer_is_refused():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD([model.weight], lr=0.1)
    steps = make_run(model, lambda *_, lr: optimizer).train(mean_output)
    next(steps)

    optimizer.add_param_group({"params": [model.bias]})
    with pytest.raises(ValueError, match=r"from groups of \[1\] parameters to \[1, 1\].*requires_grad_"):
        next(steps)


def test_a_run_trains_once():
    run = make_run()

    assert [step.number for step in run.train(mean_output)] == [1, 2]
    with pytest.raises(ValueError, match="trains once"):
        list(run.train(mean_output))


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"samples": 51}, "datasets differ: worker 0 has 50 samples, but worker 1 has 51 samples"),
        ({"shuffled": True}, "datasets differ: worker 0 has contents that hash to"),
        ({"problem": "Single"}, "models differ: worker 0 has 0.bias of shape (8,), torch.float64, but worker 1"),
    ],
)
def test_workers_that_differ_are_refused(lab, odd, message):
    run = lab.run(script(on_rank={"1": odd}), 8, duration={"steps": 2}, replicas=2, backoffLimit=6, expect=2)

    assert message in run.text
    assert not run.log


def test_the_declared_length_is_checked(lab):
    run = lab.run(script(), 8, duration={"epochs": 1}, data={"samples": 60}, expect=2)

    assert "spec.data.samples is 60, but the dataset has 50" in run.text


def test_full_sharding_is_refused_on_a_torch_whose_fsdp_goes_wrong(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.1+cu128"))

    with pytest.raises(ValueError, match=r"sharding Full needs torch 2\.10 or later, and this is 2\.9\.1"):
        make_run(sharding="Full")
