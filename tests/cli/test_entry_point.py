import json
import os
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest

from steadystep_operator.cli.terminal import printable
from support.apiserver import ApiServer, free_port
from support.command_line import steadystep


def test_version():
    assert steadystep("--version").out == f"steadystep {version('steadystep')}\n"


def test_help_lists_the_commands():
    assert {"plan", "run", "compare", "operator"} <= set(steadystep("--help").out.split())


def test_no_extra_is_imported_until_a_command_needs_it():
    script = "import sys, json, steadystep_operator.cli.main; print(json.dumps(list(sys.modules)))"
    modules = json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    assert not {"torch", "numpy", "kopf", "kubernetes", "aiohttp", "prometheus_client"} & set(modules)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "kopf", None)
    outcome = steadystep("operator")
    assert outcome.code == 2
    assert "steadystep[operator]" in outcome.err


def test_a_namespace_is_a_name_and_not_a_pattern():
    outcome = steadystep("operator", "--namespace", "team-*")
    assert outcome.code == 2
    assert "--namespace" in outcome.err


@pytest.mark.parametrize("fault", ["set KUBECONFIG", "no answer from the API server", "--metrics-port"])
def test_an_operator_that_cannot_start_says_why(tmp_path, fault):
    kubeconfig = ApiServer(tmp_path, free_port(), "token").kubeconfig()
    config = json.loads(kubeconfig.read_text())
    del config["clusters"][0]["cluster"]["certificate-authority"]
    kubeconfig.write_text("" if fault == "set KUBECONFIG" else json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1] if fault == "--metrics-port" else free_port()
        command = [sys.executable, "-m", "steadystep_operator.cli.main", "operator", f"--metrics-port={port}"]
        variables = {**os.environ, "KUBECONFIG": str(kubeconfig), "no_proxy": "*"}
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 2
    assert fault in done.stderr
    assert "Traceback" not in done.stderr


def test_control_characters_are_spelt_out():
    assert printable("é\t語\n\x1b]0;x\x07\r\x9b\u202e\udc80") == "é\t語\n\\x1b]0;x\\x07\\r\\x9b\\u202e\\udc80"
