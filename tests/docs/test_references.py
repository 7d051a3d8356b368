"""The reference tables list exactly what exists."""

import json

import pytest
import yaml

from steadystep.contract import env
from steadystep.contract.settings import Experiment, LearningRate
from support.apiserver import CRD, ROOT
from support.exported import exported_metrics
from support.tables import first_column, names_in, rows

pytestmark = pytest.mark.unit

CHART = ROOT / "charts/steadystep"


def paths(schema, whole=(), prefix=""):
    for name, field in schema["properties"].items():
        if "properties" in field and prefix + name not in whole:
            yield from paths(field, whole, f"{prefix}{name}.")
        else:
            yield prefix + name


def crd_schema(part):
    return yaml.safe_load(CRD.read_text())["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"][part]


def test_the_fields_of_a_spec():
    spec = crd_schema("spec")
    assert set(first_column("trainingjob.md", "Field")) == set(paths(spec, whole=("template", "learningRate")))
    schedule = first_column("trainingjob.md", "Field of `learningRate`")
    assert set(schedule) == set(paths(spec["properties"]["learningRate"]))


def test_the_fields_of_a_status():
    listed = {*first_column("operator.md", "Field"), "phase"}  # which has a table of its own
    assert listed == set(crd_schema("status")["properties"]) - {"internal"}
    assert set(first_column("operator.md", "`phase`")) == set(crd_schema("status")["properties"]["phase"]["enum"])


def test_the_environment():
    experiment = Experiment(global_batch_size=8, steps=9, learning_rate=LearningRate(schedule="Constant", peak=1))
    listed = {env.PREFIX + name for name in first_column("trainingjob.md", "`STEADYSTEP_` +")}
    assert listed == {*env.plan_env(experiment, 1, 1, 0), env.OUTPUT_DIR}


def test_the_metrics_and_their_types():
    listed = {
        prefix + name: kind
        for prefix in ("steadystep_job_", "steadystep_cluster_", "steadystep_operator_")
        for names, kind, _ in rows("metrics.md", f"`{prefix}` +")
        for name in names_in(names)
    }
    assert listed == exported_metrics()


def test_the_charts_values():
    declared = set(paths(json.loads((CHART / "values.schema.json").read_text()))) - {"global"}
    assert set(first_column("install.md", "Value")) == declared
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    nested = {f"{name}.{key}" for name, value in defaults.items() if isinstance(value, dict) for key in value}
    assert nested | {name for name, value in defaults.items() if not isinstance(value, dict)} == declared
