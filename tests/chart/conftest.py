import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from support.apiserver import program

REPOSITORY = Path(__file__).parents[2]


class HelmLoader(yaml.SafeLoader):
    """Helm writes 1e-24 with no point, which is a number to Kubernetes and a string to PyYAML."""


HelmLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"\d+e[-+]\d+$"), "123456789")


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
        for manifest in filter(None, yaml.load_all(result.stdout, HelmLoader)):
            objects.setdefault(manifest["kind"], []).append(manifest)
        return objects

    return run
