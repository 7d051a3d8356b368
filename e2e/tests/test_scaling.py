"""The example job, scaled from 2 to 4 to 3 replicas while it trains."""

import contextlib
import json
import math
import subprocess
import time
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import pytest

from e2e.harness.cluster import GPU_RESOURCE
from e2e.harness.locations import REPOSITORY
from e2e.harness.programs import HarnessError, run, spawn, wait_for
from e2e.harness.release import OPERATOR_NAMESPACE, RELEASE
from e2e.tests.jobs import EXAMPLE, Job
from e2e.tests.prometheus import labels

pytestmark = pytest.mark.timeout(1200)

STEPS = 1000
DASHBOARD = REPOSITORY / "charts/steadystep/files/dashboard.json"


def cosine(step):
    """The example's schedule, written out again."""
    if step <= 20:
        return 1e-3 * (step - 1) / 20
    return 1e-4 + (1e-3 - 1e-4) * (1 + math.cos(math.pi * (step - 21) / (STEPS - 20))) / 2


def distinct(values):
    return [value for value, _ in groupby(values)]


@dataclass(frozen=True)
class Scaled:
    job: Job
    workers: dict[int, list]  # at each size
    status: dict
    applied: float
    summary: str  # from `steadystep status`, at the last size
    follower: subprocess.Popen  # `steadystep logs --follow`, since before the job had pods
    followed: Path
    followed_live: str  # what it had printed while the job still trained


@pytest.fixture(scope="module")
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def scaled(namespace, claim, prometheus, fixed_example, tmp_path_factory, cleanup):
    fixed_example.wait_until_succeeded()  # or its GPU would bear on where this job's pods go
    job, applied = Job(namespace, "gpt"), time.time()

    def observe(replicas):
        job.wait_until_training(replicas)
        wait_for("a scrape at this size", lambda: prometheus.value(f"steadystep_job_replicas{labels(job)}") == replicas)
        return job.workers()

    namespace.kubectl("apply", f"--filename={EXAMPLE}")
    followed = tmp_path_factory.mktemp("logs") / "followed"
    follower = spawn(followed, *job.command("logs", "--follow"))
    cleanup.callback(follower.wait)
    cleanup.callback(follower.kill)
    job.wait_until("it runs", lambda status: status.get("phase") == "Running")
    with job.slowed_down(job.workers()[0]):
        workers = {2: observe(2)}
        for replicas in (4, 3):
            job.scale(replicas)
            workers[replicas] = observe(replicas)
        for worker in workers[3]:
            # Only the main worker prints. What is written to process 1's output goes into a container's log.
            namespace.kubectl("exec", worker.pod, "--", "sh", "-c", f"echo hello from {worker.pod} >/proc/1/fd/1")
        with contextlib.suppress(HarnessError):  # that is for one test to fail on, not all
            wait_for("live lines", lambda: followed.read_text().count("hello from") >= 3, timeout=30)
        live, summary = followed.read_text(), run(*job.command("status"))
    status = job.wait_until_succeeded()
    wait_for("a scrape of the last step", lambda: prometheus.value(f"steadystep_job_step{labels(job)}") == STEPS)
    return Scaled(job, workers, status, applied, summary, follower, followed, live)


def test_it_succeeds_with_each_step_logged_once(scaled, claim):
    status = scaled.status
    assert (status["phase"], status["step"], status["totalSteps"]) == ("Succeeded", STEPS, STEPS)
    steps = claim.steps(status["outputPath"])
    assert [step["step"] for step in steps] == list(range(1, STEPS + 1))
    assert distinct(step["worldSize"] for step in steps) == [2, 4, 3]
    resizes = [(resize["cause"], resize["fromWorldSize"], resize["toWorldSize"]) for resize in status["resizes"]]
    assert resizes == [("scale", 2, 4), ("scale", 4, 3)]
    assert "model.pt" in claim.run("ls", status["outputPath"]).split()
    wait_for("its GPUs to be free", lambda: not scaled.job.running_pods())


def test_the_pods_that_stay_keep_their_uids_and_processes(scaled):
    two, four, three = (set(scaled.workers[size]) for size in (2, 4, 3))
    assert two < three < four


def test_it_spreads_over_nodes_only_as_far_as_it_must(scaled, access):
    gpus = max(int(node["status"]["allocatable"].get(GPU_RESOURCE, 0)) for node in access.get("nodes")["items"])
    assert len({worker.node for worker in scaled.workers[4]}) == math.ceil(4 / gpus)


def test_prometheus_has_the_resizes(scaled, prometheus):
    job = labels(scaled.job)
    assert distinct(filter(None, prometheus.history(f"steadystep_job_replicas{job}").values())) == [2, 4, 3]
    assert distinct(prometheus.history(f"steadystep_job_desired_replicas{job}").values()) == [2, 4, 3]
    assert distinct(prometheus.history(f"steadystep_job_global_batch_size{job}").values()) == [32]
    counts = prometheus.query(f"steadystep_job_resizes_total{job} > 0")
    assert [(series["metric"]["cause"], series["value"][1]) for series in counts] == [("scale", "2")]


def test_every_query_of_the_dashboard_has_data(scaled, prometheus):
    variables = {"$namespace": scaled.job.namespace.name, "$trainingjob": scaled.job.name, "$__rate_interval": "15s"}
    empty = []
    for panel in json.loads(DASHBOARD.read_text())["panels"]:
        for query in (target["expr"] for target in panel["targets"]):
            for name, value in variables.items():
                query = query.replace(name, value)
            values = [value for series in prometheus.graph(query, scaled.applied) for _, value in series["values"]]
            empty += [] if any(math.isfinite(float(value)) for value in values) else [query]
    assert not empty


def test_status_shows_where_the_workers_are(scaled):
    rows = [line.split() for line in scaled.summary.splitlines()]
    assert all([worker.pod, worker.node, "training"] in [row[:3] for row in rows] for worker in scaled.workers[3])
    assert "Running, with 3 of 3 replicas" in scaled.summary
    assert [row[3:7] for row in rows if "->" in row] == [["2", "->", "4", "scale"], ["4", "->", "3", "scale"]]


def test_logs_merges_the_pods_by_time(scaled):
    lines = run(*scaled.job.command("logs")).splitlines()
    greetings = [f"[{worker.pod}] hello from {worker.pod}" for worker in scaled.workers[3]]
    assert [line for line in lines if "hello from" in line] == greetings
    first, last = (next(line for line in lines if words in line) for words in (" parameters, ", "final: held-out loss"))
    assert lines.index(first) < lines.index(greetings[0]) < lines.index(greetings[-1]) < lines.index(last)


def test_following_picks_up_joiners_and_ends_with_the_job(scaled):
    assert all(f"[{worker.pod}] hello from {worker.pod}\n" in scaled.followed_live for worker in scaled.workers[3])
    assert scaled.follower.wait(60) == 0, scaled.followed.read_text()
    stayers = tuple(f"[{worker.pod}] " for worker in scaled.workers[3])
    followed, kept = (
        sorted(line for line in text.splitlines() if line.startswith(stayers))
        for text in (scaled.followed.read_text(), run(*scaled.job.command("logs")))
    )
    assert followed == kept, "each line, and only once"


def test_the_scraped_learning_rate_lies_on_the_schedule(scaled, prometheus):
    steps = prometheus.history(f"steadystep_job_step{labels(scaled.job)}")
    rates = prometheus.history(f"steadystep_job_learning_rate{labels(scaled.job)}")
    curve = {int(steps[moment]): rate for moment, rate in rates.items() if steps[moment]}
    assert curve == pytest.approx({step: cosine(step) for step in curve}, rel=1e-9)
    grown, shrunk = (resize["afterStep"] for resize in scaled.status["resizes"])
    assert {(step > grown) + (step > shrunk) for step in curve} == {0, 1, 2}, "points at all three sizes"


def test_it_is_the_same_experiment_as_at_a_fixed_size(scaled, fixed_example, claim):
    fixed = fixed_example.wait_until_succeeded()
    assert {step["worldSize"] for step in claim.steps(fixed["outputPath"])} == {1}
    verdict = claim.run("steadystep", "compare", scaled.status["outputPath"], fixed["outputPath"])
    print(verdict)
    assert f"match in all {STEPS} steps" in verdict
    assert "(tolerance 0.0001)" in verdict


def test_the_charts_rbac_refused_the_operator_nothing(scaled, access, namespace):
    log = access.kubectl("logs", f"deployment/{RELEASE}", f"--namespace={OPERATOR_NAMESPACE}")
    assert "forbidden" not in log.lower()
    assert " ERROR " not in log
    assert namespace.get("events", "--field-selector=involvedObject.kind=TrainingJob")["items"]
