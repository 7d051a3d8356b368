"""What the operator keeps of a pod: the room that it takes and, for a job's worker, how it fares."""

import contextlib
from dataclasses import dataclass

from steadystep.contract import env
from steadystep.contract.messages import MAX_TEXT, Exit, Report
from steadystep_operator.allocation.snapshot import Resources
from steadystep_operator.api.model import Json, unix_time
from steadystep_operator.api.names import CODE_CONTAINER, GROUP, JOB_LABEL, KIND
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.coordination.agent_connection import Endpoint
from steadystep_operator.kube.objects.devices import as_resources
from steadystep_operator.kube.objects.quotas import Footprint, pod_footprint
from steadystep_operator.kube.objects.resources import affinity_terms, host_ports, pod_affinity_terms, pod_needs
from steadystep_operator.kube.objects.volumes import claim_names

AGENT_PROGRAM = "steadystep-agent"
SERIAL = f"{GROUP}/serial"  # annotation: counts a job's pods from 0
REVISION = f"{GROUP}/revision"  # annotation: of the template that the pod was made from
OUTPUT = f"{GROUP}/output"  # annotation: the claim and the path that the pod writes to
PLACEHOLDER = f"{GROUP}/placeholder"  # label: the job whose missing replica the pod stands for
PROBE = f"{GROUP}/probe"  # label: the job for which the pod asks the scheduler about a node
DEVICE_COUNTS = f"{GROUP}/devices"  # annotation: what the pod's resource claims ask for, as CLASS=COUNT,...
MEMBER = f"{GROUP}/member"  # label: its serial, for a disruption budget's selector
ADMISSION = f"{GROUP}/admission"  # annotation: a digest of what Kueue's admission has added to the pod

# A pod is killed at its deletionTimestamp, and its last deletion moves that to the present. Neither means it is stuck.
_CLEAN_UP_SECONDS = 15
STARTING_SECONDS = 2  # for which a container may have no handler for signals, and has nothing to save
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")
_LOST_WITH_NODE = ("ContainerStatusUnknown", "Unknown")  # what a kubelet says of containers after a reboot


@dataclass(frozen=True)
class PodUsage:
    node: str
    needs: Resources


@dataclass(frozen=True)
class Termination:
    """How a pod's trainer ended, according to the kubelet."""

    exit: Exit | None  # None: no container is to blame
    report: Report | None = None  # the agent's last, and no more trustworthy than the pod
    started: float | None = None
    time: float | None = None
    out_of_memory: bool = False
    unprepared: bool = False  # its submitted code could not be unpacked, or its requirements installed


@dataclass(frozen=True)
class WorkerPod:
    """A pod that is one of a job's replicas."""

    name: str
    uid: str
    job_uid: str
    node: str
    serial: int = 0
    revision: int = 0
    output: str | None = None
    created: float = 0
    priority: int = 0
    holds_room: bool = True
    is_bound: bool = True  # until then, `node` is only the one that it is meant for
    endpoint: Endpoint | None = None  # once its container has been started
    termination: Termination | None = None
    lingering: bool = False  # the trainer has ended, but a sidecar keeps the pod alive
    deadline: float | None = None  # by which it should be gone, once it is deleted
    disrupted: bool = False  # evicted, preempted, stopped at its activeDeadlineSeconds or lost with its node
    lost_with_node: bool = False
    unschedulable_since: float | None = None
    problem: Problem | None = None
    offered: tuple[str, ...] = ()  # until it is bound: the nodes that the scheduler may choose from
    scheduler: str = "default-scheduler"
    is_nominated: bool = False  # the scheduler is making room for it
    creating_since: float | None = None  # it is bound, and none of its containers has started
    complaint: str = ""  # meanwhile, the newest warning about it
    admission: str = ""
    may_miss_signal: bool = False  # it was deleted as it started, and is given long to stop

    @property
    def terminating(self) -> bool:
        return self.deadline is not None

    @property
    def live(self) -> bool:
        return self.termination is None and not self.terminating

    @property
    def exit(self) -> Exit | None:
        return self.termination.exit if self.termination else None

    def will_free(self, now: float) -> bool:
        """Whether its going will free room. A pod that has outstayed its deadline may never go."""
        return self.holds_room and (self.deadline is None or self.deadline > now)


@dataclass(frozen=True)
class Placeholder:
    """A Pending pod that shows a node autoscaler a missing replica."""

    name: str
    uid: str
    job_uid: str
    is_marked: bool  # as unschedulable


@dataclass(frozen=True)
class Probe:
    """A pod that needs nothing, but has a job's rules: the scheduler binds it if the job's own pod could go there."""

    name: str
    uid: str
    job_uid: str
    node: str
    is_bound: bool
    refusal: str | None


@dataclass(frozen=True)
class Pod:
    namespace: str
    name: str
    uid: str
    usage: PodUsage | None
    footprint: Footprint | None
    deadline: float | None  # by which it should be gone, once it is deleted
    worker: WorkerPod | None
    placeholder: Placeholder | None
    probe: Probe | None = None
    volume_claims: tuple[str, ...] = ()
    repels: str | None = None  # the namespace whose pods its anti-affinity may keep away; "" for any
    labels: int = 0  # a hash, to tell that they have changed

    @property
    def job_uid(self) -> str | None:
        return own.job_uid if (own := self.worker or self.placeholder or self.probe) else None


def read_pod(body: Json) -> Pod:
    metadata, spec = body["metadata"], body["spec"]
    worker = _read_worker(body)
    node = worker.node if worker and not spec.get("schedulingGates") else spec.get("nodeName")
    devices = _devices(metadata) if worker else {}
    apart = pod_affinity_terms(spec, "podAntiAffinity") if node and not _has_ended(body) else ()
    is_wide = any(term.get("namespaces") or term.get("namespaceSelector") is not None for term in apart)
    return Pod(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=metadata["uid"],
        usage=PodUsage(node, {**pod_needs(spec), **host_ports(spec), **devices})
        if node and not _has_ended(body)
        else None,
        footprint=None if _has_ended(body) else pod_footprint(spec, devices=devices),
        deadline=_deadline(metadata),
        worker=worker,
        placeholder=None if node else _read_placeholder(body),
        probe=_read_probe(body),
        volume_claims=claim_names(spec),
        repels=None if not apart else "" if is_wide else metadata["namespace"],
        labels=hash(frozenset(metadata.get("labels", {}).items())),
    )


def _devices(metadata: Json) -> Resources:
    pairs = (one.partition("=") for one in metadata.get("annotations", {}).get(DEVICE_COUNTS, "").split(",") if one)
    return as_resources({name: _number(count) for name, _, count in pairs})


def _read_probe(body: Json) -> Probe | None:
    metadata, spec = body["metadata"], body["spec"]
    if (
        PROBE not in metadata.get("labels", {})
        or "deletionTimestamp" in metadata
        or not (owner := _owning_job(metadata))
    ):
        return None
    conditions = body.get("status", {}).get("conditions", ())
    refusal = next((_refusal(one) for one in conditions if one.get("reason") == "Unschedulable"), None)
    node = spec.get("nodeName")
    return Probe(
        metadata["name"], metadata["uid"], owner, node or _offered(spec)[-1], bool(node), None if node else refusal
    )


def _refusal(condition: Json) -> str:
    """The affinity that rules nodes out by name is the operator's, so the job's owner cannot loosen it."""
    message: str = condition.get("message", "")
    return message.replace("didn't satisfy plugin(s) [NodeAffinity]", "were not proposed for this pod")


def _deadline(metadata: Json) -> float | None:
    killed = unix_time(metadata.get("deletionTimestamp"))
    return None if killed is None else killed + _CLEAN_UP_SECONDS


def _has_ended(body: Json) -> bool:
    return body.get("status", {}).get("phase") in ("Succeeded", "Failed")


def _owning_job(metadata: Json) -> str | None:
    owners = metadata.get("ownerReferences", ())
    return next((one["uid"] for one in owners if one["kind"] == KIND and one.get("controller")), None)


def _read_placeholder(body: Json) -> Placeholder | None:
    metadata, owner = body["metadata"], _owning_job(body["metadata"])
    if owner is None or PLACEHOLDER not in metadata.get("labels", {}) or "deletionTimestamp" in metadata:
        return None
    is_marked = any(one.get("reason") == "Unschedulable" for one in body.get("status", {}).get("conditions", ()))
    return Placeholder(metadata["name"], metadata["uid"], owner, is_marked)


def _read_worker(body: Json) -> WorkerPod | None:
    metadata, spec, status = body["metadata"], body["spec"], body.get("status", {})
    owner = _owning_job(metadata)
    trainer = next((one for one in spec["containers"] if _variable(one, env.SETTINGS)), None)
    if owner is None or trainer is None or JOB_LABEL not in metadata.get("labels", {}):
        return None
    annotations = metadata.get("annotations", {})
    conditions = {one["type"]: one for one in status.get("conditions", ())}
    states = {one["name"]: one.get("state", {}) for one in status.get("containerStatuses", ())}
    state = states.get(trainer["name"], {})
    scheduled = conditions.get("PodScheduled", {})
    unschedulable = scheduled.get("reason") == "Unschedulable" and not spec.get("nodeName")
    created = unix_time(metadata["creationTimestamp"]) or 0
    lost_with_node = state.get("terminated", {}).get("reason") in _LOST_WITH_NODE
    is_up = "running" in state and "podIP" in status
    every = [
        one.get("state", {}) for kind in ("initContainerStatuses", "containerStatuses") for one in status.get(kind, ())
    ]
    is_creating = spec.get("nodeName") and not _has_ended(body) and all("waiting" in one for one in every)
    problem = Problem(Reason.UNSCHEDULABLE, _refusal(scheduled)) if unschedulable else _problem(status)
    if gates := ", ".join(one["name"] for one in spec.get("schedulingGates", ())):
        problem = Problem(Reason.SCHEDULING_GATED, f"it is held back by the scheduling gate {gates}")
    return WorkerPod(
        name=metadata["name"],
        uid=metadata["uid"],
        job_uid=owner,
        node=spec.get("nodeName") or _offered(spec)[-1],
        serial=_number(annotations.get(SERIAL, "")),
        revision=_number(annotations.get(REVISION, "")),
        output=annotations.get(OUTPUT),
        created=created,
        priority=spec.get("priority", 0),
        holds_room=not _has_ended(body),
        is_bound=bool(spec.get("nodeName")),
        endpoint=Endpoint(status["podIP"], _variable(trainer, env.TOKEN)) if is_up else None,
        termination=_termination(status, state),
        lingering="terminated" in state and any("terminated" not in other for other in states.values()),
        deadline=_deadline(metadata),
        disrupted=conditions.get("DisruptionTarget", {}).get("status") == "True"
        or status.get("reason") == "Evicted"
        or lost_with_node
        or _ran_out_of_time(spec, status, state),
        lost_with_node=lost_with_node,
        unschedulable_since=(unix_time(scheduled.get("lastTransitionTime")) or created) if unschedulable else None,
        problem=problem,
        offered=() if spec.get("nodeName") else _offered(spec),
        scheduler=spec.get("schedulerName", WorkerPod.scheduler),
        is_nominated=bool(status.get("nominatedNodeName")),
        creating_since=(unix_time(scheduled.get("lastTransitionTime")) or created) if is_creating else None,
        admission=annotations.get(ADMISSION, ""),
        may_miss_signal=_may_miss_signal(metadata, state),
    )


def _may_miss_signal(metadata: Json, state: Json) -> bool:
    """A container's first process ignores SIGTERM until it has a handler, and the kubelet sends only one."""
    grace, killed = metadata.get("deletionGracePeriodSeconds", 0), unix_time(metadata.get("deletionTimestamp"))
    if killed is None or grace <= STARTING_SECONDS or "terminated" in state:
        return False
    started = unix_time(state.get("running", {}).get("startedAt"))
    return "running" not in state or (started is not None and started >= killed - grace - STARTING_SECONDS)


def _ran_out_of_time(spec: Json, status: Json, trainer_state: Json) -> bool:
    """By the times, since the kubelet may tell of the trainer's end before it gives the pod's reason."""
    allowed, started = spec.get("activeDeadlineSeconds"), unix_time(status.get("startTime"))
    finished = unix_time(trainer_state.get("terminated", {}).get("finishedAt"))
    return bool(allowed and started and finished and finished >= started + allowed)


def _variable(container: Json, name: str) -> str:
    return next((str(one.get("value", "")) for one in container.get("env", ()) if one["name"] == name), "")


def _number(text: str) -> int:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 16 else 0


def _offered(spec: Json) -> tuple[str, ...]:
    """The one that the pod is meant for is last."""
    pins = (term["matchFields"][-1] for term in affinity_terms(spec) if term.get("matchFields"))
    return tuple(dict.fromkeys(str(pin["values"][0]) for pin in pins if pin["operator"] == "In")) or ("",)


def _problem(status: Json) -> Problem | None:
    if status.get("phase") == "Failed" and status.get("reason"):
        return Problem(status["reason"], status.get("message", ""))
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason") not in (None, *_ORDINARY_WAITS):
            return Problem(waiting["reason"], f"container {container['name']}: {waiting.get('message', '')}")
    return None


def _termination(status: Json, trainer_state: Json) -> Termination | None:
    if terminated := trainer_state.get("terminated"):
        report = None
        with contextlib.suppress(ValueError):
            report = Report.model_validate_json(terminated.get("message", ""))
        outcome = report.exit if report and report.exit else _exit("the trainer container", terminated)
        started, finished = unix_time(terminated.get("startedAt")), unix_time(terminated.get("finishedAt"))
        return Termination(
            outcome, report, started, finished, bool(outcome.code) and terminated.get("reason") == "OOMKilled"
        )
    if status.get("phase") not in ("Succeeded", "Failed"):
        return None
    # Nothing starts after the one that failed, and sidecars before it are stopped because of it.
    for container in reversed(status.get("initContainerStatuses", ())):
        terminated = container.get("state", {}).get("terminated", {})
        if terminated.get("exitCode"):
            outcome = _exit(f"init container {container['name']}", terminated)
            unprepared = container["name"] == CODE_CONTAINER and terminated["exitCode"] == 1
            return Termination(outcome, time=unix_time(terminated.get("finishedAt")), unprepared=unprepared)
    return Termination(None)


def _exit(container: str, terminated: Json) -> Exit:
    code, reason, detail = terminated["exitCode"], terminated.get("reason", "Error"), terminated.get("message", "")
    code = code if abs(code) <= 255 else 255
    if reason in ("StartError", "ContainerCannotRun") and AGENT_PROGRAM in detail:
        message = f"{AGENT_PROGRAM} could not be started: install steadystep in the image, on its PATH. {detail}"
        return Exit(code=code or 1, message=message[:MAX_TEXT], permanent=True)
    summary = f"{container} ended with code {code} ({reason})"
    message = f"{summary}: {detail[len(summary) + 2 - MAX_TEXT :]}" if detail else summary
    # For a container that fails and leaves no message, the kubelet takes the end of its log.
    return Exit(code=code, message=message, output=detail[-MAX_TEXT:] if reason in ("Error", "OOMKilled") else "")
