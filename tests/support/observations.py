"""Observations of a job, as the pure policies get them."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from steadystep.contract.messages import Exit, Report
from steadystep_operator.api.reasons import Problem
from steadystep_operator.api.status import JobStatus
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.coordination.agent_connection import Endpoint
from steadystep_operator.coordination.roster import Member, Roster
from steadystep_operator.kube.objects.jobs import InternalStatus
from steadystep_operator.kube.objects.pods import Termination, WorkerPod
from steadystep_operator.kube.objects.priorities import PriorityClass
from steadystep_operator.kube.policy.accounting import accounted
from steadystep_operator.kube.policy.decision import Decision
from steadystep_operator.kube.policy.observation import Observation, PodGroup
from steadystep_operator.kube.policy.strategies import strategy_of
from support.documents import job_document

NOW = 1e9
UP = Endpoint("127.0.0.1", "token")


def pod(serial: int, node: str = "a", **fields: Any) -> WorkerPod:
    """Named p0, p1, ... It runs, unless the fields say otherwise."""
    return WorkerPod(f"p{serial}", f"uid-{serial}", "1234", node, serial, **{"endpoint": UP, **fields})


def ended(serial: int, code: int, time: float = NOW, *, out_of_memory: bool = False, **fields: Any) -> WorkerPod:
    termination = Termination(Exit(code=code, message=f"p{serial} ended"), time=time, out_of_memory=out_of_memory)
    return pod(serial, endpoint=None, termination=termination, holds_room=False, **fields)


def training(**fields: Any) -> Report:
    return Report(**{"phase": "training", "generation": 1, "holds_state": True, **fields})


def roster_of(size: int, **fields: Any) -> Roster:
    members = tuple(f"p{serial}" for serial in range(size))
    return replace(Roster(1, members, size=size, max_micro_batch_size=16), **fields)


def observe(
    *pods: WorkerPod,
    reports: Mapping[str, Report | None] | None = None,
    silent: Collection[str] = (),
    status: JobStatus | None = None,
    internal: InternalStatus | None = None,
    obstacle: Problem | None = None,
    now: float = NOW,
    generation: int = 1,
    **spec: Any,
) -> Observation:
    """Unless told otherwise, the job wants these pods and no more, and they all train in generation 1."""
    document = job_document(**{"replicas": max(1, len(pods)), **spec})
    job = TrainingJob.model_validate({**document, "metadata": {"name": "lm", "uid": "1234", "generation": generation}})
    internal = internal or InternalStatus(roster=roster_of(len(pods)) if pods else Roster(), next_serial=len(pods))
    status, roster = status or JobStatus(), internal.roster

    def member(one: WorkerPod) -> Member:
        report, lost = (reports or {}).get(one.name, training()), one.termination is not None or one.name in silent
        return Member(one.name, report, not one.terminating, lost, has_seat=one.name in roster.members)

    members = strategy_of(job.spec).members(
        list(pods), internal, set(), lambda: {one.name: member(one) for one in pods}
    )
    group = PodGroup(job.spec, roster, {one.name: one for one in pods}, members)
    return accounted(Observation(job, 0, status, internal, group, PriorityClass(), obstacle, now))


def saved(decision: Decision) -> dict[str, Any]:
    """What the next `observe` starts from, once the decision's status has been written and read back."""
    status = JobStatus.read(decision.status.saved())
    return {"status": status, "internal": InternalStatus.read(status.internal)}


def conditions(status: JobStatus) -> dict[str, tuple[str, str]]:
    return {one.type: (one.status, one.reason) for one in status.conditions}
