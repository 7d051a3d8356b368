import contextlib
import subprocess

import pytest

from support.apiserver import ROOT, api_server, program, running
from support.fault_proxy import FaultProxy
from support.operator_rig import Operator, Scene


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    scheduler, folder = program("kube-scheduler"), tmp_path_factory.mktemp("control-plane")
    with api_server(folder) as server:
        command = [scheduler, f"--kubeconfig={server.kubeconfig()}", "--leader-elect=false", "--secure-port=0"]
        with running(command, folder / "scheduler.log"):
            yield server


@pytest.fixture(scope="session")
def operator_token(control_plane):
    """Of the chart's service account, so that every test also checks the chart's RBAC."""
    command = [program("helm"), "template", "steadystep", ROOT / "charts/steadystep", "--namespace=default"]
    command.append("--set=operator.image=unused,trainer.image=unused,networkPolicy.enabled=true")
    chart = subprocess.run(command, env={"HOME": str(control_plane.folder)}, check=True, stdout=subprocess.PIPE)
    control_plane.kubectl("apply", "-f-", stdin=chart.stdout.decode())  # no controller runs its Deployment
    return control_plane.kubectl("create", "token", "steadystep", "--duration=24h").stdout.strip()


@pytest.fixture(scope="session")
def operator(control_plane, operator_token):
    process = Operator(control_plane.kubeconfig("operator", operator_token), control_plane.folder / "operator.log")
    yield process
    process.kill()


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

    def start(*flags, via=None):
        kubeconfig = bare_scene.server.kubeconfig("operator", operator_token, via and via.port)
        bare_scene.operator = process = Operator(kubeconfig, tmp_path / "operators.log")
        stack.callback(process.kill)
        process.start(*flags)
        return process

    with contextlib.ExitStack() as stack:
        yield start
