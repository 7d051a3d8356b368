from dataclasses import replace

import pytest

from steadystep.contract import env
from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.api.status import JobStatus
from steadystep_operator.kube.capacity.demand import demand_of
from steadystep_operator.kube.manifests.pod_template import resolve_template
from steadystep_operator.kube.manifests.pods import Launch
from steadystep_operator.kube.options import OperatorOptions
from steadystep_operator.kube.policy.decision import decide
from steadystep_operator.kube.policy.strategies.recreate import Recreate
from support.observations import NOW, ended, observe, pod, saved
from support.operator_rig import variables_of

pytestmark = pytest.mark.unit


JOB = {"resizeStrategy": "Recreate", "checkpoint": {"claimName": "runs"}}
RUNNING = JobStatus(phase="Running", replicas=2)


def decided(*pods, grant, **changes):
    return decide(observe(*pods, **{**JOB, "status": RUNNING, **changes}), grant)


def test_all_pods_start_at_once_or_none_does():
    assert decided(grant=Grant(2, additions=("a",)), replicas=2).launches == ()
    decision = decided(grant=Grant(2, additions=("a", "b")), replicas=2)
    assert decision.launches == (Launch(0, "a", 2, 0), Launch(1, "b", 2, 1))
    assert (len(decision.roster.members), saved(decision)["internal"].next_serial) == (2, 2)


def test_a_resize_stops_all_waits_until_they_have_gone_and_is_recorded_when_the_new_ones_run():
    stopped = decided(pod(0), pod(1), grant=Grant(4, additions=("b", "b")), replicas=4)
    assert (stopped.status.phase, len(stopped.removals), stopped.launches, stopped.events) == ("Resizing", 2, (), ())

    room = Grant(4, additions=tuple("aabb"))
    assert decided(pod(1, deadline=NOW + 9), grant=room, replicas=4, **saved(stopped)).launches == ()
    started = decided(grant=room, replicas=4, **saved(stopped))
    assert [launch.serial for launch in started.launches] == [2, 3, 4, 5]

    pods = [replace(pod(serial), name=name) for serial, name in enumerate(started.roster.members, start=2)]
    status = decided(*pods, grant=Grant(4), now=NOW + 12, **saved(started)).status
    (resize,) = status.resizes
    assert (resize.cause, resize.from_world_size, resize.to_world_size, resize.pause_seconds) == ("scale", 2, 4, 12)
    assert status.phase == "Running"


def test_it_does_not_stop_for_room_that_is_not_free_yet():
    assert decided(pod(0), pod(1), grant=Grant(4, additions=("b",)), replicas=4).removals == ()


def test_without_a_claim_a_resize_warns_that_the_output_goes():
    decision = decided(pod(0), pod(1), grant=Grant(1, releases=("a",)), replicas=1, checkpoint={})
    assert [event.reason for event in decision.events] == ["RestartedFromZero"]


@pytest.mark.parametrize(
    ("first", "cause", "failures"),
    [
        (ended(0, 1), "failure", 1),
        (ended(0, 137), "failure", 0),
        (ended(0, 255, disrupted=True, lost_with_node=True), "failure", 0),
        (pod(0, deadline=NOW + 9), "drain", 0),
        (ended(0, 0, disrupted=True), "drain", 0),
    ],
    ids=["raised", "killed", "rebooted", "deleted", "evicted"],
)
def test_a_peer_that_fails_with_the_first_pod_is_not_blamed(first, cause, failures):
    decision = decided(first, ended(1, 1), grant=Grant(2))
    assert (saved(decision)["internal"].recreation.cause, decision.status.failures) == (cause, failures)


def test_it_succeeds_when_the_last_pod_exits_with_0_and_is_not_resized_meanwhile():
    nearly = decided(ended(0, 0), pod(1), grant=Grant(4, additions=("b", "b")), replicas=4)
    assert (nearly.removals, nearly.status.failures) == ((), 0)
    status = decided(ended(0, 0), ended(1, 0), grant=Grant(2)).status
    assert (status.phase, status.message) == ("Succeeded", "every pod exited with 0")


def test_it_asks_only_for_sizes_that_divide_the_batch_and_is_never_moved_or_called_stalled():
    seen = observe(pod(0), pod(1), replicas=6, **JOB)
    request = demand_of(seen, None).request
    assert (request.sizes, request.movable) == ({1, 2, 4, 5}, False)
    assert demand_of(observe(pod(0), pod(1)), None).request.movable
    decision = decide(seen, Grant(2, shortfall="wants 6 replicas, has 2"))
    assert "must divide spec.batch.globalSize, 100" in decision.status.message
    assert saved(decision)["internal"].pace is None


def test_every_pod_takes_the_smallest_limit_of_any_product():
    job = observe(batch={"globalSize": 96, "maxMicroSize": 16, "maxMicroSizeByProduct": {"S": 4, "L": 32}}, **JOB).job
    resolved = resolve_template(job, OperatorOptions(trainer_image="any"), Recreate().prepare)
    variables = variables_of(Recreate().pod(job, resolved, 1, Launch(1, "a", 2, 1, product="L")))
    assert variables["STEADYSTEP_MICRO_BATCH_SIZE"] == "4"
    assert env.job_settings(variables).experiment.max_micro_batch_size == 4
    assert env.TOKEN not in variables


@pytest.mark.parametrize("strategy", ["Recreate", "InPlace"])
def test_a_preemption_names_the_size_that_the_job_had(strategy):
    grant = Grant(2, shortfall="wants 4 replicas, has 2", releases=("a", "a"), cause="preemption")
    assert decided(*map(pod, range(4)), grant=grant, resizeStrategy=strategy).status.message.startswith(
        "shrunk from 4 to 2"
    )


@pytest.mark.parametrize(
    ("first_done", "spec", "limit"), [(0, {}, 300), (1, {}, 3600), (0, {"stepTimeoutSeconds": 50}, 50)]
)
def test_a_pod_that_goes_on_after_its_peer_is_done_is_told_of_and_then_given_up(first_done, spec, limit):
    def after(seconds):
        pods = [ended(serial, 0) if serial == first_done else pod(serial) for serial in range(2)]
        return decide(observe(*pods, now=NOW + seconds, resizeStrategy="Recreate", **spec), Grant(2))

    assert (after(1).status.reason, after(1).recheck_seconds) == (None, 14)
    assert (after(limit - 1).status.reason, after(limit - 1).removals) == ("PeersNotDone", ())
    assert (after(limit).status.failures, len(after(limit).removals)) == (1, 2)
