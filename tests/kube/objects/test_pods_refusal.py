import pytest

from steadystep_operator.kube.manifests.pods import offer_nodes
from steadystep_operator.kube.objects.pods import PROBE, read_pod

pytestmark = pytest.mark.unit


def test_the_operators_own_choice_of_nodes_is_not_quoted_as_a_rule():
    said = "2 node(s) didn't satisfy plugin(s) [NodeAffinity], 1 node(s) didn't match pod anti-affinity rules."
    owner = {"kind": "TrainingJob", "uid": "1", "controller": True}
    metadata = {"name": "p", "namespace": "a", "uid": "2", "resourceVersion": "1", "ownerReferences": [owner]}
    metadata |= {"labels": {PROBE: "lm"}, "creationTimestamp": "1970-01-01T00:00:00Z"}
    spec = {"containers": [{"name": "probe"}]}
    offer_nodes(spec, "a")
    status = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": said}]}

    refusal = read_pod({"metadata": metadata, "spec": spec, "status": status}).probe.refusal

    assert refusal == "2 node(s) were not proposed for this pod, 1 node(s) didn't match pod anti-affinity rules."
