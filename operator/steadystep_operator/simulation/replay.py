"""Moves the clock from one event to the next, until every job has finished."""

import math
from collections import deque
from collections.abc import Sequence

from steadystep_operator.simulation.allocator_scheduler import Allocating
from steadystep_operator.simulation.job import Training
from steadystep_operator.simulation.result import Outcome, outcome_of
from steadystep_operator.simulation.scenario import PolicyName, Rules
from steadystep_operator.simulation.tiresias import Tiresias
from steadystep_operator.simulation.workload import Submission

_LONGEST_QUIET = 60  # seconds between allocations that are driven by events, since forecasts drift


def replay(workload: Sequence[Submission], rules: Rules) -> Outcome:
    scheduler = Tiresias(rules) if rules.policy is PolicyName.TIRESIAS else Allocating(rules)
    everyone = [Training(submission, rules) for submission in workload]
    coming, present, due = deque(everyone), list[Training](), math.inf
    while coming or present:
        arrival = coming[0].submission.time if coming else math.inf
        now = min(arrival, due, *(job.next_event() for job in present))
        news = [job.advance(now) for job in present]
        present = [job for job in present if job.finished_at is None]
        while coming and coming[0].submission.time <= now:
            present.append(coming.popleft())
        if now == arrival or any(news):
            due = min(due, math.ceil(now / rules.interval) * rules.interval if rules.interval else now)
        if now >= due:
            scheduler.schedule(present, now)
            due = now + (rules.interval or _LONGEST_QUIET) if present else math.inf
    return outcome_of(everyone, rules)
