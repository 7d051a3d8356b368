import re

import pytest

from steadystep.contract import env
from steadystep.contract.expansion import expand
from steadystep.contract.settings import JobSettings
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.manifests.pod_template import resolve_template
from steadystep_operator.kube.manifests.pods import Launch
from steadystep_operator.kube.objects.resources import pod_needs
from steadystep_operator.kube.options import OperatorOptions
from steadystep_operator.kube.policy.strategies import strategy_of
from steadystep_operator.kube.policy.strategies.elastic import Elastic
from support.documents import NESTED_VARIABLES, job_document, template
from support.operator_rig import name_of, variables_of

pytestmark = pytest.mark.unit

OPTIONS = OperatorOptions(trainer_image="bundled:1", trainer_image_pull_policy="Never")


def read(name="lm", uid="1234", **spec):
    return TrainingJob.model_validate({**job_document(**spec), "metadata": {"name": name, "uid": uid}})


def pod_of(**fields):
    job = read(**fields)
    strategy = strategy_of(job.spec)
    return strategy.pod(
        job, resolve_template(job, OPTIONS, strategy.prepare), 1, Launch(7, "a", replicas=3, node_rank=1)
    )


def test_the_agent_gets_the_command_and_the_path_unexpanded():
    words = ["python", "train.py", "--batch=$(STEADYSTEP_MICRO_BATCH_SIZE)", "$$5", "two words"]
    pod = pod_of(template=template(command=words[:2], args=words[2:]), checkpoint={"path": "$(STEADYSTEP_SEED)"})
    trainer, variables = pod["spec"]["containers"][0], variables_of(pod)
    assert [expand(word, variables) for word in trainer["command"]] == ["steadystep-agent", "--", *words]
    assert "args" not in trainer
    assert expand(variables[env.OUTPUT_DIR], variables) == "/steadystep/output/$(STEADYSTEP_SEED)"


@pytest.mark.parametrize(
    ("path", "source"), [("a", "s3://runs/team/a"), ("gs://other/a", "gs://other/a"), ("/data/a", "/data/a")]
)
def test_a_job_in_a_bucket_has_a_local_folder_for_the_script_and_settings_that_an_old_library_refuses(path, source):
    variables = variables_of(pod_of(checkpoint={"uri": "s3://runs/team/b"}, startFrom={"path": path}))
    settings = JobSettings.model_validate_json(variables[env.SETTINGS])
    assert (settings.version, settings.output_uri, settings.start_from.path) == (2, "s3://runs/team/b", source)
    assert (variables[env.OUTPUT_DIR], settings.shared_output) == ("/steadystep/output", True)


def test_a_relaunch_does_not_bring_back_a_variable_that_was_dropped():
    own = [{"name": name, "value": "$(STEADYSTEP_NUM_NODES)0"} for name in ("MINE", env.WORLD_SIZE)]
    variables = variables_of(pod_of(template=template(env=own), resizeStrategy="Relaunch"))
    settings = JobSettings.model_validate_json(expand(variables[env.SETTINGS], {}))
    assert settings.derived_env == (("MINE", "$(STEADYSTEP_NUM_NODES)0"),)


def test_our_variables_come_first_and_cannot_be_replaced():
    own = [{"name": "BATCH", "value": "$(STEADYSTEP_NODE_BATCH_SIZE)"}, {"name": env.WORLD_SIZE, "value": "99"}]
    variables = variables_of(pod_of(template=template(env=own), gpusPerReplica=2))
    assert list(variables.items())[-1] == ("BATCH", "$(STEADYSTEP_NODE_BATCH_SIZE)")
    assert (variables[env.WORLD_SIZE], variables["STEADYSTEP_NODE_BATCH_SIZE"]) == ("6", "34")
    assert JobSettings.model_validate_json(variables[env.SETTINGS]).job_id == "1234"


def test_workers_are_told_whether_their_output_folder_is_shared():
    for checkpoint, shared in (({}, False), ({"claimName": "runs"}, True)):
        settings = variables_of(pod_of(checkpoint=checkpoint))[env.SETTINGS]
        assert JobSettings.model_validate_json(settings).shared_output is shared


def test_the_rest_of_the_template_is_kept():
    volumes = [
        {"name": "shm", "hostPath": {"path": "/dev/shm"}},
        {"name": "data", "persistentVolumeClaim": {"claimName": "runs"}},
    ]
    pod_template = template(
        {
            "volumes": volumes,
            "priorityClassName": "low",
            "terminationGracePeriodSeconds": 600,
            "restartPolicy": "Always",
        },
        volumeMounts=[{"name": "shm", "mountPath": "/dev/shm/"}],
        resources={"limits": {"memory": "8Gi"}},
    )
    pod_template["metadata"] = {"labels": {"team": "a"}}
    pod = pod_of(template=pod_template, checkpoint={"claimName": "runs"})
    spec, trainer = pod["spec"], pod["spec"]["containers"][0]
    assert pod["metadata"]["labels"] == {"team": "a", "steadystep.dev/job": "lm", "steadystep.dev/member": "7"}
    assert (spec["priorityClassName"], spec["terminationGracePeriodSeconds"]) == ("low", 600)
    assert (spec["restartPolicy"], spec["volumes"]) == ("Never", volumes)
    assert trainer["volumeMounts"][1:] == [{"name": "data", "mountPath": "/steadystep/output"}]
    assert trainer["resources"] == {"limits": {"memory": "8Gi", "nvidia.com/gpu": "1"}}
    assert "securityContext" not in trainer


def test_a_job_without_a_template_gets_the_bundled_trainer_and_shared_memory():
    spec = pod_of()["spec"]
    (trainer,) = spec["containers"]
    assert (trainer["image"], trainer["imagePullPolicy"]) == ("bundled:1", "Never")
    assert trainer["command"][2:] == ["python", "-m", "steadystep.workloads.gpt"]
    assert [volume["emptyDir"] for volume in spec["volumes"]] == [{"medium": "Memory"}, {}]
    assert resolve_template(read(), OperatorOptions(), Elastic().prepare).reason == "NoImage"


@pytest.mark.parametrize("strategy", ["InPlace", "Recreate"])
def test_no_kubelet_is_given_variables_that_grow_without_bound(strategy):
    job = read(resizeStrategy=strategy, template=template(env=NESTED_VARIABLES))
    problem = resolve_template(job, OPTIONS, strategy_of(job.spec).prepare)
    assert (problem.reason, "the variable V5 would be longer" in problem.message) == ("InvalidTemplate", True)


def test_naming_the_bundled_image_gives_its_security_context_unless_the_pod_is_to_run_as_root():
    named, unnamed = (pod_of(template=template(image=image))["spec"] for image in ("bundled:1", None))
    assert named["containers"][0]["securityContext"] == unnamed["containers"][0]["securityContext"]
    assert "automountServiceAccountToken" not in named
    root = pod_of(template=template({"securityContext": {"runAsUser": 0}}, image="bundled:1"))
    assert "securityContext" not in root["spec"]["containers"][0]


def test_a_cpu_job_neither_asks_for_gpus_nor_sees_them():
    pod = pod_of(gpusPerReplica=0)
    assert pod_needs(pod["spec"]) == {"pods": 1000}
    assert variables_of(pod)["CUDA_VISIBLE_DEVICES"] == ""


def test_pod_names_are_valid_host_names_and_distinct():
    jobs = ["a" * 62 + "1", "a" * 62 + "2", "a" * 43 + ".b", "7b-run", "llama3.1", "llama3-1"]
    names = {name_of(pod_of(name=name, uid=str(uid))) for uid, name in enumerate(jobs)}
    assert len(names) == len(jobs)
    assert all(re.fullmatch(r"[a-z0-9][-a-z0-9]{0,61}[a-z0-9]", name) for name in names)


@pytest.mark.parametrize("strategy", ["InPlace", "Relaunch", "Recreate"])
def test_the_settings_of_the_checks_reach_the_script(strategy):
    pod = pod_of(resizeStrategy=strategy, batch={"globalSize": 96}, verification="Warn", stepTimeoutSeconds=90)
    settings = env.job_settings(variables_of(pod))
    assert (settings.verification, settings.step_timeout_seconds) == ("Warn", 90)


def test_a_joiner_has_the_step_timeout_of_its_peers():
    in_force = resolve_template(read(stepTimeoutSeconds=90), OPTIONS, Elastic().prepare)
    joiner = Elastic().pod(read(stepTimeoutSeconds=5), in_force, 1, Launch(1, "a", replicas=2, node_rank=1))
    assert env.job_settings(variables_of(joiner)).step_timeout_seconds == 90


@pytest.mark.parametrize("strategy", ["InPlace", "Relaunch", "Recreate"])
def test_a_pod_with_gpus_must_find_them_whatever_its_template_says(strategy):
    own = template(env=[{"name": env.NEEDS_GPU, "value": ""}])
    assert variables_of(pod_of(resizeStrategy=strategy, batch={"globalSize": 96}, template=own))[env.NEEDS_GPU] == "1"
    assert env.NEEDS_GPU not in variables_of(
        pod_of(resizeStrategy=strategy, batch={"globalSize": 96}, gpusPerReplica=0)
    )
