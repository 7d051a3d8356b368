import json
import os
import re
import shlex
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import typer

from steadystep.contract.steplog import STEP_LOG, StepRecord
from steadystep_operator.cli.base.terminal import printable
from steadystep_operator.cli.main import app
from support.apiserver import ROOT, ApiServer
from support.command_line import steadystep
from support.forked import ForkedCommand
from support.ports import free_port

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.unit
def test_version():
    assert steadystep("--version").out == f"steadystep {version('steadystep')}\n"


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.unit
def test_each_command_is_listed_whole_and_has_examples_that_parse(name):
    assert f"{name} {COMMANDS[name].help}" in " ".join(steadystep("--help").out.split())
    examples = steadystep(name, "--help").out.partition("Examples:\n")[2].splitlines()
    assert examples
    for program, command, *arguments in map(shlex.split, examples):
        assert (program, command) == ("steadystep", name)
        COMMANDS[name].make_context(name, arguments)


@pytest.mark.unit
def test_the_manual_has_each_command_and_option():
    pages = {"operator": "operator.md", "simulate": "simulate.md"}
    for name, command in COMMANDS.items():
        assert f"| [`{name}`]" in (ROOT / "docs/cli.md").read_text()
        page = (ROOT / "docs" / pages.get(name, "cli.md")).read_text()
        options = [option.opts for option in command.params if option.opts[0].startswith("-") and not option.hidden]
        assert not [words for words in options if not any(re.search(rf"(?<![-\w]){one}\b", page) for one in words)]


@pytest.mark.parametrize(("words", "offered"), [("pl", ["plan", "plot"]), ("status --w", ["--watch"])])
def test_a_shell_can_complete_commands_and_options(words, offered):
    line = {"COMP_WORDS": f"steadystep {words}", "COMP_CWORD": str(len(words.split()))}
    variables = {**os.environ, "_STEADYSTEP_COMPLETE": "complete_bash", **line}
    done = subprocess.run([Path(sys.executable).with_name("steadystep")], env=variables, capture_output=True, text=True)
    assert done.stdout.split() == offered


@pytest.mark.parametrize("arguments", [["--help"], ["plan", ROOT / "examples/demo.yaml"]])
def test_no_extra_is_imported_until_a_command_needs_it(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "steadystep_operator.cli.main", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    packages = set(re.findall(r"\| +(\w+)", imports))
    assert "typer" in packages
    assert not {"torch", "numpy", "kopf", "kubernetes", "aiohttp", "prometheus_client", "matplotlib"} & packages


@pytest.mark.parametrize("fault", ["set KUBECONFIG", "no answer from the API server", "--metrics-port"])
def test_an_operator_that_cannot_start_says_why(tmp_path, fault):
    kubeconfig = ApiServer(tmp_path, free_port(), "token").kubeconfig()
    config = json.loads(kubeconfig.read_text())
    del config["clusters"][0]["cluster"]["certificate-authority"]
    kubeconfig.write_text("" if fault == "set KUBECONFIG" else json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1] if fault == "--metrics-port" else free_port()
        variables = {**os.environ, "KUBECONFIG": str(kubeconfig), "no_proxy": "*"}
        assert ForkedCommand(["operator", f"--metrics-port={port}"], tmp_path / "log", variables).wait() == 2
    assert fault in (tmp_path / "log").read_text()
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize("buffered", [True, False])
@pytest.mark.parametrize(("command", "words"), [("plan", "No space left on device"), ("compare", "Broken pipe")])
def test_output_that_cannot_be_written_is_no_verdict(tmp_path, command, words, buffered):
    step = StepRecord(step=1, epoch=1, lr=0.1, loss=2.0, samples=8, data_digest="aa", world_size=1, time=0)
    (tmp_path / STEP_LOG).write_text(step.to_line())
    reader, pipe = os.pipe()
    os.close(reader)
    arguments = [ROOT / "examples/demo.yaml"] if command == "plan" else [tmp_path, tmp_path]
    with Path("/dev/full").open("wb") as full, os.fdopen(pipe, "wb") as closed:
        done = subprocess.run(
            [Path(sys.executable).with_name("steadystep"), command, *arguments],
            stdout=full if command == "plan" else closed,
            stderr=subprocess.PIPE,
            text=True,
            env={**os.environ, "PYTHONUNBUFFERED": "" if buffered else "1"},
        )
    assert (done.returncode, done.stderr) == (2, f"error: standard output cannot be written: {words}\n")


@pytest.mark.unit
def test_control_characters_are_spelt_out():
    assert printable("é\t語\n\x1b]0;x\x07\r\x9b\u202e\udc80") == "é\t語\n\\x1b]0;x\\x07\\r\\x9b\\u202e\\udc80"
