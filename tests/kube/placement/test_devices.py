"""GPUs by other names than the operator's: MIG, other vendors, and Dynamic Resource Allocation."""

import pytest

from support.apiserver import eventually
from support.documents import template
from support.operator_rig import variables_of

pytestmark = pytest.mark.usefixtures("controllers")

DRA, CLASS = "/apis/resource.k8s.io/v1", "gpu.example.com"
BY_CLASS = {"deviceClassName": CLASS}


@pytest.fixture
def offer(scene):
    """Publishes a node's devices as its driver would."""

    def publish(node, count, generation=1, kind="gpu"):
        devices = [{"name": f"{kind}-{n}", "attributes": {"type": {"string": kind}}} for n in range(count)]
        pool = {"name": f"{node}-{kind}", "generation": generation, "resourceSliceCount": 1}
        spec = {"driver": CLASS, "nodeName": node, "pool": pool, "devices": devices}
        scene.server.request("POST", f"{DRA}/resourceslices", {"metadata": {"generateName": "slice-"}, "spec": spec})

    expression = f"device.driver == '{CLASS}' && device.attributes['{CLASS}'].type == 'gpu'"
    selectors = [{"cel": {"expression": expression}}]
    scene.server.request(
        "POST", f"{DRA}/deviceclasses", {"metadata": {"name": CLASS}, "spec": {"selectors": selectors}}
    )
    yield publish
    scene.server.request("DELETE", scene.jobs)
    for plural in ("deviceclasses", "resourceslices"):
        scene.server.request("DELETE", f"{DRA}/{plural}")
    for claim in claims(scene):  # no garbage collector runs
        path = f"{DRA}/namespaces/{scene.namespace}/resourceclaims/{claim['metadata']['name']}"
        scene.server.request("PATCH", path, {"metadata": {"finalizers": None}})
    scene.server.request("DELETE", f"{DRA}/namespaces/{scene.namespace}/resourceclaims")


def claims(scene):
    return scene.server.request("GET", f"{DRA}/namespaces/{scene.namespace}/resourceclaims")["items"]


def allocated(scene):
    results = (claim["status"].get("allocation", {}).get("devices", {}).get("results", ()) for claim in claims(scene))
    return [(one["pool"], one["device"]) for own in results for one in own]


def own_claim(scene, count):
    requests = [{"name": "gpus", "exactly": {**BY_CLASS, "count": count}}]
    body = {"metadata": {"name": "own"}, "spec": {"spec": {"devices": {"requests": requests}}}}
    scene.server.request("POST", f"{DRA}/namespaces/{scene.namespace}/resourceclaimtemplates", body)
    return {"resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": "own"}]}, {"claims": [{"name": "gpus"}]}


def test_two_jobs_share_the_devices_that_the_scheduler_allocates(scene, offer):
    for node in "ab":
        scene.add_node(node, 0)
        offer(node, 8)
        offer(node, 2, generation=2)
        offer(node, 3, kind="nic")
    scene.apply("first", replicas=6, **BY_CLASS)
    scene.train(4, "first")
    assert f"too little free {CLASS}" in scene.status("first")["message"]
    assert len(set(allocated(scene))) == 4

    scene.apply("second", replicas=6, **BY_CLASS)
    scene.status("first", replicas=2, reason="Preempted")
    scene.clear_leavers(2)
    eventually(
        lambda: all(name.startswith("second") for name in [p["metadata"]["name"] for p in scene.pods(2, "second")]),
        "pods",
    )
    scene.train(2, "second")
    eventually(lambda: len(allocated(scene)) == len(set(allocated(scene))) == 4, "each device to be in one claim")
    trainer = scene.pods(2, "second")[0]["spec"]["containers"][0]
    assert "nvidia.com/gpu" not in trainer["resources"].get("limits", {})


def test_a_templates_own_claim_is_its_gpus_and_a_strangers_claim_is_counted(scene, offer):
    scene.add_node("a", 0)
    offer("a", 5)
    pod, resources = own_claim(scene, 2)
    spec = {**pod, "containers": [{"name": "main", "image": "any", "resources": resources}]}
    scene.node_of(scene.server.request("POST", f"{scene.core}/pods", {"metadata": {"name": "notebook"}, "spec": spec}))
    scene.apply(replicas=2, gpusPerReplica=2, template=template(pod, resources=resources))
    scene.train(1)
    assert "wants 2 replicas, has 1" in scene.status(reason="InsufficientCapacity")["message"]
    assert "CUDA_VISIBLE_DEVICES" not in variables_of(scene.pods(1)[0])


def test_what_is_missing_is_named(scene, offer):
    scene.add_node("a", 0)
    offer("a", 1)
    scene.apply("plain")
    eventually(lambda: f"spec.deviceClassName of {CLASS}" in scene.status("plain")["message"], "the hint")
    scene.apply("class", deviceClassName="gpu.other.com")
    assert "no DeviceClass gpu.other.com" in scene.status("class", reason="DevicesNotFound")["message"]
    scene.apply(template=template({"resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": "own"}]}))
    assert "no ResourceClaimTemplate own" in scene.status(reason="DevicesNotFound")["message"]
    own_claim(scene, 1)
    scene.train(1)


@pytest.mark.parametrize(("resource", "gpus"), [("nvidia.com/mig-1g.10gb", 0), ("amd.com/gpu", 1)])
def test_a_templates_resource_is_the_jobs_gpus_and_is_shared_fairly(scene, resource, gpus):
    scene.add_node("a", 0, more={resource: "4"})
    job = {"replicas": 4, "gpusPerReplica": gpus, "template": template(resources={"limits": {resource: 1}})}
    scene.apply(**job)
    scene.train(4)
    pod = scene.pods(4)[0]
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {resource: "1"}
    assert "CUDA_VISIBLE_DEVICES" not in variables_of(pod)
    scene.apply("second", **job)
    scene.clear_leavers(2)
    scene.train(2, "second")


def test_a_count_in_the_template_that_is_not_the_jobs_is_refused(scene):
    scene.add_node("a", 8)
    scene.apply(template=template(resources={"limits": {"nvidia.com/gpu": 8}}))
    assert "8 of nvidia.com/gpu, but spec.gpusPerReplica is 1" in scene.status(reason="InvalidTemplate")["message"]
    scene.apply("alike", gpusPerReplica=8, template=template(resources={"limits": {"nvidia.com/gpu": 8}}))
    scene.train(1, "alike")
