"""Scores a dataset, each sample once, on one worker or across all."""

import contextlib
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from steadystep.contract.batch import cut_share, plan_batch
from steadystep.contract.data.streams import Pick, ShardKey
from steadystep.contract.order import derive_seed
from steadystep.training.base.dtensors import reshard
from steadystep.training.base.errors import Refusal
from steadystep.training.base.validation import dataset_length
from steadystep.training.comm.group import Group
from steadystep.training.comm.intent import Action, declare
from steadystep.training.comm.vote import Sum, mean_of
from steadystep.training.data.fetching import Fetcher, MicroBatch
from steadystep.training.data.seeding import generators_preserved, seed_generators
from steadystep.training.data.streams.codec import decode, encode
from steadystep.training.data.streams.fetching import batch_of, in_shard_order
from steadystep.training.data.streams.sources import Mix, Source, is_stream
from steadystep.training.elastic.context import LoopContext
from steadystep.training.optim.losses import Loss, as_sum_and_count, without_metrics
from steadystep.training.sharding.fsdp import EMPTY_UNDER_FULL

MetricFunction = Callable[[Any, Any], Mapping[str, Any] | Loss]
Fetch = Callable[[range], MicroBatch]
Scores = list[tuple[str, Sum]]

_EPOCH = 0  # not an epoch of training, and the same at every evaluation


def evaluate(
    context: LoopContext, dataset: Any, metric_fn: MetricFunction, limit: int, group: Group | None
) -> dict[str, float]:
    """The batches are the same at any size and their sum is exact, so the result does not depend on the group."""
    samples, rank, size = (
        0 if is_stream(dataset) else dataset_length(dataset),
        group.rank if group else 0,
        group.size if group else 1,
    )
    in_lockstep = context.options.sharding == "Full"
    if in_lockstep and not (group and samples):
        problem = (
            "on a stream"
            if group
            else "outside the loop, where a worker is alone. Once training has finished, evaluate model.pt"
        )
        raise Refusal(f"sharding Full does not go with run.evaluate {problem}.")
    if group:
        declare(group, Action.EVALUATE, context.state.step, samples)
    fetcher = context.fetcher.over(dataset)
    with generators_preserved(context.compute.device), _in_eval_mode(context.model), torch.no_grad():
        batches: Iterable[tuple[Fetch, range]]
        if samples:
            plan = plan_batch(samples, size, limit, fixed_cuts=True)
            cuts = plan.micro_batches(rank)
            for _ in range(plan.accumulation_steps - len(cuts) if in_lockstep else 0):
                _score(context, lambda part: fetcher.fetch(part, _EPOCH), plan.micro_batches(0)[0], metric_fn)
            batches = ((lambda part: fetcher.fetch(part, _EPOCH), indexes) for indexes in cuts)
        else:
            batches = _of_stream(fetcher, context.options.experiment.seed, limit, group)
        scores = [score for fetch, indexes in batches for score in _score(context, fetch, indexes, metric_fn)]
    reshard(context.model.modules() if in_lockstep else ())
    if group:
        context.state.used_layers.compare(group)
        scores = [score for text in group.gather_bytes(json.dumps(scores).encode()) for score in json.loads(text)]
    by_name = defaultdict(list)
    for name, loss in scores:
        by_name[name].append(loss)
    return {name: mean_of([value for pair in sums for value in pair]) for name, sums in by_name.items()}


def _of_stream(fetcher: Fetcher, seed: int, limit: int, group: Group | None) -> Iterator[tuple[Fetch, range]]:
    """This worker's batches. The main one reads a batch for each worker at a time, and sends them to all."""
    if isinstance(fetcher.dataset, Mix):
        raise Refusal("evaluate needs a dataset that ends, and a Mix does not. Evaluate each of its sources.")
    rank, size = (group.rank, group.size) if group else (0, 1)
    samples = in_shard_order([Source(fetcher.dataset)], 0, seed, 1, limit)
    for first in itertools.count(0, limit * size):
        turn = [(*pick.key, pick.offset, data) for pick, data in itertools.islice(samples, limit * size * (rank == 0))]
        if group and size > 1:
            turn = decode(group.broadcast_bytes(memoryview(bytearray(encode(turn))) if rank == 0 else None, 0))
        if not (turn or first):
            raise Refusal("The stream to evaluate is empty.")
        picked = dict(enumerate(((Pick(ShardKey(*one[:3]), one[3]), one[4]) for one in turn), first))
        if own := range(first + rank * limit, first + min((rank + 1) * limit, len(turn))):
            yield (lambda part, picked=picked: batch_of(fetcher, [picked[at] for at in part], [], seed)), own  # type: ignore[misc]
        if len(turn) < limit * size:
            return


def _score(context: LoopContext, fetch: Fetch, indexes: range, metric_fn: MetricFunction) -> Scores:
    compute = context.compute
    try:
        _, batch, size = fetch(indexes)
        if not size and context.options.sharding == "Full":
            raise Refusal(EMPTY_UNDER_FULL)
        if not size:
            return []
        batch = compute.place(batch)
        seed_generators(derive_seed("evaluate", context.options.experiment.seed, indexes.start), compute.device)
        with compute.autocast():
            metrics = metric_fn(context.model, batch)
    except torch.OutOfMemoryError:
        if len(indexes) == 1 or context.options.experiment.bitwise or context.options.sharding == "Full":
            raise
    else:
        metrics = {"loss": metrics} if isinstance(metrics, Loss) else metrics
        if not (isinstance(metrics, Mapping) and all(isinstance(name, str) for name in metrics)):
            raise Refusal(f"The metric function must return a dict by name. It gave {type(metrics).__name__}.")
        pairs = {name: as_sum_and_count(value, size, f"The metric {name!r}") for name, value in _flat(metrics).items()}
        return [(name, (total.item(), count)) for name, (total, count) in pairs.items()]
    halves = cut_share(indexes, -(-len(indexes) // 2))
    return [score for half in halves for score in _score(context, fetch, half, metric_fn)]


def _flat(metrics: Mapping[str, Any]) -> dict[str, Any]:
    flat = {name: without_metrics(value) if isinstance(value, Loss) else value for name, value in metrics.items()}
    for loss in metrics.values():
        for name, value in (loss.metrics or {}).items() if isinstance(loss, Loss) else ():
            if name in flat:
                raise Refusal(f"The metric function gave two results named {name!r}. Rename the one in a Loss.")
            flat[name] = value
    return flat


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
