"""The pause at an event: from the last step before it to the first after, so with one ordinary step in it."""

import asyncio
import os
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

_STEADY_STEPS = {"small": 25, "large": 6, "300MB": 4, "1GB": 4, "many": 3, "100M": 4, "1B": 4}
_PATIENCE_SECONDS = 300


class Step(NamedTuple):
    time: float  # at which its last worker had made it
    ranks: dict[int, int]  # by process id


def read_steps(path):
    times, ranks = defaultdict(float), defaultdict(dict)
    for line in path.read_text().split("\n")[:-1] if path.exists() else ():
        number, moment, pid, rank = line.split()
        times[int(number)] = max(times[int(number)], float(moment))
        ranks[int(number)][int(pid)] = int(rank)
    return [Step(times[number], ranks[number]) for number in sorted(times)][:-1]


async def steady_steps(path, size, count, unlike=None):
    """All steps so far, once the last `count` were made by the same `size` processes."""
    async with asyncio.timeout(_PATIENCE_SECONDS):
        while True:
            steps = read_steps(path)
            groups = {frozenset(step.ranks) for step in steps[-count:]}
            if len(steps) >= count and len(groups) == 1 and len(group := groups.pop()) == size and group != unlike:
                return steps
            await asyncio.sleep(0.5)


def pause_after(before, steps):
    """The longest gap beside the first change of processes: one may have logged a step that its peers had not."""
    group = before[-1].ranks.keys()
    change = next(index for index in range(len(before), len(steps)) if steps[index].ranks.keys() != group)
    return max(later.time - earlier.time for earlier, later in pairwise(steps[change - 2 : change + 2]))


async def measure(kind, model, events, rounds):
    """Seconds for each event, and under "step" for an ordinary step on three workers."""
    found, count = defaultdict(list), _STEADY_STEPS[model]
    with tempfile.TemporaryDirectory() as folder:
        path, system = Path(folder, "times"), kind(Path(folder), model)
        try:
            steps = await steady_steps(path, 2, count)
            for event in events * rounds:
                before, size = read_steps(path), 2 if event == "shrink" else 3
                if event in ("grow", "shrink"):
                    system.scale(size)
                else:
                    by_rank = sorted(before[-1].ranks, key=before[-1].ranks.get)
                    os.kill(victim := by_rank[0 if event == "kill rank 0" else -1], signal.SIGKILL)
                    system.replace(victim)
                steps = await steady_steps(path, size, count, unlike=before[-1].ranks.keys())
                found[event].append(pause_after(before, steps))
                if size == 3:
                    found["step"].append(statistics.median(b.time - a.time for a, b in pairwise(steps[1 - count :])))
        finally:
            await system.close()
    return found


async def measure_grows(kind, model, rounds):
    """From two workers to three: the longest gaps until the joiner works, and the steps before and after."""
    found, count = defaultdict(list), _STEADY_STEPS[model]

    def gaps(steps):
        return [later.time - earlier.time for earlier, later in pairwise(steps)]

    with tempfile.TemporaryDirectory() as folder:
        path, system = Path(folder, "times"), kind(Path(folder), model)
        try:
            for _ in range(rounds):
                system.scale(2)
                before, began = await steady_steps(path, 2, count + 1), time.time()
                system.scale(3)
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    while system.started() < 3:
                        await asyncio.sleep(0.05)
                started = len(read_steps(path)) + 1 - len(before)
                after = (await steady_steps(path, 3, count + 1))[len(before) - 1 :]
                first = next(index for index, step in enumerate(after) if len(step.ranks) == 3)
                found["longest gap"].append(max(gaps(after[: first + 2])))
                found["after its start-up"].append(max(gaps(after[min(started + 1, first - 1) : first + 2])))
                found["step on two"].append(statistics.median(gaps(before[-count:])))
                found["step on three"].append(statistics.median(gaps(after[first + 1 :])))
                found["until the joiner works"].append(after[first].time - began)
        finally:
            await system.close()
    return found
