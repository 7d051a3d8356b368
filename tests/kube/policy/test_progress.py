import pytest

from steadystep.contract.messages import Notice, Resize
from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.api.status import MAX_WARNINGS, JobStatus
from steadystep_operator.kube.objects.jobs import Event, InternalStatus
from steadystep_operator.kube.policy.decision import decide
from steadystep_operator.kube.policy.events import events_between
from steadystep_operator.kube.policy.progress import is_only_progress, reported_status, without_progress
from support.observations import conditions, observe, pod, roster_of, saved, training
from support.scripted_agent import progress

pytestmark = pytest.mark.unit


def hear(before=None, **said):
    return decide(
        observe(pod(0), reports={"p0": training(is_main=True, **said)}, **saved(before) if before else {}), Grant(1)
    )


def test_progress_alone_is_not_worth_a_write_at_once():
    first = hear(progress=progress(1))
    second = hear(first, progress=progress(2, loss=1.0), last_checkpoint=2)
    assert (second.status.step, second.status.loss, second.status.last_checkpoint) == (2, 1.0, 2)
    assert without_progress(first.status) == without_progress(second.status)
    assert without_progress(first.status) != without_progress(hear(first, drift="twice a step").status)


def test_going_back_to_a_checkpoint_keeps_the_samples_and_the_last_loss():
    status = hear(hear(progress=progress(30)), progress=progress(20, learning_rate=None, loss=None)).status
    assert (status.step, status.samples, status.loss) == (20, 3000, 2.5)


def test_a_pod_that_has_left_does_not_speak_for_the_job():
    reports = {"p0": training(progress=progress(5)), "p1": training(progress=progress(9), last_checkpoint=9)}
    status = reported_status(
        observe(pod(0), pod(1), reports=reports, internal=InternalStatus(roster=roster_of(1))), None
    )
    assert (status.step, status.last_checkpoint) == (5, None)


def test_a_resize_and_a_notice_are_taken_once_however_often_they_are_reported():
    resize = Resize(generation=1, cause="scale", after_step=3, from_world_size=2, to_world_size=1, pause_seconds=0.5)
    said = {"resizes": (resize,), "notices": (Notice(number=1, reason="BatchNorm", message="it differs"),)}
    first = hear(**said)
    second = hear(first, **said)
    assert (first.notices, second.notices) == ((Event("BatchNorm", "it differs", warning=True),), ())
    assert (len(second.status.resizes), second.status.resize_counts) == (1, {"scale": 1})
    assert [event.reason for event in events_between(JobStatus(), first.status)] == ["NoClaim", "Resized", "Started"]
    assert list(events_between(first.status, second.status)) == []


@pytest.mark.parametrize(("given", "shown"), [("CheckpointFailed", "CheckpointFailed"), ("Succeeded", "StorageFailed")])
def test_a_storage_problem_stands_until_the_main_worker_clears_it(given, shown):
    troubled = hear(storage_problem=Notice(number=1, reason=given, message="full"))
    assert troubled.status.reason == shown
    paused = decide(observe(replicas=0, **saved(troubled)), Grant(0))
    assert conditions(paused.status)["StorageHealthy"] == ("False", shown)
    assert conditions(hear(troubled).status)["StorageHealthy"] == ("True", "NoneReported")


def test_drift_stays():
    assert conditions(hear(hear(drift="twice a step")).status)["ScheduleDrift"] == ("True", "OffPlan")


def test_a_resume_that_differs_is_a_condition_that_keeps_its_first_words():
    first = hear(resume_differs="the loss differs")
    assert (first.status.reason, conditions(first.status)["ResumeDiffers"]) == (None, ("True", "ResumeDiffers"))
    assert hear(hear(first, resume_differs="other words")).status == first.status


def test_going_back_within_a_generation_loses_no_progress_and_lowers_no_counter():
    ahead = hear(progress=progress(30, non_finite_steps=2), last_checkpoint=20)
    back = hear(ahead, progress=progress(20, learning_rate=None, loss=None), resumed_from=20, last_checkpoint=20)
    again = hear(back, progress=progress(21, non_finite_steps=1), resumed_from=20, last_checkpoint=20)
    for decision, step in ((back, 20), (again, 21)):
        status = decision.status
        assert (status.step, status.samples, status.non_finite_steps, status.last_checkpoint) == (step, 3000, 2, 20)
        assert (status.phase, status.reason, status.failures, decision.events) == ("Running", None, 0, ())
        assert "ProgressLost" not in conditions(status)
        assert is_only_progress(ahead.status, status)


def test_the_newest_warning_of_each_reason_is_kept_and_forces_no_write():
    decision = first = hear()
    for number, reason in enumerate("ABCDEFGHIJC"):
        decision = hear(decision, notices=(Notice(number=number, reason=reason, message=f"{number} " * 600),))
    warnings = decision.status.warnings
    assert [warning.reason for warning in warnings] == list("DEFGHIJC")
    assert (len(warnings), warnings[-1].message[:3], len(warnings[-1].message)) == (MAX_WARNINGS, "10 ", 600)
    assert is_only_progress(first.status, decision.status)


def test_an_overdue_worker_is_shown_while_it_lasts_and_forces_no_write():
    before, during = hear(), hear(hear(), overdue="Worker 0 is in load.")
    assert (during.status.reason, during.status.message) == ("StepOverdue", "pod p0: Worker 0 is in load.")
    assert hear(during).status == before.status
    assert is_only_progress(before.status, during.status)
    assert is_only_progress(during.status, before.status)
    assert not is_only_progress(during.status, hear(during, drift="twice a step").status)
    assert list(events_between(before.status, during.status)) == [], "the worker's own warning is the event"
