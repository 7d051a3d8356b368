"""Today's CRD and operator, on a real API server, with what a release has left there: its jobs, pods and images."""

import contextlib
import json
import os
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from released.comparing import assert_kept
from released.manifests import shown_jobs
from released.pod_process import PodProcess
from released.releases import TODAY
from released.script_jobs import env_seen, script_command
from support.apiserver import eventually, running
from support.documents import job_document, template
from support.jobs import read_log
from support.operator_rig import ON_CLAIM, Scene, name_of, uids
from support.ports import free_port

# As the operator that stored the jobs had them.
FLAGS = ("--trainer-image=localhost/steadystep-trainer:dev", "--trainer-image-pull-policy=IfNotPresent")


@dataclass(frozen=True)
class Upgrade:
    scene: Scene
    jobs: dict[str, dict]  # as the release stored them, by phase
    read_back: dict[str, dict]  # from the API server, before today's operator had started
    statuses: dict[str, dict]  # once today's operator had written each
    pods: list[dict]  # which the release made for the running job
    metrics: tuple[str, str]  # the release's page, and today's


@pytest.fixture(scope="module")
def upgrade(release, control_plane, operator, operator_token, tmp_path_factory):
    jobs = [yaml.safe_load(path.read_text()) for path in release.stored_jobs.iterdir()]
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(operator.kill)
        scene = cleanup.enter_context(contextlib.closing(Scene(control_plane, operator)))
        scene.add_node("a", gpus=8)
        scene.add_claim()
        jobs = {job["status"]["phase"]: create(scene, job) for job in jobs}

        # With no memory of any, the release's operator makes the running job's pods again.
        for phase, job in jobs.items():
            store_status(scene, job, **({"internal": None} if phase == "Running" else {}))
        with released_operator(release, scene, operator_token, tmp_path_factory.mktemp("operator")) as scrape:
            pods = scene.pods(jobs["Running"]["spec"]["replicas"], name_of(jobs["Running"]))
            old_page = scrape()

        jobs["Running"] = with_pods(jobs["Running"], pods)
        read_back = {phase: store_status(scene, job) for phase, job in jobs.items()}
        generation = jobs["Running"]["status"]["internal"]["roster"]["number"]
        for pod in pods:
            scene.start(pod).say(phase="training", generation=generation, holds_state=True, is_main=pod is pods[0])
        operator.start(*FLAGS)
        eventually(lambda: all(agent.generations for agent in scene.agents.values()), "the operator to reach the pods")
        statuses = {phase: scene.status(name_of(job)) for phase, job in jobs.items()}
        yield Upgrade(scene, jobs, read_back, statuses, pods, (old_page, operator.get("/metrics")))
    assert " ERROR " not in operator.log.read_text()


def create(scene, stored):
    """Returns the stored job as it would be under the uid that the API server has given it."""
    created = scene.server.request("POST", scene.jobs, {**stored, "metadata": {"name": name_of(stored)}})
    job = json.loads(json.dumps(stored).replace(stored["metadata"]["uid"], created["metadata"]["uid"]))
    job["status"]["observedGeneration"] = 0  # so that an operator writes even a finished job's status again
    return job


def with_pods(stored, pods):
    """The same job, as if these were its pods and it had only just made a step."""
    text = json.dumps(stored)
    for member, pod in zip(stored["status"]["internal"]["roster"]["members"], pods, strict=True):
        text = text.replace(member, name_of(pod))
    job = json.loads(text)
    job["status"]["internal"]["pace"]["since"] = time.time()
    return job


def store_status(scene, job, **changes):
    path = f"{scene.jobs}/{name_of(job)}"
    status = {name: value for name, value in (job["status"] | changes).items() if value is not None}
    return scene.server.request("PUT", f"{path}/status", scene.server.request("GET", path) | {"status": status})


@contextlib.contextmanager
def released_operator(release, scene, token, folder):
    """Yields a function that returns its metrics."""
    port, kubeconfig = free_port(), scene.server.kubeconfig("operator", token)
    command = [release.programs / "steadystep", "operator", f"--metrics-port={port}", *FLAGS]
    variables = os.environ | release.env | {"KUBECONFIG": str(kubeconfig), "NO_PROXY": "*", "no_proxy": "*"}

    def scrape():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=60) as response:
            return response.read().decode()

    with running(command, folder / "operator.log", env=variables):
        yield scrape


def test_the_api_server_prunes_nothing_of_a_stored_job(upgrade):
    assert upgrade.jobs.keys() >= {"Running", "Suspended", "Succeeded", "Failed"}
    for phase, job in upgrade.jobs.items():
        assert_kept(job["spec"], upgrade.read_back[phase]["spec"])
        assert upgrade.read_back[phase]["status"] == job["status"]


def test_the_operator_keeps_all_of_each_status(upgrade):
    for phase, job in upgrade.jobs.items():
        corrected = {"worldSize": 0} if phase in ("Succeeded", "Failed") else {}  # such a job has no workers
        assert_kept(job["status"] | {"observedGeneration": 1} | corrected, upgrade.statuses[phase])


def test_the_metrics_keep_their_names_types_and_labels(upgrade):
    def series(page):
        families = [one for one in text_string_to_metric_families(page) if one.name.startswith("steadystep_")]
        samples = {(one.name, *sorted(one.labels.items())) for family in families for one in family.samples}
        return samples | {(family.name, family.type) for family in families}

    before, now = map(series, upgrade.metrics)
    assert ("steadystep_job_step", "gauge") in before
    assert before - now == set()


def test_the_stored_jobs_go_on_from_where_they_were(upgrade):
    scene, active, paused = upgrade.scene, upgrade.jobs["Running"], upgrade.jobs["Suspended"]
    everything = scene.server.request("GET", f"{scene.core}/pods")["items"]
    assert sorted(uids(everything)) == sorted(uids(upgrade.pods)), "no pod was replaced or doubled"

    for job, kept in ((active, upgrade.pods), (paused, [])):
        memory, size = job["status"]["internal"], len(kept) + 1
        scene.scale(size, name_of(job))
        *stayed, joiner = scene.pods(size, name_of(job))
        assert uids(stayed) == uids(kept)
        assert name_of(joiner).endswith(f"-{memory['nextSerial']}")
        assert joiner["spec"]["containers"][0]["command"] == upgrade.pods[0]["spec"]["containers"][0]["command"]
        agent = scene.start(joiner)
        scene.status(name_of(job), phase="Running", replicas=size)
        assert agent.generations[-1].number == memory["roster"]["number"] + 1


def test_the_api_server_takes_its_manifests(release, upgrade):
    text = "\n---\n".join(shown_jobs(release).values())
    scope = f"--namespace={upgrade.scene.server.new_namespace()}"
    upgrade.scene.server.kubectl("create", scope, "--dry-run=server", "--validate=strict", "-f-", stdin=text)


def test_its_agent_and_library_train_through_resizes_under_todays_operator(release, upgrade, python, tmp_path):
    scene, steps = upgrade.scene, 300
    trainer = template(command=script_command(python), env=[{"name": "SECONDS_A_STEP", "value": "0.3"}])
    job = scene.server.request(
        "POST", scene.jobs, job_document(duration={"steps": steps}, checkpoint=ON_CLAIM, template=trainer)
    )

    with contextlib.ExitStack() as cleanup:

        def run(pod):
            return cleanup.enter_context(contextlib.closing(PodProcess(scene, pod, release, tmp_path)))

        first = run(scene.pods(1)[0])
        output = Path(first.variables["STEADYSTEP_OUTPUT_DIR"])
        eventually(lambda: read_log(output), first.log.read_text)
        scene.scale(2)
        second = run(scene.pods(2)[1])
        eventually(lambda: read_log(output)[-1]["worldSize"] == 2, second.log.read_text)
        scene.scale(1)
        second.await_exit()
        (output / "hurry").touch()
        first.await_exit()
        status = scene.status(phase="Succeeded")

    assert (status["step"], status["lastCheckpoint"], status["failures"]) == (steps, steps, 0)
    assert [(one["cause"], one["toWorldSize"]) for one in status["resizes"]] == [("scale", 2), ("scale", 1)]
    assert [line["step"] for line in read_log(output)] == list(range(1, steps + 1))

    (tmp_path / "job.json").write_text(json.dumps(job))
    planned = json.loads(release.steadystep("plan", tmp_path / "job.json", "-o", "json"))["env"]
    assert planned.items() <= env_seen(release, output, 0).items()


def test_a_job_that_it_left_failed_can_be_retried(upgrade):
    scene, job = upgrade.scene, upgrade.jobs["Failed"]
    scene.edit(name_of(job), attempt=2)
    scene.status(name_of(job), phase="Pending", failures=0)
    first, *_ = scene.pods(job["spec"]["replicas"], name_of(job))
    assert name_of(first).endswith(f"-{job['status']['internal']['nextSerial']}")


def test_its_library_refuses_an_extension_at_no_loss_and_todays_takes_it(release, upgrade, python, tmp_path):
    scene, name, seen = upgrade.scene, "longer", []
    spec = {"checkpoint": ON_CLAIM, "gpusPerReplica": 0, "template": template(command=script_command(python))}
    scene.server.request("POST", scene.jobs, job_document(name, duration={"steps": 5}, **spec))

    def run(tree, code=0):
        (pod,) = eventually(lambda: [one for one in scene.pods(1, name) if name_of(one) not in seen], "a new pod")
        seen.append(name_of(pod))
        with contextlib.closing(PodProcess(scene, pod, tree, tmp_path)) as process:
            process.await_exit(code)
        return read_log(Path(process.variables["STEADYSTEP_OUTPUT_DIR"]))

    log = run(release)
    scene.status(name, phase="Succeeded", step=5)
    scene.edit(name, duration={"steps": 9})
    assert run(release, code=2) == log
    scene.status(name, phase="Failed", reason="ExtensionRefused")
    scene.edit(name, duration={"steps": 5}, attempt=2)
    assert run(release) == log
    scene.status(name, phase="Succeeded", step=5, totalSteps=5)

    scene.edit(name, duration={"steps": 9})
    longer = run(TODAY)
    assert (longer[:5], [line["step"] for line in longer]) == (log, list(range(1, 10)))
    scene.status(name, phase="Succeeded", step=9, totalSteps=9, acceptedDuration={"steps": 9}, failures=0)
