import torch

from steadystep.contract.settings import Experiment
from steadystep.training.data.fetching import Fetcher, FetchRequest
from steadystep.training.data.loading import Loader, LoaderOptions

NUMBERS = torch.arange(24.0).view(2, 3, 4)
SMALL = {
    **{str(dtype): NUMBERS.to(dtype) for dtype in (torch.bool, torch.int64, torch.bfloat16, torch.complex64)},
    "scalar": torch.tensor(3.5),
    "slice": NUMBERS[1],
    "column": NUMBERS[0, :1].t(),
}
OTHERS = {
    "empty": torch.zeros(0, 3),
    "transposed": NUMBERS.transpose(0, 2).clone(),
    "large": torch.arange(2**15),
    "with a gradient": torch.ones(2, requires_grad=True),
}


def test_a_batch_arrives_from_a_loader_process_as_it_was_made():
    made = SMALL | OTHERS
    fetcher = Fetcher([0], lambda _: made, 0, (Experiment(global_batch_size=1, samples=1, steps=1), ()))
    loader = Loader(fetcher, LoaderOptions(1), pin_memory=False)
    loader.start()
    loader.serve(iter([FetchRequest(1, range(1))]))
    arrived = loader.take().batch
    loader.close()

    for name, tensor in made.items():
        torch.testing.assert_close(arrived[name], tensor, rtol=0, atol=0, check_stride=True)
        assert arrived[name].requires_grad == tensor.requires_grad
    assert not any(arrived[name].is_shared() for name in SMALL)
