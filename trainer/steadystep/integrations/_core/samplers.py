"""Turns a DataLoader's sampler into one of the job's orders, or refuses it."""

import contextlib
import os
from typing import Any

from pydantic import ValidationError

from steadystep.contract import env
from steadystep.contract.output import RUN, RunInfo
from steadystep.store import job_output, list_checkpoints, locate
from steadystep.training.base.errors import Refusal
from steadystep.training.data.orders import ByLength, Order, Weighted
from steadystep.training.data.streams.sources import is_stream

# By name, since the frameworks bring their own. Each takes every sample once an epoch.
_PLAIN = {"SequentialSampler", "RandomSampler", "DistributedSampler", "SeedableRandomSampler"}
_BY_LENGTH = {"LengthGroupedSampler", "DistributedLengthGroupedSampler"}


def dataset_of(loader: Any) -> Any:
    """Without Accelerate's wrapper, which would keep only this process's part of a stream."""
    dataset = loader.dataset
    return dataset.dataset if type(dataset).__name__ == "IterableDatasetShard" else dataset


def order_of(loader: Any) -> Order | None:
    if is_stream(dataset_of(loader)):
        return None
    sampler: Any = loader.batch_sampler or loader.sampler
    while type(sampler).__name__ == "BatchSamplerShard":  # Accelerate's
        sampler = sampler.batch_sampler
    sampler = sampler.sampler if type(sampler).__name__ == "BatchSampler" else sampler
    name = type(sampler).__name__
    if name in _BY_LENGTH:
        return ByLength(sampler.lengths)
    if name == "WeightedRandomSampler" and sampler.replacement:
        return Weighted(sampler.weights, sampler.num_samples)
    if name == "RandomSampler" and sampler.replacement:
        return Weighted([1] * len(loader.dataset), len(sampler))
    if name not in _PLAIN or (name.endswith("RandomSampler") and len(sampler) != len(loader.dataset)):
        raise Refusal(
            f"The training DataLoader's {name} would not be used: it does not give the same samples at any size. "
            "To train on some of them, make the dataset a Subset; on some more often, use a WeightedRandomSampler "
            "with replacement."
        )
    return None


def began_with_plain_order(output_dir: str | os.PathLike[str] | None) -> bool:
    """Whether the run, or the one that it branches from, has a checkpoint that was made under no other."""
    in_job, own = env.SETTINGS in os.environ, output_dir or os.environ.get(env.OUTPUT_DIR)
    source = env.job_settings(os.environ).start_from if in_job else None
    output = job_output(os.environ) if in_job else locate(own) if own else None
    for folder in filter(None, [output, locate(source.path) if source else None]):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValidationError):
            stored = RunInfo.model_validate_json((folder / RUN).read_bytes())
            if list_checkpoints(folder):
                return stored.experiment.order is None
    return False
