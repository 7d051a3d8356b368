"""Loading behaves as torch's DataLoader does."""

import contextlib
import os
import tempfile

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate, get_worker_info

import steadystep
from steadystep.contract.settings import Experiment
from steadystep.training.data.fetching import Fetcher, FetchRequest
from steadystep.training.data.loading import Loader, LoaderOptions

ROWS = torch.randn(16, 2, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def loss_fn(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def trained(dataset, body=lambda: None, micro=3, **options):
    """Every step takes the whole dataset, so the plain loop needs no data order."""
    torch.manual_seed(0)
    model = nn.Linear(4, 4).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if micro is None:
        for _ in range(4):
            optimizer.zero_grad()
            loss_fn(model, next(iter(DataLoader(dataset, 16, **options)))).backward()
            optimizer.step()
    else:
        sizes = {"global_batch_size": 16, "max_micro_batch_size": micro, "steps": 4}
        for _ in steadystep.Run(model, optimizer, dataset, **sizes, **options).train(loss_fn):
            body()
    return model.weight


@pytest.mark.unit
@pytest.mark.parametrize("micro", [1, 3, 16])
@pytest.mark.parametrize("mark", [None, "by its value"])
def test_samples_that_the_collate_function_drops_weigh_nothing(micro, mark):
    dataset = [tuple(row) if mark or row[0, 0] > -0.5 else None for row in ROWS]

    def collate(samples):
        kept = [sample for sample in samples if sample is not None and sample[0][0] > -0.5]
        return default_collate(kept) if kept else None

    torch.testing.assert_close(
        trained(dataset, micro=micro, collate_fn=collate), trained(dataset, micro=None, collate_fn=collate)
    )


@pytest.mark.unit
@pytest.mark.parametrize(
    "collate", [lambda rows: torch.stack(rows, dim=1), lambda rows: torch.cat(rows)[None]], ids=["time first", "packed"]
)
def test_a_batch_that_is_laid_out_otherwise_has_lost_nothing(collate):
    assert Fetcher(list(torch.ones(9, 2)), collate, seed=0).fetch(range(5), 1).size == 5


@pytest.mark.unit
def test_a_file_that_the_dataset_keeps_open_is_shared_with_no_other_process():
    class Records(Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            assert os.getpid() == owner
            file.seek(index * 64)
            return tuple(torch.frombuffer(bytearray(file.read(64)), dtype=torch.float64).view(2, 4))

    with tempfile.TemporaryFile(buffering=0) as file:
        owner = os.getpid()
        file.write(ROWS.numpy().tobytes())
        torch.testing.assert_close(trained(Records(), lambda: Records()[5]), trained(Records(), micro=None))


@pytest.mark.unit
def test_a_dataset_that_reads_whole_batches_is_asked_for_them():
    class Columns(Dataset):
        def __len__(self):
            return 16

        def __getitems__(self, indexes):
            return ROWS[indexes, 0], ROWS[indexes, 1]

    whole = {"collate_fn": lambda batch: batch}
    torch.testing.assert_close(trained(Columns(), **whole), trained(Columns(), micro=None, **whole))


@pytest.mark.unit
def test_what_it_draws_for_a_sample_does_not_depend_on_the_batch():
    class Noise(Dataset):
        def __getitem__(self, index):
            return torch.rand(())

    through_subset = Fetcher(Subset(Noise(), range(9)), None, seed=0)
    alone = [Fetcher(Noise(), None, seed=0).fetch([index], 1).batch.item() for index in range(4)]
    assert through_subset.fetch(range(4), 1).batch.tolist() == alone


def test_a_batch_that_cannot_be_pickled_trains_without_processes_and_is_refused_with_them():
    dataset, options = TensorDataset(*ROWS.unbind(1)), {"collate_fn": lambda rows: [*default_collate(rows), lambda: 0]}
    torch.testing.assert_close(trained(dataset, **options), trained(dataset, micro=None, **options))
    with pytest.raises(ValueError, match="A batch cannot be sent from a loader process"):
        trained(dataset, loader_workers=1, **options)


def test_a_loaders_own_set_up_gets_the_users_dataset():
    class Opened(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return self.handle

    def open_it(number):
        get_worker_info().dataset.handle = 7 + number

    options = LoaderOptions.of(DataLoader(Opened(), num_workers=1, worker_init_fn=open_it), sets_epoch=False)
    fetcher = Fetcher(Opened(), None, 0, (Experiment(global_batch_size=2, samples=4, steps=1), ()))
    with contextlib.closing(Loader(fetcher, options, pin_memory=False)) as loader:
        loader.start()
        loader.serve(iter([FetchRequest(1, range(2))]))
        assert loader.take().batch.tolist() == [7, 7]
