"""GitOps tools, OpenShift's rule for groups, Istio, and the queue between teams."""

import contextlib
import json
import socket

import psutil
import pytest

from support.apiserver import Refused, eventually
from support.command_line import steadystep
from support.documents import job_document, template
from support.operator_rig import ON_CLAIM, Scene, condition

POLICIES = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic"


def health(status):
    return [kind for kind in ("Ready", "Reconciling", "Stalled") if condition(status, kind)[0] == "True"]


@pytest.mark.parametrize("how", ["--server-side", "--server-side=false"])
def test_a_manifest_with_no_replicas_starts_at_its_minimum_and_leaves_a_scale_alone(scene, how):
    def apply():
        scene.server.kubectl(
            "apply", how, f"-n={scene.namespace}", "-f-", stdin=json.dumps(job_document(minReplicas=2))
        )
        return scene.server.request("GET", f"{scene.jobs}/lm")["spec"].get("replicas")

    scene.add_node("a", 4)
    apply()
    scene.train(2)
    assert scene.server.request("GET", f"{scene.jobs}/lm/scale")["spec"] == {"replicas": 2}
    scene.scale(3)
    assert apply() == 3
    scene.train(3)


def test_health_conditions_follow_a_job_to_its_end_where_it_has_no_workers(scene):
    scene.apply(template=template(command=[]))
    assert health(scene.status(reason="InvalidCommand")) == ["Stalled"]
    scene.edit(template=None)
    assert health(scene.status(reason="InsufficientCapacity")) == ["Reconciling"]
    scene.add_node("a", 2)
    (agent,) = scene.train(1)
    assert health(scene.status()) == ["Ready"]
    assert health(done := scene.succeed(agent)) == ["Ready"]
    labels = {"namespace": scene.namespace, "trainingjob": "lm"}
    assert done["worldSize"] == 0
    eventually(lambda: scene.operator.metrics(**labels)["steadystep_job_world_size"] == 0, "the metric")
    scene.apply("other")
    assert health(scene.fail(*scene.train(1, "other"), name="other")) == ["Stalled"]


def test_any_image_gets_a_group_for_its_claim_and_the_bundled_one_gets_requests(scene):
    scene.add_node("a", 2)
    scene.add_claim()
    scene.apply(checkpoint=ON_CLAIM, template=template())
    scene.apply("bundled")
    (own,), (bundled,) = scene.pods(1), scene.pods(1, "bundled")
    assert own["spec"]["securityContext"]["fsGroup"] == 65532
    assert (own["status"]["qosClass"], bundled["status"]["qosClass"]) == ("BestEffort", "Burstable")
    assert own["metadata"]["annotations"]["traffic.sidecar.istio.io/includeInboundPorts"] == ""
    assert own["metadata"]["annotations"]["sidecar.istio.io/nativeSidecar"] == "true"


def test_a_cluster_that_allows_only_its_own_groups_gets_none_from_us(scene):
    def is_refused():
        spec = {"securityContext": {"fsGroup": 1}, "containers": [{"name": "main", "image": "any"}]}
        with contextlib.suppress(Refused):
            return not scene.server.request(
                "POST", f"{scene.core}/pods?dryRun=All", {"metadata": {"name": "a"}, "spec": spec}
            )
        return True

    name, pods = {"name": scene.namespace}, {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
    here = {"matchLabels": {"kubernetes.io/metadata.name": scene.namespace}}
    match = {"namespaceSelector": here, "resourceRules": [{**pods, "operations": ["CREATE"]}]}
    rule = {"expression": "!has(object.spec.securityContext.fsGroup)", "message": "not an allowed group"}
    scene.server.request(
        "POST", f"{POLICIES}ies", {"metadata": name, "spec": {"matchConstraints": match, "validations": [rule]}}
    )
    binding = {"policyName": scene.namespace, "validationActions": ["Deny"]}
    scene.server.request("POST", f"{POLICIES}ybindings", {"metadata": name, "spec": binding})
    eventually(is_refused, "the policy to hold")
    scene.add_node("a", 1)
    scene.add_claim()
    scene.apply(checkpoint=ON_CLAIM)
    scene.train(1)


def test_namespaces_take_turns_and_each_job_sees_its_place_but_no_other_names(scene):
    with contextlib.ExitStack() as stack:
        other = stack.enter_context(contextlib.closing(Scene(scene.server, scene.operator)))
        stack.callback(scene.server.request, "DELETE", scene.jobs)  # closing waits until no GPU is wanted
        scene.add_node("a", 1)
        for number in range(4):
            scene.apply(f"sweep-{number}")
        (first,) = scene.pods(1, "sweep-0")
        other.apply("late")
        assert scene.namespace not in json.dumps(other.status("late", queuePosition=1))
        scene.status("sweep-3", queuePosition=4)
        table = steadystep("status", "-A", f"--kubeconfig={scene.server.kubeconfig()}").out
        rows = {tuple(row.split()[:2]): row.split()[-2:] for row in table.splitlines()}
        assert (rows["NAMESPACE", "NAME"], rows[other.namespace, "late"]) == (
            ["QUEUE", "REASON"],
            ["1", "InsufficientCapacity"],
        )

        scene.delete("sweep-0")
        scene.vanish(first)
        other.train(1, "late")
        scene.status("sweep-1", queuePosition=1)


def test_an_empty_metrics_host_is_every_address(start_operator):
    operator = start_operator("--metrics-host=")
    listening = psutil.Process(operator.pid).net_connections()
    assert {one.family for one in listening if one.status == "LISTEN"} == {socket.AF_INET, socket.AF_INET6}
