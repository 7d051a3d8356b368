"""Which of a job's ended pods spend its retries, and which nodes it keeps off. Pure."""

import math
from dataclasses import replace

from steadystep.contract.messages import Exit
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.coordination.roster import Member
from steadystep_operator.kube.objects.jobs import InternalStatus, Setback
from steadystep_operator.kube.objects.nodes import StoredNode
from steadystep_operator.kube.objects.pods import WorkerPod
from steadystep_operator.kube.policy.joiners import is_spared
from steadystep_operator.kube.policy.observation import PodGroup
from steadystep_operator.kube.policy.placement.waits import given_up_at
from steadystep_operator.kube.policy.strategies import strategy_of

SETBACK_SECONDS = 60  # longer than Kubernetes takes to call a dead node NotReady
_MOST_DOUBLINGS = 6  # of that, for each further pod that fails to run there
_NODES_REMEMBERED = 100


def with_failures(internal: InternalStatus, group: PodGroup, step: int, now: float) -> InternalStatus:
    """Account for each pod that has ended since the last reconcile, once, the earliest first."""
    ended = [name for name in internal.ended if name in group.pods]
    blamed = [name for name in internal.blamed if name in group.pods]
    failures, out_of_memory = internal.failures, internal.out_of_memory
    for pod in sorted(group.pods.values(), key=lambda pod: (_end_time(pod, now), pod.name)):
        member, fault = group.members[pod.name], None
        if pod.name not in ended and (pod.termination or member.exit):
            ended.append(pod.name)
            if fault := _fault(group, pod, step):
                blamed.append(pod.name)
        # An agent can report a kill, and its pod be removed, before the kubelet says that memory was the cause.
        if lacked_memory := bool(pod.name in blamed and pod.termination and pod.termination.out_of_memory):
            blamed.remove(pod.name)
            message = f"pod {pod.name} ran out of memory (OOMKilled); raise the trainer container's memory limit"
            fault = Exit(code=1, message=message)
            # Unlike other kills this one is the job's own doing, so it counts even in an incident that was let off.
            failures = replace(failures, time=0) if failures.retry_at <= failures.time else failures
        if fault:
            started, before = (pod.termination and pod.termination.started) or pod.created, failures
            reached = member.report.progress.step if member.report and member.report.progress else step
            failures = before.after(fault, started=started, ended=_end_time(pod, now), step=reached)
            out_of_memory = lacked_memory if failures.count > before.count else out_of_memory
    return replace(
        _with_setbacks(internal, group, now),
        failures=failures,
        out_of_memory=out_of_memory,
        ended=tuple(ended),
        blamed=tuple(blamed),
    )


def is_misplaced(pod: WorkerPod, node: StoredNode | None, setback: Setback | None, now: float) -> bool:
    """A node that has died looks ready for most of a minute, and may have been given this pod meanwhile."""
    is_down = not (node and node.empty.ready) or (setback is not None and setback.reason == Reason.AGENT_SILENT)
    return is_down or now >= (given_up_at(pod) or math.inf)


def _fault(group: PodGroup, pod: WorkerPod, step: int) -> Exit | None:
    """The exit, if it is to be held against the job."""
    member = group.members[pod.name]
    if pod.disrupted or member.stopping or not member.wanted or pod.name in group.roster.leavers:
        return None
    if is_spared(group, pod):
        return None
    ending = pod.exit or member.exit
    if ending and ending.no_gpu and len(group.seated) >= group.spec.min_replicas:
        return None  # one bad node must not end a job that trains without it
    if ending and pod.termination and pod.termination.unprepared and not step and not _has_run(group):
        return ending.model_copy(update={"permanent": True})  # requirements that were never met: someone is waiting
    if ending and ending.code == 0 and strategy_of(group.spec).left_early(member):
        return Exit(code=1, message="the command ended before training had finished; does it call Run.train?")
    return ending


def _has_run(group: PodGroup) -> bool:
    """Under Recreate, which reports no step, each set of pods is a generation."""
    return group.spec.recreates and group.roster.number > 1


def _end_time(pod: WorkerPod, now: float) -> float:
    return (pod.termination and pod.termination.time) or now


def _with_setbacks(internal: InternalStatus, group: PodGroup, now: float) -> InternalStatus:
    """Keep the job off nodes on which a pod could not run, so that its replacement goes elsewhere."""
    setbacks = {node: setback for node, setback in internal.setbacks.items() if setback.until > now}
    proven = {group.pods[member.name].node for member in group.seated if member.holds_state} - setbacks.keys()
    failed = {node: names for node, names in internal.failed_to_run.items() if node not in proven}
    for name, pod in group.pods.items():
        if pod.node not in setbacks and (problem := _node_problem(pod, group.members[name], now)):
            earlier = [other for other in failed.get(pod.node, ()) if other != name][-_MOST_DOUBLINGS:]
            failed[pod.node], until = (*earlier, name), now + (SETBACK_SECONDS << len(earlier))
            message = f"pod {name} on node {pod.node}: {problem.message}"
            setbacks[pod.node] = Setback(reason=problem.reason, message=message, until=until)
    return replace(internal, setbacks=setbacks, failed_to_run=dict(list(failed.items())[-_NODES_REMEMBERED:]))


def _node_problem(pod: WorkerPod, member: Member, now: float) -> Problem | None:
    if (ending := pod.exit or member.exit) and ending.no_gpu:
        return Problem(Reason.NO_GPU, ending.message)
    if pod.termination:
        never_ran = not pod.exit and not pod.terminating
        return (pod.problem or Problem(Reason.POD_FAILED, "it ended without running")) if never_ran else None
    # Also while it is terminating: on a dead node it stays so.
    if member.lost and not member.exit:
        return Problem(Reason.AGENT_SILENT, "its agent does not answer; the node may be down, or the network closed")
    return pod.problem if pod.is_bound and now >= (given_up_at(pod) or math.inf) else None
