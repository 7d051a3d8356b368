"""`fetch` and `logs` for people with the built-in roles, under `restricted` Pod Security, on a ReadWriteOnce claim."""

import json
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

from e2e.harness.access import Access
from e2e.harness.power import is_own_cluster
from e2e.harness.programs import spawn, wait_for
from e2e.tests.jobs import IN_POD, POLLED_PATHS, Job, Namespace
from e2e.tests.proxy import reading_proxy
from steadystep_operator.cli.cluster.client import Cluster
from steadystep_operator.cli.cluster.merged_log import MergedLog

STEPS = 600
LINE = "cannot find the data"


@dataclass(frozen=True)
class User:
    access: Access

    def command(self, *words):
        return self.access.command(sys.executable, "-m", "steadystep_operator.cli.main", *words)

    def __call__(self, *words, expect=0):
        done = subprocess.run(self.command(*words), capture_output=True, text=True, timeout=240)
        assert done.returncode == expect, done
        return done


@pytest.fixture(scope="module")
def restricted(access, tmp_path_factory, pytestconfig):
    name = f"steadystep-e2e-{secrets.token_hex(3)}"
    with reading_proxy(access, POLLED_PATHS.format(name), tmp_path_factory.mktemp("namespace")) as proxy:
        access.kubectl("create", "namespace", name)
        access.kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
        made = Namespace(access, name, proxy)
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
        spec["storageClassName"] = pytestconfig.getoption("storage_class") or None
        made.create({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "runs"}, "spec": spec})
        yield made
        made.kubectl("delete", "trainingjobs", "--all", "--cascade=foreground", "--timeout=3m")
    access.kubectl("delete", "namespace", name, "--timeout=3m", f"--wait={not is_own_cluster(access)}")


@pytest.fixture(scope="module")
def users(restricted, tmp_path_factory):
    def with_role(role):
        restricted.kubectl("create", "serviceaccount", role)
        account = f"--serviceaccount={restricted.name}:{role}"
        restricted.kubectl("create", "rolebinding", role, f"--clusterrole={role}", account)
        config = json.loads(restricted.kubectl("config", "view", "--minify", "--flatten", "--output=json"))
        config["users"][0]["user"] = {"token": restricted.kubectl("create", "token", role).strip()}
        config["contexts"][0]["context"]["namespace"] = restricted.name
        (path := tmp_path_factory.mktemp(role) / "kubeconfig").write_text(json.dumps(config))
        return User(Access(path, restricted.access.prefix))

    return with_role("edit"), with_role("view")


def start(restricted, name, command, **spec):
    pod = {"containers": [{"name": "trainer", "command": command}]}
    spec = {"batch": {"globalSize": 8}, "duration": {"steps": STEPS}, "template": {"spec": pod}, **spec}
    restricted.create(
        {"apiVersion": "steadystep.dev/v1alpha1", "kind": "TrainingJob", "metadata": {"name": name}, "spec": spec}
    )
    return Job(restricted, name)


def steps_in(text):
    return [int(line.split()[-1]) for line in text.splitlines() if "] step " in line]


def await_no_reader(restricted):
    wait_for("the readers to go", lambda: not restricted.get("jobs,pods", "-l", "steadystep.dev/reader")["items"])


def test_a_job_is_fetched_and_its_logs_read_while_it_runs_is_paused_and_has_finished(restricted, users, tmp_path):
    (editor, viewer), copy = users, tmp_path / "lm"
    checkpoint = {"claimName": "runs", "path": "lm", "everySteps": 2, "keep": 2}
    job = start(restricted, "lm", ["python", "-c", (IN_POD / "talkative.py").read_text()], checkpoint=checkpoint)
    job.wait_until("it has a checkpoint", lambda status: status.get("lastCheckpoint"))
    assert "Its newest checkpoint is of step" in editor("fetch", "lm", copy).stdout
    assert torch.load(max(copy.glob("checkpoints/*/state.pt")))["parts"]["model"]["weight"].shape == (1024, 1024)
    assert not restricted.get("events", "--field-selector=involvedObject.kind=Job")["items"], "it took no reader"

    job.scale(0)
    paused = job.wait_until("it is paused", lambda status: status["phase"] == "Suspended" and not job.pods())
    step = paused["lastCheckpoint"]
    assert f"Its newest checkpoint is of step {step}." in editor("fetch", "lm", copy).stdout
    kept, viewed = editor("logs", "lm"), viewer("logs", "lm")
    assert (steps_in(kept.stdout), kept.stderr) == (list(range(1, step + 1)), "")
    assert (steps_in(viewed.stdout)[-1], "needs the built-in edit role" in viewed.stderr) == (step, True)

    restricted.kubectl("patch", "tj/lm", "--type=merge", '--patch={"spec": {"checkpoint": {"everySteps": 500}}}')
    job.scale(1)
    with spawn(tmp_path / "followed", *editor.command("logs", "lm", "--follow", "--exit-status")) as follower:
        job.wait_until_training(1)
        restricted.kubectl("delete", "pod", job.pods()[0]["metadata"]["name"])  # as a drain does
        job.wait_until_training(1)
        (pod,) = job.pods()
        restricted.kubectl("exec", pod["metadata"]["name"], "--", "touch", "/steadystep/output/lm/hurry")
        job.wait_until_succeeded()
        assert follower.wait(60) == 0
    for text in ((tmp_path / "followed").read_text(), editor("logs", "lm").stdout):
        assert steps_in(text) == list(range(1, STEPS + 1)), "each line, and only once"

    assert editor("fetch", "lm", copy).stdout.endswith(f"The model is {copy / 'model.pt'}\n")
    assert torch.load(copy / "model.pt")["weight"].shape == (1024, 1024)
    assert len((copy / "steps.jsonl").read_text().splitlines()) == STEPS
    await_no_reader(restricted)


def test_the_line_of_a_script_that_keeps_crashing_is_shown_at_every_moment(restricted, users):
    editor, viewer = users
    command, tries = ["sh", "-c", f"echo {LINE}; exit 3"], 4
    storage = {"bare": {}, "kept": {"claimName": "runs"}}
    jobs = {
        name: start(restricted, name, command, backoffLimit=tries - 1, checkpoint=storage[name]) for name in storage
    }

    def poll(user, name):
        """How many of its pods each call shows, from the first call that shows any until the job has failed."""
        cluster, counts, is_over = Cluster(user.access.kubeconfig, None, None), [], False
        while not is_over:
            is_over = jobs[name].status().get("phase") == "Failed"
            # What the command does, without the second that its imports take.
            lines = list(MergedLog(cluster, cluster.job(name), warn=lambda _: None).so_far())
            assert all(line.text == LINE for line in lines)
            assert len({line.pod for line in lines}) == len(lines)
            counts += [len(lines)] if lines or counts else []
        return counts

    with ThreadPoolExecutor() as pool:
        polls = [pool.submit(poll, *one) for one in ((viewer, "bare"), (viewer, "kept"), (editor, "kept"))]
        followed = editor("logs", "kept", "--follow", "--exit-status", expect=1)
    for counts in (one.result() for one in polls):
        print(f"{len(counts)} looks")
        assert (counts == sorted(counts), counts[0] < tries, counts[-1]) == (True, True, tries), counts
    for lines in (done.stdout.splitlines() for done in (followed, editor("logs", "kept"), viewer("logs", "bare"))):
        assert len(lines) == len({line for line in lines if line.endswith(f"] {LINE}")}) == tries
    assert LINE in jobs["bare"].status()["message"]
    await_no_reader(restricted)
