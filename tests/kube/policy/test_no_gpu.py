import pytest

from steadystep.contract.messages import Exit, Report
from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.coordination.roster import Roster
from steadystep_operator.kube.capacity.demand import demand_of
from steadystep_operator.kube.objects.jobs import InternalStatus
from steadystep_operator.kube.policy.decision import decide
from support.observations import observe, pod, roster_of

pytestmark = pytest.mark.unit


def with_a_pod_that_found_none(roster, *, permanent=False, **spec):
    ending = Exit(code=2, message="The driver is too old.", no_gpu=True, permanent=permanent)
    reports = {"p1": Report(exit=ending)} | ({} if roster.members else {"p0": Report()})
    return observe(pod(0), pod(1, "b"), reports=reports, internal=InternalStatus(roster=roster, next_serial=2), **spec)


@pytest.mark.parametrize("permanent", [False, True])
def test_a_job_that_trains_goes_on_without_that_node_and_says_so(permanent):
    seen = with_a_pod_that_found_none(roster_of(1), permanent=permanent, backoffLimit=0)
    decision = decide(seen, Grant(2, additions=("c",)))
    assert (decision.status.reason, decision.status.failures) == ("NoGPU", 0)
    assert decision.status.message == "pod p1 on node b: The driver is too old."
    assert demand_of(seen, None).request.constraints.avoided == {"b"}
    assert [launch.node for launch in decision.launches] == ["c"]


def test_a_job_that_has_yet_to_train_spends_a_retry_even_while_another_pod_starts():
    seen = with_a_pod_that_found_none(Roster())
    status = decide(seen, Grant(2)).status
    assert (status.phase, status.reason, status.failures) == ("Pending", "NoGPU", 1)
    assert demand_of(seen, None).request.constraints.avoided == {"b"}


@pytest.mark.parametrize("last", [{"backoffLimit": 0}, {"permanent": True}])
def test_a_job_that_fails_of_it_keeps_the_reason(last):
    status = decide(with_a_pod_that_found_none(Roster(), **last), Grant(2)).status
    assert (status.phase, status.reason, status.message) == ("Failed", "NoGPU", "The driver is too old.")
