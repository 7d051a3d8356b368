"""Which edits of a job's spec are in force, and which are pending. Pure."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from steadystep_operator.api.spec import DurationSpec, TrainingJobSpec
from steadystep_operator.kube.objects.jobs import InternalStatus, ResolvedTemplate
from steadystep_operator.kube.objects.pods import WorkerPod
from steadystep_operator.kube.policy.observation import Observation, with_template

Digests = Mapping[str, str]  # by a field's path below spec. One that has its default is left out

# With attempt and ttlSecondsAfterFinished, which never wait, these are all fields that can be edited.
_AT_ONCE = (
    "replicas",
    "minReplicas",
    "suspend",
    "duration",
    "backoffLimit",
    "batch.maxMicroSize",
    "placement.wakeAutoscaler",
)
_WITH_THE_TEMPLATE = (
    "template",
    "batch.maxMicroSizeByProduct",
    "batch.balance",
    "stepTimeoutSeconds",
    "checkpoint.everySteps",
    "checkpoint.everyMinutes",
    "checkpoint.keep",
    "placement.within",
)


def digests_of(spec: TrainingJobSpec) -> dict[str, str]:
    written, digests = spec.model_dump(exclude_defaults=True), {}
    for path in (*_AT_ONCE, *_WITH_THE_TEMPLATE):
        parent, _, name = path.rpartition(".")
        if (value := (written.get(parent, {}) if parent else written).get(name)) is not None:
            digests[path] = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
    return digests


def with_edits(
    internal: InternalStatus,
    spec: TrainingJobSpec,
    wanted: Digests,
    present: ResolvedTemplate | None,
    pods: Sequence[WorkerPod],
) -> InternalStatus:
    """Take up all of an unfinished job's spec that can be taken up now."""
    before = internal.in_force or wanted
    if before["duration"] == wanted["duration"]:
        internal = with_template(internal, present, pods)
    else:
        # Workers keep the length that they started with. Those of an earlier revision checkpoint and leave.
        revision = internal.revision + 1
        internal = replace(internal, template=present, revision=revision, duration_revision=revision)

    waiting = set(() if internal.template == present else _WITH_THE_TEMPLATE)
    # An agent can be told of another limit, but not that there is none.
    if (spec.recreates or spec.batch.max_micro_size is None) and any(pod.live for pod in pods):
        waiting.add("batch.maxMicroSize")
    in_force = {path: digest for path, digest in wanted.items() if path not in waiting}
    in_force |= {path: digest for path, digest in before.items() if path in waiting}
    return replace(internal, in_force=in_force, attempt=spec.attempt or 1)


def pending_edits(internal: InternalStatus, wanted: Digests) -> list[str]:
    return [path for path in (*_AT_ONCE, *_WITH_THE_TEMPLATE) if internal.in_force.get(path) != wanted.get(path)]


def accepted_duration(seen: Observation, *, succeeded: bool) -> DurationSpec:
    """Workers may refuse a longer run, so the job's duration counts only once those that were told of it train."""
    group = seen.group
    told = [
        one for name, one in group.on_roster.items() if group.pods[name].revision >= seen.internal.duration_revision
    ]
    if any(succeeded or (member.report and member.report.progress) for member in told):
        return group.spec.duration
    return seen.status.accepted_duration or group.spec.duration
