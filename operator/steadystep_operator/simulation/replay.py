"""Moves the clock from one event to the next, until every job has finished."""

import math
from collections import deque
from collections.abc import Sequence

from steadystep_operator.simulation.allocator_scheduler import AllocatorScheduler
from steadystep_operator.simulation.job import SimulatedJob
from steadystep_operator.simulation.result import Outcome, outcome_of
from steadystep_operator.simulation.scenario import PolicyName, Scenario
from steadystep_operator.simulation.tiresias import Tiresias
from steadystep_operator.simulation.workload import Submission

_LONGEST_QUIET = 60  # seconds between allocations that are driven by events, since forecasts drift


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
