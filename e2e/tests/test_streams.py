"""The example that pretrains on a mixture of packed, compressed shards."""

from itertools import groupby

import pytest

from e2e.tests.script import STEPS

pytestmark = pytest.mark.usefixtures("jobs_removed_afterwards")


def test_a_mixture_of_streams_ends_on_the_same_bits_through_a_resize(script):
    resized = script.start("mixture", replicas=1, program="pretraining.py")
    resized.wait_until("it runs", lambda status: status.get("phase") == "Running")
    with resized.slowed_down(resized.workers()[0]):
        resized.wait_until_training(1)
        fixed = script.start("mixture-fixed", replicas=1, program="pretraining.py")
        resized.scale(2)
        resized.wait_until_training(2)
    for job in (resized, fixed):
        job.wait_until_succeeded()

    steps = script.claim.steps(resized.name)
    assert [size for size, _ in groupby(step["worldSize"] for step in steps)] == [1, 2]
    prose, code = (sum(step["sources"][source] for step in steps) for source in (0, 1))
    assert (prose, code) == pytest.approx((0.7 * 24 * STEPS, 0.3 * 24 * STEPS), abs=1)
    script.assert_same_bits(resized, fixed)
