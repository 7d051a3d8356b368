"""What a real API server takes and refuses, and that job files are read in the same way."""

import json

import pytest
import yaml

from steadystep_operator.api.jobfile import JobFileError, load_job
from steadystep_operator.api.rules import RULES
from steadystep_operator.api.trainingjob import TrainingJob
from support.apiserver import JOBS, Refused, eventually
from support.documents import job_document, template

COSINE = {"schedule": "Cosine", "peak": 3e-4}
STABLE = {"schedule": "WarmupStableDecay", "peak": 3e-4}
EPOCHS = {"duration": {"epochs": 3}, "data": {"samples": 1001}}
FULL = {"sharding": "Full", "resizeStrategy": "Relaunch"}
BY_PRODUCT = "spec.batch.maxMicroSizeByProduct"


def by_product(limits, size=64):
    return {"batch": {"globalSize": size, "maxMicroSizeByProduct": limits}}


WRONG = [
    ({"batch": {"globalSize": 0}}, "spec.batch.globalSize", "should be greater than or equal to 1"),
    ({"batch": {"globalSize": "256"}}, "spec.batch.globalSize", "integer"),
    ({"batch": {"globalSize": 2**24 + 1}}, "spec.batch.globalSize", "should be less than or equal to"),
    ({"batch": {"globalSize": 2**24, "maxMicroSize": 1}}, "spec.batch.maxMicroSize", "more than 1048576"),
    ({"batch": {}}, "spec.batch.globalSize", "equired"),
    (by_product({"A100": 0}), BY_PRODUCT, "should be greater than or equal to 1"),
    (by_product({"NVIDIA A100": 8}), BY_PRODUCT, "must be the value of a label"),
    (by_product({"A100\n": 8}), BY_PRODUCT, "must be the value of a label"),
    (by_product({"A100": 1}, size=2**24), BY_PRODUCT, "over 1048576"),
    (by_product({f"gpu-{number}": 8 for number in range(33)}), BY_PRODUCT, "at most 32 items"),
    ({"placement": {"within": "the same rack"}}, "spec.placement.within", "should match"),
    ({"placement": {"within": ""}}, "spec.placement.within", "should match"),
    ({"startFrom": {"path": "a"}, "resizeStrategy": "Recreate"}, "spec.startFrom", "does not go with Recreate"),
    ({"startFrom": {"path": "a", "step": 5, "skipSteps": [5]}}, "spec.startFrom.skipSteps", "must come after step"),
    ({"startFrom": {"path": "a", "skipSteps": [101]}}, "spec.startFrom.skipSteps", "after the run's last step"),
    ({"startFrom": {"path": "a", "step": 100}}, "spec.startFrom.step", "no step is left to make"),
    ({"deviceClassName": "gpu.example.com", "gpusPerReplica": 0}, "spec.deviceClassName", "needs a gpusPerReplica"),
    ({"replicas": 1, "minReplicas": 2}, "spec.minReplicas", "minReplicas must not be above replicas"),
    ({"attempt": 0}, "spec.attempt", "should be greater than or equal to 1"),
    ({"replicas": -1}, "spec.replicas", "should be greater than or equal to 0"),
    ({"replicas": 2, "minReplicas": 3}, "spec.minReplicas", "minReplicas must not be above replicas"),
    ({"ttlSecondsAfterFinished": -1}, "spec.ttlSecondsAfterFinished", "greater than or equal to 0"),
    ({"duration": {}}, "spec.duration", "set exactly one of epochs and steps"),
    ({"duration": {"epochs": 1, "steps": 1}}, "spec.duration", "set exactly one of epochs and steps"),
    ({"reproducibility": "Bitwise", "batch": {"globalSize": 8}}, "spec.batch.maxMicroSize", "required under Bitwise"),
    ({"batch": {"globalSize": 64, "dropLast": True}, "data": {"samples": 3}}, "spec.batch.dropLast", "every sample"),
    ({"resizeStrategy": "Recreate", "duration": {"epochs": 1}}, "spec.data.samples", "required with epochs"),
    ({"batch": {"globalSize": 8, "adaptive": {"maxGlobalSize": 4}}}, "spec.batch.adaptive.maxGlobalSize", "below"),
    ({"sharding": "Full"}, "spec.sharding", "needs the resizeStrategy Relaunch"),
    (FULL | {"batch": {"globalSize": 8, "maxMicroSize": 4}, "reproducibility": "Bitwise"}, "spec.sharding", "Bitwise"),
    (FULL | {"batch": {"globalSize": 8, "adaptive": {"maxGlobalSize": 9}}}, "spec.sharding", "batch.adaptive"),
    (FULL | by_product({"T4": 2}), "spec.sharding", "ByProduct"),
    ({"sharding": "Optimizer", "resizeStrategy": "Recreate"}, "spec.sharding", "does not go with Recreate"),
    (
        {"batch": {"globalSize": 8, "maxMicroSize": 4, "adaptive": {"maxGlobalSize": 9}}, "reproducibility": "Bitwise"},
        "spec.batch.adaptive",
        "neither Bitwise nor Recreate",
    ),
    ({"resizeStrategy": "Recreate", "gpusPerReplica": 7}, "spec.batch.globalSize", "a multiple of gpusPerReplica"),
    ({"checkpoint": {"path": "/runs"}}, "spec.checkpoint.path", "must be relative"),
    ({"checkpoint": {"path": "a/../../b"}}, "spec.checkpoint.path", "must be relative"),
    ({"checkpoint": {"path": "a\nb"}}, "spec.checkpoint.path", "must be relative"),
    ({"checkpoint": {"uri": "https://runs/a"}}, "spec.checkpoint.uri", "must be s3://BUCKET/FOLDER"),
    ({"checkpoint": {"uri": "s3://runs/../a"}}, "spec.checkpoint.uri", "must be s3://BUCKET/FOLDER"),
    ({"checkpoint": {"uri": "s3://runs/a\n"}}, "spec.checkpoint.uri", "must be s3://BUCKET/FOLDER"),
    ({"checkpoint": {"uri": "s3://runs/a", "claimName": "runs"}}, "spec.checkpoint.uri", "neither claimName nor path"),
    ({"checkpoint": {"uri": "gs://runs/a"}, "resizeStrategy": "Recreate"}, "spec.checkpoint.uri", "not go with"),
    ({"startFrom": {"path": "s3a://runs/a"}}, "spec.startFrom.path", "must be s3://BUCKET/FOLDER"),
    ({"checkpoint": {"claimName": "../secrets"}}, "spec.checkpoint.claimName", "should match"),
    ({"learningRate": {**COSINE, "peak": 0}}, "spec.learningRate.peak", "should be greater than 0"),
    ({"learningRate": {**COSINE, "schedule": "cosine"}}, "spec.learningRate.schedule", "WarmupStableDecay"),
    ({"learningRate": {**COSINE, "warmupSteps": 1, "warmupFraction": 0.1}}, "spec.learningRate.warmupF", "at most one"),
    ({"learningRate": {**COSINE, "decaySteps": 5}}, "spec.learningRate.decaySteps", "goes with no other"),
    ({"learningRate": STABLE}, "spec.learningRate.decaySteps", "decaySteps is required"),
    ({"learningRate": {**COSINE, "warmupSteps": 101}}, "spec.learningRate.warmupSteps", "longer than the run"),
    ({"learningRate": {**COSINE, "warmupSteps": 34}, **EPOCHS}, "spec.learningRate.warmupSteps", "longer than the run"),
    ({"learningRate": {**STABLE, "warmupSteps": 51, "decaySteps": 50}}, "spec.learningRate.decaySteps", "together"),
    ({"template": template(args=["--steps", 100])}, "spec.template.spec.containers[0].args[1]", "string"),
]

RIGHT = [
    {},
    {"replicas": 0, "minReplicas": 4},
    by_product({"NVIDIA-A100-SXM4-80GB": 2**24, "Tesla-T4": 1}),
    {"batch": {"globalSize": 8, "balance": False}, "placement": {"within": "a.example/rack", "wakeAutoscaler": True}},
    {"suspend": True, "ttlSecondsAfterFinished": 0},
    {"data": {"seed": 2**63 - 1, "samples": 10**12}, "duration": {"epochs": 10**6}, "learningRate": COSINE},
    {"learningRate": {**COSINE, "warmupSteps": 33}, **EPOCHS},
    {"learningRate": {**COSINE, "warmupSteps": 10**6}, "duration": {"epochs": 1}},
    {"learningRate": {**STABLE, "warmupSteps": 50, "decaySteps": 50}},
    {"learningRate": {"schedule": "Constant", "peak": 1, "final": 0.5, "warmupFraction": 1}},
    {"checkpoint": {"claimName": "runs", "path": "équipe/a..b/$(HOME)", "everyMinutes": 0.5}},
    {"template": template({"hostIPC": True}, resources={"limits": {"cpu": 2}}, env=[{"name": "A", "value": "b"}])},
]


@pytest.fixture
def jobs():
    return f"{JOBS}/namespaces/default/trainingjobs"


@pytest.mark.parametrize(("spec", "field", "words"), WRONG)
def test_the_server_and_the_file_reader_refuse_in_the_same_terms(server, jobs, tmp_path, spec, field, words):
    path = tmp_path / "job.yaml"
    path.write_text(yaml.safe_dump(job_document(**spec)))
    with pytest.raises(Refused) as at_apply:
        server.request("POST", jobs, job_document(**spec))
    with pytest.raises(JobFileError) as at_reading:
        load_job(path)
    for refusal in (str(at_apply.value), str(at_reading.value)):
        assert field in refusal
        assert words in refusal


@pytest.mark.unit
def test_every_rule_is_among_the_cases():
    assert [rule.message for rule in RULES if not any(words in rule.message for _, _, words in WRONG)] == []


@pytest.mark.parametrize("spec", RIGHT)
def test_the_server_stores_what_the_models_read(server, jobs, spec):
    stored = server.request("POST", jobs, job_document(**spec))
    assert TrainingJob.model_validate(stored).spec == TrainingJob.model_validate(job_document(**spec)).spec


@pytest.mark.parametrize(
    ("spec", "change", "field"),
    [
        ({}, {"batch": {"globalSize": 128}}, "batch.globalSize"),
        ({}, {"batch": {"dropLast": True}}, "batch.dropLast"),
        ({"reproducibility": "Bitwise"}, {"batch": {"maxMicroSize": 8}}, "batch.maxMicroSize"),
        ({}, {"data": {"seed": 1}}, "data"),
        ({}, {"data": {"samples": 1000}}, "data"),
        ({"data": {"samples": 1000}}, {"data": None}, "data"),
        ({}, {"learningRate": COSINE}, "learningRate"),
        ({"learningRate": COSINE}, {"learningRate": None}, "learningRate"),
        ({"learningRate": COSINE}, {"learningRate": {"peak": 1e-4}}, "learningRate"),
        ({"learningRate": COSINE}, {"learningRate": {"warmupSteps": 5}}, "learningRate"),
        ({}, {"reproducibility": "Bitwise"}, "reproducibility"),
        ({}, {"gpusPerReplica": 2}, "gpusPerReplica"),
        ({}, {"checkpoint": {"claimName": "runs"}}, "checkpoint.claimName"),
        ({"checkpoint": {"claimName": "runs"}}, {"checkpoint": None}, "checkpoint.claimName"),
        ({"checkpoint": {"path": "a"}}, {"checkpoint": {"path": "b"}}, "checkpoint.path"),
    ],
)
def test_the_experiment_cannot_change(server, jobs, spec, change, field):
    server.request("POST", jobs, job_document(**spec))
    with pytest.raises(Refused, match=f"spec.{field}: .*is immutable"):
        server.request("PATCH", f"{jobs}/lm", {"spec": change})


def test_all_else_can_change(server, jobs):
    server.request("POST", jobs, job_document(learningRate=COSINE))
    change = {
        "replicas": 8,
        "minReplicas": 2,
        "batch": {"maxMicroSize": 4},
        "backoffLimit": 0,
        "checkpoint": {"everySteps": 5, "keep": 1},
        "template": template(),
    }
    assert server.request("PATCH", f"{jobs}/lm", {"spec": change})["metadata"]["generation"] == 2


def test_scale_keeps_to_the_minimum_but_may_pause(server):
    namespace = server.new_namespace()
    server.kubectl("apply", "-n", namespace, "-f-", stdin=json.dumps(job_document(replicas=4, minReplicas=2)))
    refused = server.kubectl("scale", "-n", namespace, "trainingjob/lm", "--replicas=1", check=False)
    assert "minReplicas must not be above replicas" in refused.stderr
    server.kubectl("scale", "-n", namespace, "tj/lm", "--replicas=0")
    heading, row = server.kubectl("get", "-n", namespace, "tj").stdout.splitlines()
    assert row[heading.index("DESIRED")] == "0"


def test_scale_can_be_read_before_any_status(server, jobs):
    server.request("POST", jobs, job_document(replicas=1))
    assert server.request("GET", f"{jobs}/lm/scale")["spec"] == {"replicas": 1}


def test_a_name_must_fit_a_label(server, jobs):
    for name in ("a" * 63, "7b-run", "llama3.1"):
        server.request("POST", jobs, job_document(name))
    with pytest.raises(Refused, match=r"metadata\.name.*63"):
        server.request("POST", jobs, job_document("a" * 64))


def test_kubectl_and_the_file_reader_see_the_same_values(server, tmp_path):
    path = tmp_path / "job.yaml"
    text = """\
apiVersion: v1
kind: ConfigMap
metadata: {name: notes}
---
apiVersion: steadystep.dev/v1alpha1
kind: TrainingJob
metadata: {name: lm}
spec:
  replicas: 010
  batch: {globalSize: 1_024, maxMicroSize: 0x10, dropLast: y}
  data: {samples: 1e5, seed: }
  duration: {steps: 1200.0}
  learningRate: {schedule: Cosine, peak: 3e-4, final: .1E-4}
  checkpoint: {path: 2026-01-31}
  template:
    spec:
      containers:
        - &first {name: trainer, image: lm, command: [python, train.py], args: [1:30, 1.2.3, "on"]}
        - {<<: *first, name: sidecar}
"""
    path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    namespace = server.new_namespace()
    server.kubectl("apply", "-n", namespace, "-f", path)
    stored = tmp_path / "stored.yaml"
    stored.write_text(server.kubectl("get", "-n", namespace, "trainingjobs", "-o", "yaml").stdout)
    assert load_job(path).spec == load_job(stored).spec
    assert load_job(path).spec.learning_rate.peak == 0.0003


def test_explain_describes_a_field(server):
    def explanation():
        return server.kubectl("explain", "trainingjob.spec.batch.globalSize", check=False).stdout

    assert "The samples in one step" in eventually(explanation, "the schema to be published")
