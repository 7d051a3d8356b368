import json
import os

import pytest

from kube.conftest import control_plane, operator, operator_token, scene  # noqa: F401
from support.apiserver import eventually
from support.command_line import steadystep
from support.operator_rig import name_of

RBAC = "/apis/rbac.authorization.k8s.io/v1"


@pytest.fixture
def no_other_cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def viewer(scene, no_other_cluster, tmp_path):  # noqa: F811
    return log_in(scene, tmp_path / "kubeconfig", "view")


@pytest.fixture
def editor(scene, no_other_cluster, tmp_path):  # noqa: F811
    return log_in(scene, tmp_path / "kubeconfig", "edit", "view")


def log_in(scene, kubeconfig, *roles):  # noqa: F811
    """No controller runs that would fill the built-in roles, so those that make them up are bound one by one."""
    server = scene.server
    for role in roles:
        parts = f"{RBAC}/clusterroles?labelSelector=rbac.authorization.k8s.io/aggregate-to-{role}=true"
        for part in map(name_of, server.request("GET", parts)["items"]):
            binding = {
                "metadata": {"name": f"{role}-{part}"},
                "roleRef": {"kind": "ClusterRole", "name": part},
                "subjects": [{"kind": "ServiceAccount", "name": "default"}],
            }
            server.request("POST", f"{RBAC}/namespaces/{scene.namespace}/rolebindings", binding)
    token = server.request("POST", f"{scene.core}/serviceaccounts/default/token", {})["status"]["token"]
    config = json.loads(server.kubeconfig(scene.namespace, token).read_text())
    (context,) = config["contexts"]
    config["contexts"].append({"name": "elsewhere", "context": dict(context["context"])})
    context["context"]["namespace"] = scene.namespace
    kubeconfig.write_text(json.dumps(config))
    eventually(lambda: "There are no TrainingJobs" in steadystep("status").out, "the rights to take effect")
    return config
