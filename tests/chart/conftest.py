import functools
import json
import subprocess
from pathlib import Path

import pytest

from steadystep_operator.api.parsing import parse_manifests
from support.apiserver import program

REPOSITORY = Path(__file__).parents[2]
parse = functools.cache(parse_manifests)


@pytest.fixture(scope="session")
def helm(tmp_path_factory):
    """Runs a helm command on the chart, with no cluster."""
    executable = program("helm")
    home = tmp_path_factory.mktemp("helm")

    @functools.cache  # many tests look at the chart with the same values
    def run(command, values):
        return subprocess.run(
            [executable, *command, REPOSITORY / "charts/steadystep", "--namespace=ops", "--values=-"],
            input=values,
            env={"HOME": str(home)},
            capture_output=True,
            text=True,
        )

    return lambda *command, values: run(command, json.dumps(values))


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
        for manifest in filter(None, parse(result.stdout.encode())):
            objects.setdefault(manifest["kind"], []).append(manifest)
        return objects

    return run
