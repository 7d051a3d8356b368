import pytest

from steadystep_operator.kube.objects.quotas import pod_footprint, read_quota

pytestmark = pytest.mark.unit


GPUS = "requests.nvidia.com/gpu"
ONE_GPU = {"containers": [{"resources": {"limits": {"nvidia.com/gpu": 1}}}]}


def selecting(operator, *values):
    return {
        "scopeSelector": {"matchExpressions": [{"scopeName": "PriorityClass", "operator": operator, "values": values}]}
    }


@pytest.mark.parametrize(
    ("scope", "covered", "not_covered"),
    [
        ({"scopes": ["Terminating"]}, {"activeDeadlineSeconds": 5}, {}),
        ({"scopes": ["NotTerminating"]}, {}, {"activeDeadlineSeconds": 5}),
        ({"scopes": ["BestEffort"]}, {}, {"resources": {"requests": {"cpu": 1}}}),
        ({"scopes": ["NotBestEffort"]}, {"resources": {"limits": {"memory": 1}}}, {}),
        (selecting("In", "high"), {"priorityClassName": "high"}, {"priorityClassName": "low"}),
        (selecting("NotIn", "high"), {}, {"priorityClassName": "high"}),
        (selecting("Exists"), {"priorityClassName": "high"}, {}),
        (selecting("DoesNotExist"), {}, {"priorityClassName": "high"}),
        (
            {"scopes": ["CrossNamespacePodAffinity"]},
            {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"namespaces": ["a"]}]}}},
            {"affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{}]}}},
        ),
    ],
)
def test_scopes(scope, covered, not_covered):
    quota = read_quota({"metadata": {"namespace": "a", "name": "team"}, "spec": {"hard": {"pods": 9}, **scope}})
    assert [bool(quota.charges(pod_footprint({**ONE_GPU, **pod}))) for pod in (covered, not_covered)] == [True, False]


def test_a_pod_is_charged_under_each_name_that_a_quota_may_use():
    names = ["cpu", "requests.cpu", "limits.cpu", "count/pods", GPUS, "nvidia.com/gpu", "services"]
    quota = read_quota({"metadata": {"namespace": "a", "name": "team"}, "spec": {"hard": dict.fromkeys(names, 9)}})
    container = {"resources": {"requests": {"cpu": "500m"}, "limits": {"cpu": 2, "nvidia.com/gpu": 4}}}
    charges = {
        limit.resource: cost for limit, cost in quota.charges(pod_footprint({"containers": [container]})).items()
    }
    assert charges == {"cpu": 500, "requests.cpu": 500, "limits.cpu": 2000, "count/pods": 1000, GPUS: 4000}
