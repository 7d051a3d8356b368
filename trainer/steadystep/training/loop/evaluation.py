"""Scores a dataset, each sample once, on one worker or across all."""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from steadystep.contract.batch import cut_share, plan_batch
from steadystep.contract.order import derive_seed
from steadystep.training.base.errors import Refusal
from steadystep.training.base.validation import dataset_length
from steadystep.training.comm.group import Group
from steadystep.training.comm.intent import Action, declare
from steadystep.training.comm.vote import Loss, sum_losses
from steadystep.training.data.fetching import Fetcher
from steadystep.training.data.seeding import generators_preserved, seed_generators
from steadystep.training.elastic.context import LoopContext
from steadystep.training.optim.losses import as_sum_and_count

MetricFunction = Callable[[Any, Any], Mapping[str, Any]]
Scores = list[tuple[str, Loss]]

_EPOCH = 0  # not an epoch of training, and the same at every evaluation


def evaluate(
    context: LoopContext, dataset: Any, metric_fn: MetricFunction, limit: int, group: Group | None
) -> dict[str, float]:
    """The batches are the same at any size and their sum is exact, so the result does not depend on the group."""
    samples, rank, size = dataset_length(dataset), group.rank if group else 0, group.size if group else 1
    if group:
        declare(group, Action.EVALUATE, context.state.step, samples)
    fetcher = context.fetcher.over(dataset)
    with generators_preserved(context.compute.device), _in_eval_mode(context.model), torch.no_grad():
        batches = plan_batch(samples, size, limit, fixed_cuts=True).micro_batches(rank)
        scores = [score for indexes in batches for score in _score(context, fetcher, indexes, metric_fn)]
    if group:
        scores = [score for text in group.gather_bytes(json.dumps(scores).encode()) for score in json.loads(text)]
    by_name = defaultdict(list)
    for name, loss in scores:
        by_name[name].append(loss)
    totals = {name: sum_losses(losses) for name, losses in by_name.items()}
    return {name: total / count if count else math.nan for name, (total, count) in totals.items()}


def _score(context: LoopContext, fetcher: Fetcher, indexes: range, metric_fn: MetricFunction) -> Scores:
    compute = context.compute
    try:
        _, batch, size = fetcher.fetch(indexes, _EPOCH)
        if not size:
            return []
        batch = compute.place(batch)
        seed_generators(derive_seed("evaluate", context.options.experiment.seed, indexes.start), compute.device)
        with compute.autocast():
            metrics = metric_fn(context.model, batch)
    except torch.OutOfMemoryError:
        if len(indexes) == 1 or context.options.experiment.bitwise:
            raise
    else:
        if not (isinstance(metrics, Mapping) and all(isinstance(name, str) for name in metrics)):
            raise Refusal(f"The metric function must return a dict by name. It gave {type(metrics).__name__}.")
        pairs = {name: as_sum_and_count(value, size, f"The metric {name!r}") for name, value in metrics.items()}
        return [(name, (total.item(), count)) for name, (total, count) in pairs.items()]
    halves = cut_share(indexes, -(-len(indexes) // 2))
    return [score for half in halves for score in _score(context, fetcher, half, metric_fn)]


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
