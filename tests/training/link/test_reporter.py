import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from steadystep.contract.messages import MAX_RECENT, Generation, Report, Seat
from steadystep.contract.settings import Experiment
from steadystep.contract.steplog import StepRecord
from steadystep.contract.timeline import Timeline
from steadystep.training.link.base import FixedLink
from steadystep.training.link.reporter import Reporter

pytestmark = pytest.mark.unit


@pytest.fixture
def reporter():
    link = FixedLink()
    yield Reporter(link, Timeline(Experiment(global_batch_size=2, steps=9), 10))
    link.restore_signals()


def test_a_pause_runs_from_the_end_of_the_loops_body_to_the_end_of_the_next_step(reporter, monkeypatch):
    def at(seconds):
        monkeypatch.setattr(time, "monotonic", lambda: seconds)

    def step_in(number, size):
        seats = tuple(Seat(name=str(place), host="host", store_port=1) for place in range(size))
        reporter.forming(generation := Generation(number=number, seats=seats, cause="scale"))
        record = StepRecord(step=number, epoch=1, lr=1, loss=1, samples=2, data_digest="", world_size=size, time=0)
        reporter.step_finished(record, generation, is_main=True)

    at(100)
    step_in(1, 1)
    at(160)
    reporter.body_finished()
    at(162)
    step_in(2, 2)

    assert [(one.after_step, one.cause, one.pause_seconds) for one in reporter.link.report.resizes] == [(1, "scale", 2)]


def test_threads_that_report_at_once_lose_nothing(reporter, monkeypatch):
    def warn_and_save(step):
        reporter.warn("Test", "a warning")
        reporter.link.update(Report(last_checkpoint=step))

    monkeypatch.setattr("steadystep.training.link.reporter.log.disabled", True)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(warn_and_save, range(2000)))
    finally:
        sys.setswitchinterval(interval)

    assert [notice.number for notice in reporter.link.report.notices] == list(range(2001 - MAX_RECENT, 2001))


def test_an_update_keeps_what_it_does_not_name_and_can_clear_a_field(reporter):
    reporter.link.update(Report(phase="training", drift="astray", is_main=True))
    reporter.link.update(Report(drift=None))
    assert reporter.link.report == Report(phase="training", is_main=True)
