from collections import Counter
from itertools import accumulate

import pytest

from steadystep_operator.simulation.applications import Application
from steadystep_operator.simulation.replay import replay
from steadystep_operator.simulation.scenario import PolicyName, Scenario
from steadystep_operator.simulation.workload import read_workload

pytestmark = pytest.mark.unit


def test_a_job_waits_for_the_interval_doubles_and_stops_at_each_change(run_even):
    [job] = run_even([(10, 1)])

    # 30 s at a quarter of a step a second, 30 s at a half, and the other 77.5 steps at one.
    assert job.gpus == [(60, 1), (120, 2), (180, 4), (pytest.approx(210 + 77.5), 0)]
    assert job.completion_seconds == pytest.approx(277.5)


def test_a_job_trains_on_while_new_workers_start(run_even):
    [job] = run_even([(10, 1)], interval=0, resize_seconds=2)

    # Each size reports 10 s after its 30 s start and 2 s pause, and trains for 30 s more.
    assert job.gpus == [(10, 1), (52, 2), (94, 4), (pytest.approx(126 + 100 - 40 / 4 - 40 / 2), 0)]


def test_tiresias_fills_gaps_and_demotes_after_sixteen_gpu_hours(run_even):
    first, large, small = run_even([(0, 2), (0, 4), (0, 2)], policy=PolicyName.TIRESIAS)
    assert (first.started_at, small.started_at, large.started_at) == (0, 0, 240)

    long, later = run_even([(0, 4), (0, 4)], steps=20_000, policy=PolicyName.TIRESIAS)
    assert later.started_at == 4 * 3600
    assert long.gpus[:3] == [(0, 4), (4 * 3600, 0), (8 * 3600, 4)]


@pytest.mark.parametrize("scenario", [{}, {"fixed_batch": True}, {"interval": 0, "resize_seconds": 2}])
def test_goodput_finishes_the_example_soonest_and_no_policy_overbooks(example, scenario):
    workload = read_workload(example / "workload.csv", example / "profiles")
    outcomes = {policy: replay(workload, Scenario(nodes=2, policy=policy, **scenario)) for policy in PolicyName}

    assert min(outcomes, key=lambda policy: outcomes[policy].mean_completion_seconds) is PolicyName.GOODPUT
    for outcome in outcomes.values():
        changes = Counter()
        for job in outcome.jobs:
            for (_, before), (time, after) in zip([(0, 0), *job.gpus], job.gpus, strict=False):
                changes[time] += after - before
        assert max(accumulate(change for _, change in sorted(changes.items()))) == 8


def test_times_are_linear_between_what_was_measured(example):
    at = Application(example / "profiles/language").step_times.at

    def midway(one, other):
        return pytest.approx([(first + second) / 2 for first, second in zip(one, other, strict=True)])

    assert at([4], 9) == midway(at([4], 2), at([4], 16))
    assert at([3], 2) == midway(at([2], 2), at([4], 2))
    assert at([4, 4, 4], 2) == midway(at([4, 4], 2), at([4, 4, 4, 4], 2))
    assert at([1], 16) == pytest.approx((0.37, 0))
