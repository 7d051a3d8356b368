import contextlib
import subprocess

import pytest

from support.apiserver import ROOT, api_server, program, running
from support.operator_rig import Operator, Scene


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    scheduler, folder = program("kube-scheduler"), tmp_path_factory.mktemp("control-plane")
    with api_server(folder) as server:
        command = [scheduler, f"--kubeconfig={server.kubeconfig()}", "--leader-elect=false", "--secure-port=0"]
        with running(command, folder / "scheduler.log"):
            yield server


@pytest.fixture(scope="session")
def operator(control_plane):
    """With the chart's service account, so that every test also checks the chart's RBAC."""
    command = [program("helm"), "template", "steadystep", ROOT / "charts/steadystep", "--namespace=default"]
    command.append("--set=operator.image=unused,trainer.image=unused")
    chart = subprocess.run(command, env={"HOME": str(control_plane.folder)}, check=True, stdout=subprocess.PIPE)
    control_plane.kubectl("apply", "-f-", stdin=chart.stdout.decode())  # no controller runs its Deployment
    token = control_plane.kubectl("create", "token", "steadystep", "--duration=24h").stdout.strip()
    process = Operator(control_plane.kubeconfig("operator", token), control_plane.folder / "operator.log")
    with contextlib.ExitStack() as stack:
        stack.callback(process.kill)
        process.start()
        yield process


@pytest.fixture
def scene(control_plane, operator):
    logged = operator.log.stat().st_size
    with contextlib.closing(Scene(control_plane, operator)) as scene:
        yield scene
    assert " ERROR " not in operator.log.read_bytes()[logged:].decode()
