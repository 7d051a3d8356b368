"""What the operator may do, and how little a job's pods can make it do."""

import itertools
import json

import pytest

from steadystep.contract.goodput.steptime import ExchangeTime, StepTimeModel
from steadystep.contract.messages import MAX_MESSAGE_BYTES, MAX_RECENT, MAX_TEXT, Notice, Progress
from support.documents import job_document, template
from support.fault_proxy import Fault
from support.operator_rig import name_of
from support.scripted_agent import progress


@pytest.mark.parametrize("verb", ["get", "list", "watch"])
def test_the_charts_role_cannot_read_secrets(control_plane, operator_token, verb):
    def may(resource):
        account = "--as=system:serviceaccount:default:steadystep"
        return control_plane.kubectl("auth", "can-i", verb, resource, account, check=False).stdout.strip()

    assert (may("secrets"), may("pods")) == ("no", "yes")


def test_it_can_be_held_to_a_namespace_and_stops_on_sigterm(bare_scene, start_operator):
    scene = bare_scene
    scene.add_node("a", gpus=8)
    elsewhere = scene.jobs.replace(scene.namespace, scene.server.new_namespace())
    operator = start_operator(f"--namespace={scene.namespace}")
    scene.server.request("POST", elsewhere, job_document())
    scene.apply()
    scene.train(1)
    assert "status" not in scene.server.request("DELETE", elsewhere)["items"][0]
    assert operator.terminate() == 0


def test_no_pod_is_made_before_its_jobs_network_policy(bare_scene, start_operator, proxy):
    scene = bare_scene
    start_operator("--network-policy-peer=system/app.kubernetes.io/name=steadystep", via=proxy)
    proxy.fault = lambda call: Fault(403) if "networkpolicies" in call.path else None
    scene.add_node("a", gpus=8)
    job = scene.apply("llama3.1")
    scene.status("llama3.1", reason="NetworkPolicyRefused")
    assert scene.pods(0, "llama3.1") == []

    proxy.fault = lambda _: None
    scene.scale(2, "llama3.1")
    scene.pods(2, "llama3.1")
    scene.scale(3, "llama3.1")
    pods = scene.pods(3, "llama3.1")
    path = f"/apis/networking.k8s.io/v1/namespaces/{scene.namespace}/networkpolicies"
    (policy,) = scene.server.request("GET", path)["items"]
    labels = {key: value for key, value in pods[0]["metadata"]["labels"].items() if key != "steadystep.dev/member"}
    own = {"podSelector": {"matchLabels": labels}}
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "system"}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "steadystep"}},
    }
    ingress = [{"from": [own]}, {"from": [operator], "ports": [{"protocol": "TCP", "port": 29470}]}]
    assert policy["spec"] == {**own, "policyTypes": ["Ingress"], "ingress": ingress}
    assert policy["metadata"]["ownerReferences"][0]["uid"] == job["metadata"]["uid"]


def test_extreme_and_malformed_reports_break_no_status_write_and_no_other_job(scene):
    scene.add_node("a", gpus=8)
    for name in ("lm", "other"):
        scene.apply(name)
    (agent,), (other,) = scene.train(1), scene.train(1, "other")
    counts = dict.fromkeys(Progress.model_fields, 2**63 - 1)
    odd = Notice(number=2**63 - 1, reason="Succeeded", message="\0\n\U0001f600%s" * (MAX_TEXT // 5))
    slowest = StepTimeModel(
        pass_seconds=1e12, sample_seconds=1e-24, across_nodes=ExchangeTime(seconds=1e12), overlap=10
    )
    figures = {"learning_rate": 5e-324, "loss": -1.7e308, "noise_scale": 2**25, "step_time": slowest}
    figures |= {"grad_norm": 1.7e308, "metrics": {'a"\n\\語': 5e-324}, "evaluation": {"loss": 2}}
    agent.say(progress=Progress(**counts | figures), storage_problem=odd)
    scene.status(phase="Running", step=2**63 - 1, loss=-1.7e308, reason="StorageFailed", message=odd.message)
    exported = scene.operator.metrics(namespace=scene.namespace, trainingjob="lm", name="loss")
    assert exported["steadystep_job_evaluation"] == 2

    agent.send(b"x" * (2 * MAX_MESSAGE_BYTES) + b"\n")
    scene.end(scene.pods(1)[0], 1, message=json.dumps({"exit": {"code": 10**30}, "padding": "x" * 3000}))
    assert len(scene.status(reason="BackOff", failures=1)["message"]) < 2 * MAX_TEXT
    other.say(progress=progress(3))
    scene.status("other", phase="Running", step=3)
    assert scene.operator.metrics(namespace=scene.namespace, trainingjob="other")["steadystep_job_step"] == 3


def test_a_pod_that_keeps_warning_gets_only_so_many_events(scene):
    scene.add_node("a", gpus=1)
    scene.apply()
    (agent,) = scene.train(1)
    numbers = itertools.count()
    for step in range(1, 5):
        batch = itertools.islice(numbers, MAX_RECENT)
        agent.say(
            progress=progress(step), notices=tuple(Notice(number=n, reason="Noise", message=str(n)) for n in batch)
        )
        scene.status(step=step)
    agent.say(storage_problem=Notice(number=0, reason="StepLogFailed", message="the operator's own events get through"))
    scene.event("StepLogFailed")
    assert 0 < len(scene.events("Noise")) < 3 * MAX_RECENT


def test_awkward_names_and_a_users_own_shared_memory_make_pods_that_are_admitted(scene):
    scene.add_node("a", gpus=8)
    names = ["a" * 62 + "1", "a" * 62 + "2", "7b-run", "llama3.1"]
    own = {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}}
    scene.apply(template=template({"volumes": [own]}, volumeMounts=[{"name": "shm", "mountPath": "/dev/shm"}]))
    for name in names:
        scene.apply(name)
    pods = [scene.pods(1, name)[0] for name in ("lm", *names)]
    assert len(set(map(name_of, pods))) == len(pods)

    def shared_memory(spec):
        (mount,) = (one for one in spec["containers"][0]["volumeMounts"] if one["mountPath"] == "/dev/shm")
        return next(volume["emptyDir"] for volume in spec["volumes"] if volume["name"] == mount["name"])

    assert [shared_memory(pod["spec"]) for pod in pods[:2]] == [own["emptyDir"], {"medium": "Memory"}]
