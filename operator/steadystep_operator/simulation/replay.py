"""Moves the clock from one event to the next, until every job has finished."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from steadystep.contract.model import JsonModel
from steadystep_operator.simulation.job import SimulatedJob
from steadystep_operator.simulation.scenario import PolicyName, Scenario
from steadystep_operator.simulation.schedulers import AllocatorScheduler, Tiresias
from steadystep_operator.simulation.workload import Submission

_LONGEST_QUIET = 60  # seconds between allocations that are driven by events, since forecasts drift


class JobOutcome(JsonModel):
    name: str
    application: str
    submitted_at: float
    started_at: float
    finished_at: float
    completion_seconds: float  # from submission
    gpu_seconds: float
    resizes: int
    gpus: list[tuple[float, int]]  # how many it held, from each time on


class Outcome(JsonModel):
    policy: PolicyName
    gpus: int
    mean_completion_seconds: float
    p99_completion_seconds: float
    makespan_seconds: float
    gpu_seconds: float
    jobs: list[JobOutcome]


def outcome_of(finished: Sequence[SimulatedJob], scenario: Scenario) -> Outcome:
    jobs = [
        JobOutcome(
            name=job.submission.name,
            application=job.submission.application.name,
            submitted_at=job.submission.time,
            started_at=job.sizes[0][0],
            finished_at=job.sizes[-1][0],
            completion_seconds=job.sizes[-1][0] - job.submission.time,
            gpu_seconds=job.gpu_seconds,
            resizes=len(job.sizes) - 2,
            gpus=job.sizes,
        )
        for job in finished
    ]
    completions = [job.completion_seconds for job in jobs]
    return Outcome(
        policy=scenario.policy,
        gpus=scenario.gpus,
        mean_completion_seconds=float(np.mean(completions)),
        p99_completion_seconds=float(np.percentile(completions, 99)),
        makespan_seconds=max(job.finished_at for job in jobs) - min(job.submitted_at for job in jobs),
        gpu_seconds=sum(job.gpu_seconds for job in jobs),
        jobs=jobs,
    )


def replay(workload: Sequence[Submission], scenario: Scenario) -> Outcome:
    scheduler = Tiresias(scenario) if scenario.policy is PolicyName.TIRESIAS else AllocatorScheduler(scenario)
    everyone = [SimulatedJob(submission, scenario) for submission in workload]
    coming, present, due = deque(everyone), list[SimulatedJob](), math.inf
    while coming or present:
        arrival = coming[0].submission.time if coming else math.inf
        now = min(arrival, due, *(job.next_event() for job in present))
        news = [job.advance(now) for job in present]
        present = [job for job in present if job.finished_at is None]
        while coming and coming[0].submission.time <= now:
            present.append(coming.popleft())
        if now == arrival or any(news):
            due = min(due, math.ceil(now / scenario.interval) * scenario.interval if scenario.interval else now)
        if now >= due:
            scheduler.schedule(present, now)
            due = now + (scenario.interval or _LONGEST_QUIET) if present else math.inf
    return outcome_of(everyone, scenario)
