import json

import pytest

from e2e.harness.power import is_own_cluster
from e2e.tests.jobs import POLLED_PATHS, Namespace
from e2e.tests.proxy import reading_proxy


@pytest.fixture(scope="module")
def restricted(access, namespace, request, tmp_path_factory):
    """One for each file of tests. Its own `kubectl` is the administrator's."""
    name = f"{namespace.name}-{request.path.stem.removeprefix('test_').replace('_', '-')}"
    with reading_proxy(access, POLLED_PATHS.format(name), tmp_path_factory.mktemp("restricted")) as proxy:
        restricted = Namespace(access, name, proxy)
        access.kubectl("create", "namespace", name)
        access.kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
        restricted.kubectl("create", "serviceaccount", "editor")
        restricted.kubectl("create", "rolebinding", "editor", "--clusterrole=edit", f"--serviceaccount={name}:editor")
        yield restricted
    access.kubectl("delete", "namespace", name, "--timeout=3m", f"--wait={not is_own_cluster(access)}")


@pytest.fixture(scope="module")
def editors_kubeconfig(restricted, tmp_path_factory):
    config = json.loads(restricted.kubectl("config", "view", "--minify", "--flatten", "--output=json"))
    config["users"][0]["user"] = {"token": restricted.kubectl("create", "token", "editor").strip()}
    config["contexts"][0]["context"]["namespace"] = restricted.name
    path = tmp_path_factory.mktemp("editor") / "kubeconfig"
    path.write_text(json.dumps(config))
    return path
