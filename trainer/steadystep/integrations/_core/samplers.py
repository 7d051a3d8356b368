"""Refuses a DataLoader whose choice of samples the job's data order would drop."""

from typing import Any

from steadystep.training.base.errors import Refusal

# By name, since the frameworks bring their own. Each takes every sample once an epoch.
_PLAIN = {"SequentialSampler", "RandomSampler", "DistributedSampler", "SeedableRandomSampler"}
_ONLY_REORDERING = {"LengthGroupedSampler", "DistributedLengthGroupedSampler"}


def check_sampler(loader: Any) -> str | None:
    """Returns a warning if only its order is dropped."""
    sampler: Any = loader.batch_sampler or loader.sampler
    while type(sampler).__name__ == "BatchSamplerShard":  # Accelerate's
        sampler = sampler.batch_sampler
    sampler = sampler.sampler if type(sampler).__name__ == "BatchSampler" else sampler
    name = type(sampler).__name__
    if name in _ONLY_REORDERING:
        return f"The training DataLoader's {name} is not used: the job has its own data order."
    is_partial = (
        name.endswith("RandomSampler")
        and name in _PLAIN
        and (sampler.replacement or len(sampler) != len(loader.dataset))
    )
    if name not in _PLAIN or is_partial:
        raise Refusal(
            f"The training DataLoader's {name} would not be used: each epoch takes every sample of the dataset once. "
            "To train on some of them, or on some more often, make the dataset a Subset."
        )
    return None
