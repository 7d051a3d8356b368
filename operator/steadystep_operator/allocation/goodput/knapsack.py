"""Picks one option for each job, for the most utility within a budget."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadystep_operator.allocation.topology import Counts

Utilities = NDArray[np.float64]

_MOST_SOLVED_EXACTLY = 32
_PRICE_HALVINGS = 24


class Choices(NamedTuple):
    """What each of one job's options costs, and is worth."""

    costs: Counts  # rising
    utilities: Utilities


def best_options(jobs: Sequence[Choices], budget: int) -> list[int]:
    """The number of each job's option. Every job gets its cheapest, even beyond the budget."""
    unit = max(1, int(np.gcd.reduce(np.concatenate([job.costs for job in jobs]))))
    spare = max(0, budget - sum(int(job.costs[0]) for job in jobs)) // unit
    jobs = [Choices((job.costs - job.costs[0]) // unit, job.utilities) for job in jobs]
    if len(jobs) <= _MOST_SOLVED_EXACTLY:
        return _exactly(jobs, spare)
    # At the price that clears the market most jobs have a clear choice. Only the closest calls are solved exactly.
    picks, doubtful = _by_price(jobs, spare)
    spare -= sum(int(job.costs[picks[number]]) for number, job in enumerate(jobs) if number not in doubtful)
    for number, pick in zip(doubtful, _exactly([jobs[number] for number in doubtful], spare), strict=True):
        picks[number] = pick
    return picks


def _exactly(jobs: Sequence[Choices], budget: int) -> list[int]:
    budget = min(budget, sum(int(job.costs[-1]) for job in jobs))
    amounts, choices = np.arange(budget + 1), []
    best = np.append(np.zeros(budget + 1), -np.inf)  # by amount spent at most; the last stands for overspending
    for job in jobs:
        totals = best[np.maximum(amounts[:, None] - job.costs, -1)] + job.utilities
        choices.append(totals.argmax(axis=1))
        best[:-1] = totals[amounts, choices[-1]]
    picks = []
    for job, choice in zip(reversed(jobs), reversed(choices), strict=True):
        picks.append(int(choice[budget]))
        budget -= int(job.costs[picks[-1]])
    return picks[::-1]


def _by_price(jobs: Sequence[Choices], budget: int) -> tuple[list[int], list[int]]:
    """Choices within the budget, and the jobs whose second choice is nearest to their first."""
    rows, width = np.arange(len(jobs)), max(2, *(len(job.costs) for job in jobs))
    costs, utilities = np.zeros((len(jobs), width)), np.full((len(jobs), width), -np.inf)
    for row, job in enumerate(jobs):
        costs[row, : len(job.costs)], utilities[row, : len(job.costs)] = job
    high = float((utilities.max(axis=1) - utilities[:, 0]).max()) * 2 + 1e-12
    low = high * 1e-15
    for _ in range(_PRICE_HALVINGS):
        price = (low * high) ** 0.5
        is_overspent = costs[rows, (utilities - price * costs).argmax(axis=1)].sum() > budget
        low, high = (price, high) if is_overspent else (low, price)
    profits = utilities - high * costs
    second, first = np.sort(profits, axis=1)[:, -2:].T
    return profits.argmax(axis=1).tolist(), np.argsort(first - second, kind="stable")[:_MOST_SOLVED_EXACTLY].tolist()
