import io
import json
import random
import textwrap
from pathlib import Path

import pytest

from steadystep_operator.api.jobfile import JobFileError, load_job
from steadystep_operator.api.parsing import MAX_FILE_BYTES
from support.documents import NESTED_VARIABLES, job_document, template

pytestmark = pytest.mark.unit

JOB = """\
apiVersion: steadystep.dev/v1alpha1
kind: TrainingJob
metadata: {name: lm}  # déjà vu
spec:
  batch: {globalSize: 256}
  duration: {steps: 10}
  learningRate: {schedule: Cosine, peak: 3e-4}
"""
DOCUMENT = job_document(batch={"globalSize": 256}, learningRate={"schedule": "Cosine", "peak": 3e-4})
CLAIM = "apiVersion: v1\nkind: PersistentVolumeClaim\nmetadata: {name: runs}\n"
BOMB = "a: &a0 [x, x]\n" + "".join(f"k{n}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
MERGES = "a: &a0 {x: 1}\n" + "".join(f"k{n}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))


def with_command(*words):
    return JOB + f"  template: {{spec: {{containers: [{{command: [python, {', '.join(words)}]}}]}}}}\n"


def with_template(*pod, **trainer):
    return json.dumps(job_document(template=template(*pod, **trainer)))


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "job.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_job(path)

    return load


@pytest.mark.parametrize(
    "content",
    [
        JOB,
        JOB.encode("utf-8-sig"),
        JOB.replace("\n", "\r\n").encode("utf-16"),
        b"\xfe\xff" + JOB.encode("utf-16-be"),
        f"---\n{CLAIM}---\n# nothing\n---\n{JOB}---\n",
        JOB + "  checkpoint:\n  template: null\nstatus: {phase: Running, step: 3}\n",
        json.dumps(DOCUMENT, indent="\t"),
        json.dumps({"kind": "ConfigMap"}) + "\n" + json.dumps(DOCUMENT),
        json.dumps({"apiVersion": "v1", "kind": "List", "items": [{"kind": "ConfigMap"}, DOCUMENT]}),
    ],
    ids=["plain", "bom", "utf-16", "utf-16-be", "documents", "nulls", "json", "json-stream", "list"],
)
def test_a_job_is_read_however_it_was_saved(load, content):
    experiment = load(content).spec.experiment()
    assert (experiment.global_batch_size, experiment.learning_rate.peak) == (256, 0.0003)


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(JOB.encode())))
    assert load_job(Path("-")).metadata.name == "lm"


MISTAKES = [
    (JOB.replace("globalSize", "globalSise"), "globalSise: unknown field; did you mean spec.batch.globalSize?"),
    (JOB.replace("globalSize", "global_size"), "did you mean spec.batch.globalSize?"),
    (JOB + "  seed: 3\n", "spec.seed: unknown field; did you mean spec.data.seed?"),
    (JOB + "  template: {spec: {containers: [{comand: [a]}]}}\n", "mean spec.template.spec.containers[0].command?"),
    (JOB.replace("256", "25.6"), "spec.batch.globalSize: should be an integer, not 25.6"),
    (JOB.replace("256", "true"), "spec.batch.globalSize: should be an integer, not true"),
    (JOB.replace("3e-4", ".nan"), "spec.learningRate.peak: should be a finite number"),
    (JOB.replace("3e-4", "'3e-4'"), "spec.learningRate.peak: should be a number"),
    (JOB.replace("name: lm", "name: My_Job"), "metadata.name: must consist of lower case"),
    (JOB.replace("name: lm", "name: " + "a" * 64), "metadata.name: should have at most 63"),
    (JOB.replace("v1alpha1", "v1"), "apiVersion: should be 'steadystep.dev/v1alpha1'"),
    (JOB.replace("TrainingJob", "Trainingjob"), "kind: should be 'TrainingJob'"),
    (JOB.replace("Cosine", "WarmupStableDecay, warmupFraction: 0.5, decaySteps: 6"), "spec.learningRate.decaySteps"),
    (JOB + "  duration: {steps: 20}\n", "line 8: duration is given twice"),
    (JOB.replace("  batch", "\tbatch"), "not tabs"),
    (JOB.replace("kind: ", "kind:\xa0"), "line 2 has a no-break space"),
    (JOB.encode("latin-1"), "line 3: not valid text"),
    (JOB + "---\n" + JOB.replace("name: lm", "name: other"), "2 TrainingJobs (lm, other)"),
    (CLAIM, "no object with kind: TrainingJob, only PersistentVolumeClaim"),
    ("", "no object with kind: TrainingJob"),
    ("a: !!python/object:os.system x", "not valid YAML"),
    ("a: &a [*a]", "nested too deeply"),
    ("[\n" * 5000, "nested too deeply"),
    (BOMB, "too many"),
    (MERGES, "too many: over 100,000"),
    (JOB + "".join(f"k{n}: {n}\n" for n in range(200_000)), "keys and values are too many"),
    ("{}" * 2**20, "values are too many"),
    (with_template(env=NESTED_VARIABLES), "containers[trainer]: the variable V5 would be longer than 128 KiB"),
    (with_template({"initContainers": [{"name": "a", "env": NESTED_VARIABLES}]}), "initContainers[a]: the variable V5"),
    (with_template(env=NESTED_VARIABLES[:5], args=["$(V4)"] * 30), "the command would be longer than 2048 KiB"),
    (with_command("&a " + "x" * 100_000, *["*a"] * 20_000), "command[32]: with each alias written out"),
    (with_command('"a\\0"'), "containers[trainer].command: holds a NUL"),
    (with_template(env=[{"name": "A", "value": "\0"}]), "containers[trainer].env: holds a NUL"),
    (with_command('"\\ud800"'), "a lone surrogate in command"),
    (with_template(command=["python", "\ud800"]), "containers[0].command[1]: holds a lone surrogate"),
    (JOB.replace("256", "0x" + "f" * 500_000), "spec.batch.globalSize: the number is too large"),
    (with_command("9" * 500_000), "command[1]: the number is too large"),
    (json.dumps(DOCUMENT).replace("256", "9" * 500_000), "globalSize: the number is too large"),
    ("#" * (MAX_FILE_BYTES + 1), "larger than 3 MiB"),
]


@pytest.mark.parametrize(("content", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_a_mistake_is_named_once(load, content, words):
    with pytest.raises(JobFileError) as refusal:
        load(content)
    assert words in str(refusal.value)
    assert len(str(refusal.value).splitlines()) == 1


def test_of_very_many_mistakes_only_the_first_are_explained(load):
    with pytest.raises(JobFileError) as refusal:
        load(JOB + "".join(f"  k{n}: {n}\n" for n in range(40_000)))
    *explained, rest = str(refusal.value).splitlines()
    assert (len(explained), rest.endswith(": and 39980 more")) == (20, True)


def test_a_key_may_take_the_place_of_one_that_is_merged_in(load):
    merges = "a: &a {steps: 1}\nb: {c: &b {<<: *a, steps: 2}}\nd: {<<: *b}\n"
    assert load(f"{JOB}status:\n{textwrap.indent(merges, '  ')}").status["d"] == {"steps": 2}


def test_what_is_no_file_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "absent.yaml"):
        with pytest.raises(JobFileError, match="cannot be read"):
            load_job(path)


def test_a_damaged_file_is_read_or_refused_by_name(load, tmp_path):
    for draw in map(random.Random, range(300)):
        start, text = draw.randint(0, len(JOB)), draw.choices("{}[]:,-&*!|>'\"\n\t 0e._xy<", k=draw.randint(0, 6))
        damaged = JOB[:start] + "".join(text) + JOB[start + draw.randint(0, 12) :]
        try:
            outcome = load(damaged).kind
        except JobFileError as refusal:
            outcome = str(refusal)
        assert outcome.startswith(("TrainingJob", f"{tmp_path / 'job.yaml'}: ")), damaged
