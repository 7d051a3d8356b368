"""A group that can never be made."""

import signal

import pytest

from support.jobs import finish
from support.training import assert_same_experiment, batches_of, plain_loop, script

pytestmark = pytest.mark.usefixtures("short_timeouts")

STEPS = {"duration": {"steps": 8}}
NO_INTERFACE = {"listens_on": "no such interface"}


def test_at_the_start_the_job_fails_with_the_cause(lab):
    run = lab.run(script(**NO_INTERFACE), 8, replicas=2, expect=1, **STEPS)

    assert "Failed: The workers have failed to connect 3 times in a row: no such interface." in run.text
    assert "NCCL_SOCKET_IFNAME" in run.text


def test_a_joiner_is_turned_away_and_the_job_trains_on(lab):
    run = lab.run(script(on_rank={"1": NO_INTERFACE}), 8, resize="3:2", **STEPS)

    assert "was turned away" in run.text
    assert run.column("worldSize") == [1] * 8
    assert_same_experiment(run, plain_loop(script(), batches_of(50, 8, steps=8)))


def test_ctrl_c_ends_the_tries(lab):
    process = lab.start(script(**NO_INTERFACE), 8, replicas=2, **{**STEPS, "backoffLimit": 1000})
    assert any("failed to connect" in line for line in process.stdout)
    process.send_signal(signal.SIGINT)

    assert finish(process, lab.output, expect=130).log == []
