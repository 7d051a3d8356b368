import json
import subprocess
from pathlib import Path

import pytest

from steadystep_operator.api.parsing import parse_manifests
from support.apiserver import program

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def helm(tmp_path_factory):
    """Runs a helm command on the chart, with no cluster."""
    executable = program("helm")
    home = tmp_path_factory.mktemp("helm")

    def run(*command, values):
        return subprocess.run(
            [executable, *command, REPOSITORY / "charts/steadystep", "--namespace=ops", "--values=-"],
            input=json.dumps(values),
            env={"HOME": str(home)},
            capture_output=True,
            text=True,
        )

    return run


@pytest.fixture
def images():
    return {"operator": {"image": "example.test/operator:1"}, "trainer": {"image": "example.test/trainer:1"}}


@pytest.fixture
def render(helm, images):
    """The chart's objects, by kind."""

    def run(release="steadystep", **values):
        result = helm("template", release, values=images | values)
        assert result.returncode == 0, result.stderr
        objects = {}
        for manifest in filter(None, parse_manifests(result.stdout.encode())):
            objects.setdefault(manifest["kind"], []).append(manifest)
        return objects

    return run
