"""The two small exchanges around each round of collective work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate, pairwise

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict

from steadystep.contract.batch import BatchPlan
from steadystep.contract.order import data_digest
from steadystep.training.base.errors import LeftAlone, Refusal
from steadystep.training.comm.group import Group

Loss = tuple[float, float]  # a sum, and the count that it is over

_MOST_SUSPECTS = 128


class Action(IntEnum):
    """What a worker can do between two steps that needs all of its peers."""

    STEP = 1
    EVALUATE = 2
    FINISH = 3
    HALT = 4
    LEAVE = 5
    VERIFY = 6


class Intent:
    """Declares what this worker does next, so that workers whose loop bodies disagree fail instead of hanging.

    It travels while the worker computes. Call `check` before waiting for anything else.
    """

    def __init__(self, group: Group, action: Action, step: int, samples: int = 0) -> None:
        self._group = group
        self._rows = group.start_gather(torch.tensor([action, step, samples]))

    def check(self) -> None:
        self._group.wait(operations=1)
        first, *others = self._rows.tolist()
        for rank, other in enumerate(others, start=1):
            if other != first:
                # Whether one that left did so by mistake or by an exception, only its exit will tell.
                raise (LeftAlone if Action.LEAVE in self._rows[:, 0].tolist() else Refusal)(
                    f"After step {first[1]}, worker 0 {_describe(first)}, but worker {rank} {_describe(other)}. "
                    "Every worker must make the same calls to evaluate, and break or stop at the same step: "
                    "neither may depend on is_main, the clock or the rank."
                )


def _describe(row: list[int]) -> str:
    return {
        Action.STEP: "went on to the next step",
        Action.EVALUATE: f"called evaluate on {row[2]} samples",
        Action.FINISH: "called stop",
        Action.LEAVE: "left the loop with break or an exception",
        Action.VERIFY: "went on to the next step",
        Action.HALT: "paused",
    }[Action(row[0])]


@dataclass(frozen=True)
class Ballot:
    """One worker's account of a step."""

    generation: int  # the newest that it has heard of
    stopping: bool
    seconds: float  # spent on its own micro-batches
    micro_sizes: Sequence[int]
    losses: Sequence[Loss]  # one for each micro-batch
    indexes: Sequence[int]
    digest: float = 0  # of this step's part of the state
    tolerance: float = 0  # by which digests may differ, relative to their size
    non_finite: bool = False  # its loss, or the summed gradient
    second_try: bool = False  # at a step that was not finite
    saves: bool = False  # a checkpoint is due after this step
    unseated: bool = False  # it has no seat in the newest generation that it has heard of
    # The rest comes only from the library's own loop.
    out_of_memory: bool = False
    used: Sequence[bool] = ()  # for each trainable parameter, whether it got a gradient
    squares: Sequence[float] = ()  # if the noise is measured: each micro-batch's squared gradient norm over its count
    # The main worker's word holds for all: two kinds of device might not agree on these to the last bit.
    noise_scale: float | None = None
    next_batch: int = 0


class Tally(BaseModel):
    """The job's account of a step. Whoever has it knows that every worker holds the whole gradient."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    generation: int  # the newest that all have heard of
    stopping: bool  # someone has been told to stop
    redo: bool
    world_size: int
    micro_batch_size: int
    accumulation_steps: int
    loss_sum: float
    count: float
    used: tuple[bool, ...]
    seconds: tuple[float, ...]  # by rank
    samples: int
    data_digest: str
    squares: float
    measured_passes: int
    noise_scale: float | None
    next_batch: int
    # With defaults, so that the summary of an older release's worker can be read, and that worker told why it differs.
    states_agree: bool = True
    non_finite: bool = False
    second_try: bool = False
    suspects: tuple[int, ...] = ()  # if it was not finite: indexes of samples that may be the cause
    saves: bool = False
    shrinks: bool = False


def hold_vote(group: Group, ballot: Ballot, plan: BatchPlan) -> Tally:
    header = {
        "generation": ballot.generation,
        "stopping": ballot.stopping,
        "out_of_memory": ballot.out_of_memory,
        "micro_size": max(ballot.micro_sizes, default=0),
        "micro_batches": len(ballot.micro_sizes),
        "seconds": ballot.seconds,
        "samples": len(ballot.indexes),
        "squares": sum(ballot.squares),
        "measured_passes": len(ballot.squares),
        "noise_scale": math.nan if ballot.noise_scale is None else ballot.noise_scale,
        "next_batch": ballot.next_batch,
        "digest": ballot.digest,
        "non_finite": ballot.non_finite,
        "second_try": ballot.second_try,
        "saves": ballot.saves,
        "unseated": ballot.unseated,
    }
    # Each micro-batch has its own loss, so that their exact sum is the same however they were shared out.
    slots = plan.accumulation_steps
    losses = ballot.losses if len(ballot.losses) <= slots else [sum_losses(ballot.losses)]
    fields: list[tuple[Sequence[float], int]] = [
        (list(header.values()), len(header)),
        ([value for loss in losses for value in loss], 2 * slots),
        (ballot.used, len(ballot.used)),
        (ballot.indexes, max(plan.shares)),
    ]
    ends = list(accumulate((width for _, width in fields), initial=0))
    row = np.zeros(ends[-1])
    for (values, _), start in zip(fields, ends, strict=False):
        row[start : start + len(values)] = values
    rows = group.gather(torch.from_numpy(row)).numpy()
    headers, all_losses, used, indexes = (rows[:, start:stop] for start, stop in pairwise(ends))

    by_rank = dict(zip(header, headers.T.tolist(), strict=True))
    padded = indexes.astype(np.int64).tolist()
    fetched = [index for own, count in zip(padded, by_rank["samples"], strict=True) for index in own[: int(count)]]
    loss_sum, count = sum_losses(all_losses.reshape(-1, 2).tolist())
    non_finite = any(by_rank["non_finite"])
    return Tally(
        generation=int(min(by_rank["generation"])),
        stopping=any(by_rank["stopping"]),
        redo=any(by_rank["out_of_memory"]),
        world_size=group.size,
        micro_batch_size=int(max(by_rank["micro_size"])),
        accumulation_steps=int(max(by_rank["micro_batches"])),
        loss_sum=loss_sum,
        count=count,
        used=tuple(np.count_nonzero(used, axis=0).astype(bool).tolist()),
        seconds=by_rank["seconds"],
        samples=len(fetched),
        data_digest=data_digest(fetched),
        squares=sum(by_rank["squares"]),
        measured_passes=int(sum(by_rank["measured_passes"])),
        noise_scale=None if math.isnan(by_rank["noise_scale"][0]) else by_rank["noise_scale"][0],
        next_batch=int(by_rank["next_batch"][0]),
        states_agree=digests_agree(by_rank["digest"], ballot.tolerance),
        non_finite=non_finite,
        second_try=any(by_rank["second_try"]),
        suspects=_suspects(all_losses, padded, by_rank["samples"], plan) if non_finite else (),
        saves=any(by_rank["saves"]),
        shrinks=any(by_rank["unseated"]),
    )


def digests_agree(digests: Sequence[float], tolerance: float) -> bool:
    return max(digests) - min(digests) <= tolerance * max(digests)


def _suspects(losses: np.ndarray, indexes: list[list[int]], counts: list[float], plan: BatchPlan) -> tuple[int, ...]:
    """The samples of the micro-batches whose loss is not finite. All of them, if only the gradient shows it."""
    found, everyones = [], []
    for sums, own, count, sizes in zip(losses[:, ::2], indexes, counts, plan.ranks, strict=True):
        everyones += own[: int(count)]
        # A worker that cut its share otherwise has sent one sum for all of it.
        if np.count_nonzero(sums) != len(sizes) and not np.isfinite(sums).all():
            found += own[: int(count)]
            continue
        for total, (start, stop) in zip(sums, pairwise(accumulate(sizes, initial=0)), strict=False):
            found += [] if math.isfinite(total) else own[start:stop]
    return tuple((found or everyones)[:_MOST_SUSPECTS])


def sum_losses(losses: Sequence[Sequence[float]]) -> Loss:
    """Rounded once, so the order of the terms does not matter."""
    sums = [loss[0] for loss in losses]
    try:
        total = math.fsum(sums)
    except (OverflowError, ValueError):
        total = sum(sums)  # a diverged loss: infinite or NaN in any order
    return total, math.fsum(loss[1] for loss in losses)
