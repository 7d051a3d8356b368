import contextlib

import pytest

from support.apiserver import program, running
from support.control_plane import shared_control_plane
from support.fault_proxy import FaultProxy
from support.operator_rig import QUICK, Operator, Scene


@pytest.fixture(scope="session")
def control_plane(pytestconfig, tmp_path_factory):
    return shared_control_plane(pytestconfig, tmp_path_factory)


@pytest.fixture(scope="session")
def operator_token(control_plane):
    """Of the chart's service account, so that every test also checks the chart's RBAC."""
    path = "/api/v1/namespaces/default/serviceaccounts/steadystep/token"
    return control_plane.request("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]


@pytest.fixture(scope="module")
def operator(control_plane, operator_token, tmp_path_factory):
    """It ends with the module, since the next may want the server to itself."""
    log = tmp_path_factory.mktemp("operator") / "operator.log"
    process = Operator(control_plane.kubeconfig("operator", operator_token), log)
    yield process
    process.kill()


@pytest.fixture(scope="module")
def controllers(control_plane):
    """Those of Kubernetes that need no kubelet."""
    command = [program("kube-controller-manager"), f"--kubeconfig={control_plane.kubeconfig()}", "--secure-port=0"]
    command += [
        "--controllers=resourcequota,horizontalpodautoscaling,disruption,resource-claim-controller",
        "--leader-elect=false",
    ]
    with running([*command, "--horizontal-pod-autoscaler-sync-period=200ms"], control_plane.folder / "controllers.log"):
        yield


@pytest.fixture
def scene(control_plane, operator):
    if not operator.running:
        operator.start()
    logged = operator.log.stat().st_size
    with contextlib.closing(Scene(control_plane, operator)) as scene:
        yield scene
    assert " ERROR " not in operator.log.read_bytes()[logged:].decode()


@pytest.fixture
def bare_scene(control_plane, operator):
    """With no operator running."""
    operator.kill()
    with contextlib.closing(Scene(control_plane, operator)) as scene:
        yield scene


@pytest.fixture
def proxy(control_plane):
    with contextlib.closing(FaultProxy(control_plane)) as proxy:
        yield proxy


@pytest.fixture
def start_operator(bare_scene, operator_token, tmp_path):
    """Starts operators of the test's own, in `bare_scene`."""

    def start(*flags, via=None, **timeouts):
        kubeconfig = bare_scene.server.kubeconfig("operator", operator_token, via and via.port)
        bare_scene.operator = process = Operator(kubeconfig, tmp_path / "operators.log", QUICK | timeouts)
        stack.callback(process.kill)
        process.start(*flags)
        return process

    with contextlib.ExitStack() as stack:
        yield start
