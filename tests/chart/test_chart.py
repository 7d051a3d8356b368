"""What the chart renders. That it also works is shown on a cluster, in e2e/."""

import tomllib
from pathlib import Path

import pytest
import yaml

REPOSITORY = Path(__file__).parents[2]


def permissions(roles):
    return {
        (resource, verb)
        for role in roles
        for rule in role["rules"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }


def granted(objects, kind, namespace=None):
    bindings = [binding for binding in objects.get(kind, []) if binding["metadata"].get("namespace") == namespace]
    names = {binding["roleRef"]["name"] for binding in bindings}
    return permissions(role for role in objects["ClusterRole"] + objects["Role"] if role["metadata"]["name"] in names)


def allow(**verbs):
    return {(resource.replace("_", "/"), verb) for resource, words in verbs.items() for verb in words.split()}


WATCHED = ("nodes", "pods", "resourcequotas", "priorityclasses", "deviceclasses", "resourceslices", "resourceclaims")
EVERYWHERE = allow(
    **dict.fromkeys(WATCHED, "list watch"),
    persistentvolumes="get",
    resourceflavors="get",
    workloadpriorityclasses="get",
)
WHERE_JOBS_RUN = allow(
    pods_status="update",
    trainingjobs="get list watch delete",
    trainingjobs_status="update",
    trainingjobs_scale="update",
    trainingjobs_finalizers="update",
    pods="get create delete",
    services="create",
    persistentvolumeclaims="get",
    events="create list",
    poddisruptionbudgets="create patch",
    resourceclaimtemplates="get create",
    workloads="get list watch create delete",
    workloads_status="update",
)


def test_it_passes_helms_own_checks(helm, images):
    result = helm("lint", "--strict", values=images)
    assert result.returncode == 0, result.stdout


@pytest.mark.unit
def test_its_version_is_the_packages():
    chart = yaml.safe_load((REPOSITORY / "charts/steadystep/Chart.yaml").read_text())
    package = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert chart["version"] == chart["appVersion"] == package["version"]


def test_the_crd_is_the_generated_one_and_survives_an_uninstall(render):
    (crd,) = render()["CustomResourceDefinition"]
    generated = yaml.safe_load((REPOSITORY / "crds/trainingjobs.steadystep.dev.yaml").read_text())
    assert crd["spec"] == generated["spec"]
    assert crd["metadata"]["annotations"] == {"helm.sh/resource-policy": "keep"}


def test_the_operator_may_do_just_what_it_needs(render):
    assert granted(render(), "ClusterRoleBinding") == EVERYWHERE | WHERE_JOBS_RUN
    assert granted(render(), "RoleBinding", "ops") == allow(leases="get create update")


def test_network_policies_are_optional_and_name_the_operators_pods(render):
    objects = render(networkPolicy={"enabled": True})
    assert granted(objects, "ClusterRoleBinding") - EVERYWHERE - WHERE_JOBS_RUN == allow(networkpolicies="create")
    pod = objects["Deployment"][0]["spec"]["template"]
    assert pod["metadata"]["labels"]["app.kubernetes.io/instance"] == "steadystep"
    assert "--network-policy-peer=ops/app.kubernetes.io/instance=steadystep" in pod["spec"]["containers"][0]["args"]


def test_with_namespaces_it_may_write_only_there(render):
    objects = render(namespaces=["vision", "2024"])
    assert granted(objects, "ClusterRoleBinding") == EVERYWHERE
    assert granted(objects, "RoleBinding", "vision") == granted(objects, "RoleBinding", "2024") == WHERE_JOBS_RUN
    (container,) = objects["Deployment"][0]["spec"]["template"]["spec"]["containers"]
    assert container["args"][-2:] == ["--namespace=vision", "--namespace=2024"]


def test_viewers_may_only_read_and_editors_may_scale_but_not_write_status(render):
    def aggregated(objects, to):
        label = f"rbac.authorization.k8s.io/aggregate-to-{to}"
        return permissions(role for role in objects["ClusterRole"] if label in role["metadata"]["labels"])

    objects = render()
    assert {verb for _, verb in aggregated(objects, "view")} == {"get", "list", "watch"}
    assert allow(trainingjobs="create delete", trainingjobs_scale="patch") < aggregated(objects, "edit")
    assert "trainingjobs/status" not in {resource for resource, _ in aggregated(objects, "edit")}
    assert not aggregated(render(aggregateRoles=False), "edit")


def test_the_operator_acts_under_a_lease_and_has_no_privileges(render):
    (deployment,) = render()["Deployment"]
    pod = deployment["spec"]["template"]["spec"]
    assert {"--lease=ops/steadystep", "--topology-key=topology.kubernetes.io/zone"} < set(pod["containers"][0]["args"])
    assert pod["securityContext"] == {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    assert pod["containers"][0]["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }


def test_values_reach_the_pod(render):
    placement = {
        "nodeSelector": {"pool": "system"},
        "tolerations": [{"operator": "Exists"}],
        "imagePullSecrets": [{"name": "registry"}],
        "priorityClassName": "high",
    }
    (deployment,) = render(
        operator={"image": "operator:2", **placement},
        trainer={"image": "trainer:2", "imagePullPolicy": "Never"},
        gpuResource="amd.com/gpu",
    )["Deployment"]
    pod = deployment["spec"]["template"]["spec"]
    assert placement.items() <= pod.items()
    assert pod["containers"][0]["image"] == "operator:2"
    flags = {"--trainer-image=trainer:2", "--trainer-image-pull-policy=Never", "--gpu-resource=amd.com/gpu"}
    assert flags < set(pod["containers"][0]["args"])


def test_the_cpu_is_allowed_only_when_asked_for(render):
    def flags(**values):
        return render(**values)["Deployment"][0]["spec"]["template"]["spec"]["containers"][0]["args"]

    assert set(flags(allowCpuFallback=True)) ^ set(flags()) == {"--allow-cpu-fallback"}
    assert "--allow-cpu-fallback" not in flags()


def test_the_service_monitor_is_optional_and_keeps_the_jobs_labels(render):
    assert "ServiceMonitor" not in render()
    objects = render(serviceMonitor={"enabled": True, "labels": {"release": "monitoring"}})
    (monitor,), (service,) = objects["ServiceMonitor"], objects["Service"]
    assert monitor["metadata"]["labels"]["release"] == "monitoring"
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    port = service["spec"]["ports"][0]["name"]
    assert monitor["spec"]["endpoints"] == [{"port": port, "interval": "15s", "honorLabels": True}]


def test_the_longest_release_name_still_gives_a_valid_service_name(render):
    (service,) = render(release="x" * 53)["Service"]
    assert len(service["metadata"]["name"]) <= 63


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"operator": {}}, "set operator.image"),
        ({"trainer": {}}, "set trainer.image"),
        ({"trainer": {"image": "a", "imagePullPolicy": "never"}}, "imagePullPolicy"),
        ({"namespace": "vision"}, "namespace"),
        ({"namespaces": ["a,b"]}, "namespaces"),
        ({"serviceMonitor": {"interval": 15}}, "interval"),
    ],
)
def test_wrong_values_are_refused_by_name(helm, images, values, named):
    result = helm("template", "steadystep", values=images | values)
    assert result.returncode != 0
    assert named in result.stderr
