"""A user's script and pod template, and what may happen to a job while it trains."""

from dataclasses import dataclass

import pytest

from e2e.harness.programs import wait_for
from e2e.harness.release import OPERATOR_NAMESPACE, RELEASE
from e2e.tests.claim import CLAIM, Claim
from e2e.tests.jobs import IN_POD, Job, Namespace
from e2e.tests.prometheus import labels

STEPS = 400


@dataclass(frozen=True)
class Script:
    """Makes jobs that run in_pod/train.py. Each writes to the folder of its name."""

    namespace: Namespace
    claim: Claim
    image: str

    def start(self, name, *, replicas, env=None, **spec):
        variables = {"HURRY": "$(STEADYSTEP_OUTPUT_DIR)/hurry", **(env or {})}
        trainer = {
            "name": "trainer",
            "image": self.image,
            "command": ["python", "/script/train.py"],
            "env": [{"name": key, "value": value} for key, value in variables.items()],
            "volumeMounts": [{"name": "script", "mountPath": "/script"}],
        }
        sidecar = {"name": "sidecar", "image": self.image, "command": ["sh", "-c", "trap exit TERM; sleep 1d & wait"]}
        pod = {"containers": [sidecar, trainer], "volumes": [{"name": "script", "configMap": {"name": "script"}}]}
        spec |= {
            "replicas": replicas,
            "batch": {"globalSize": 24, "maxMicroSize": 8},
            "duration": {"steps": STEPS},
            "learningRate": {"schedule": "Linear", "peak": 0.01},
            "reproducibility": "Bitwise",
            "checkpoint": {"claimName": CLAIM, "path": name},
            "template": {"metadata": {"labels": {"team": "vision"}}, "spec": pod},
        }
        self.namespace.create(
            {"apiVersion": "steadystep.dev/v1alpha1", "kind": "TrainingJob", "metadata": {"name": name}, "spec": spec}
        )
        return Job(self.namespace, name)

    def finish(self, job):
        self.claim.run("touch", f"{job.name}/hurry")
        return job.wait_until_succeeded()

    def assert_same_bits(self, job, other):
        assert f"match in all {STEPS} steps" in self.claim.run("steadystep", "compare", job.name, other.name)
        assert self.claim.weights_hash(job.name) == self.claim.weights_hash(other.name)


@pytest.fixture(scope="module")
def script(namespace, claim, trainer_image):
    namespace.kubectl("create", "configmap", "script", f"--from-file={IN_POD / 'train.py'}")
    return Script(namespace, claim, trainer_image)


@pytest.fixture(autouse=True)
def _free_the_gpus(namespace):
    yield
    namespace.kubectl("delete", "trainingjobs", "--all", "--cascade=foreground", "--timeout=3m")


@pytest.fixture(scope="module")
def undisturbed(script):
    job = script.start("undisturbed", replicas=1, env={"HURRY": "/"})
    job.wait_until_succeeded()
    return job


def test_the_template_is_kept_and_a_sidecar_does_not_hold_the_job_up(script):
    job = script.start("template", replicas=1)
    job.wait_until_training(1)
    (pod,) = job.pods()
    assert pod["metadata"]["labels"]["team"] == "vision"
    assert [container["name"] for container in pod["spec"]["containers"]] == ["sidecar", "trainer"]
    probe = "echo $STEADYSTEP_GLOBAL_BATCH_SIZE $STEADYSTEP_ACCUMULATION_STEPS $(stat -fc %T /dev/shm) $(id -u)"
    seen = job.namespace.kubectl("exec", pod["metadata"]["name"], "--container=trainer", "--", "sh", "-c", probe)
    assert seen.split() == ["24", "3", "tmpfs", "65532"]

    assert script.finish(job)["step"] == STEPS
    wait_for("its GPU to be free", lambda: not job.running_pods())


def test_it_pauses_at_zero_and_resumes_at_another_size(script, undisturbed):
    job = script.start("paused", replicas=2)
    reached = job.wait_until_training(2)["step"]
    job.scale(0)
    paused = job.wait_until("it pauses", lambda status: status.get("phase") == "Suspended" and not job.pods())
    assert paused["lastCheckpoint"] == paused["step"] >= reached

    job.scale(3)
    job.wait_until_training(3)
    script.finish(job)
    sizes = [step["worldSize"] for step in script.claim.steps(job.name)]
    assert (sizes[paused["step"] - 1], sizes[paused["step"]]) == (2, 3)
    script.assert_same_bits(job, undisturbed)


def test_it_trains_on_without_the_operator_and_obeys_the_next(script, undisturbed, access):
    job = script.start("orphaned", replicas=2)
    job.wait_until_training(2)
    before = job.workers()
    scope = f"--namespace={OPERATOR_NAMESPACE}"
    access.kubectl("delete", "pods", f"--selector=app.kubernetes.io/instance={RELEASE}", scope)
    access.kubectl("rollout", "status", f"deployment/{RELEASE}", "--timeout=3m", scope)
    job.wait_until_training(2)
    assert set(job.workers()) == set(before)

    job.scale(1)
    job.wait_until_training(1)
    assert set(job.workers()) < set(before)
    script.finish(job)
    script.assert_same_bits(job, undisturbed)


@pytest.mark.parametrize("loss", ["deleted", "killed"])
def test_a_lost_worker_is_replaced_and_the_other_goes_on(script, undisturbed, loss):
    # A deletion is not the script's fault, so it must cost no retry.
    job = script.start(loss, replicas=2, backoffLimit=0 if loss == "deleted" else 1)
    job.wait_until_training(2)
    lost, kept = job.workers()
    if loss == "deleted":
        job.namespace.kubectl("delete", "pod", lost.pod)
    else:
        job.namespace.kubectl("exec", lost.pod, "--container=trainer", "--", "sh", "-c", f"kill -KILL {lost.pid}")
    job.wait_until("it grows back", lambda status: 2 in [resize["toWorldSize"] for resize in status.get("resizes", [])])
    job.wait_until_training(2)
    workers = job.workers()
    assert kept in workers
    assert lost not in workers
    script.finish(job)
    script.assert_same_bits(job, undisturbed)


def test_deleting_a_job_removes_its_pods_and_series_but_not_its_output(script, prometheus):
    job = script.start("removed", replicas=1)
    reached = job.wait_until_training(1)["step"]
    wait_for("its series", lambda: prometheus.query(labels(job)))
    job.delete()
    # A failed scrape would hide the series too.
    wait_for("its series to go", lambda: prometheus.query(f"up == 1 unless on () {labels(job)}"))
    assert len(script.claim.steps(job.name)) >= reached


def test_a_script_that_raises_fails_the_job_with_its_traceback(script):
    job = script.start("buggy", replicas=1, backoffLimit=1, env={"HURRY": "/", "RAISE_AT": "3"})
    job.namespace.kubectl("wait", "--for=condition=Failed", "trainingjob/buggy", "--timeout=4m")
    status = job.status()
    (failed,) = (condition for condition in status["conditions"] if condition["type"] == "Failed")
    assert status["phase"] == "Failed"
    assert 'File "/script/train.py", line' in failed["message"]
    assert "ZeroDivisionError: a bug in step 3" in failed["message"]
    wait_for("its GPU to be free", lambda: not job.running_pods())
