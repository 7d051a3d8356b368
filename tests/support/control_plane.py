"""One API server and scheduler for all tests of a process, in whichever folders they are."""

import contextlib
import subprocess

import pytest

from support.apiserver import ROOT, ApiServer, api_server, program, running

_SERVER = pytest.StashKey[ApiServer]()


def shared_control_plane(config: pytest.Config, folders: pytest.TempPathFactory) -> ApiServer:
    """A fixture that is imported into another folder is set up again, so the server is kept in the stash.

    The chart is installed, though no controller runs its Deployment. Leave no job behind: an operator would run it.
    """
    if _SERVER not in config.stash:
        scheduler, helm, folder = program("kube-scheduler"), program("helm"), folders.mktemp("control-plane")
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(api_server(folder))
            command = [scheduler, f"--kubeconfig={server.kubeconfig()}", "--leader-elect=false", "--secure-port=0"]
            stack.enter_context(running(command, folder / "scheduler.log"))
            command = [helm, "template", "steadystep", ROOT / "charts/steadystep", "--namespace=default"]
            command.append("--set=operator.image=unused,trainer.image=unused,networkPolicy.enabled=true")
            chart = subprocess.run(command, env={"HOME": str(folder)}, check=True, stdout=subprocess.PIPE)
            server.kubectl("apply", "-f-", stdin=chart.stdout.decode())
            config.add_cleanup(stack.pop_all().close)
        config.stash[_SERVER] = server
    return config.stash[_SERVER]
