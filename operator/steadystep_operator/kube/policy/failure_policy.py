"""Which of a job's ended pods spend its retries. Pure."""

from dataclasses import replace

from steadystep.contract.messages import Exit
from steadystep_operator.kube.objects.jobs import InternalStatus
from steadystep_operator.kube.objects.pods import WorkerPod
from steadystep_operator.kube.policy.observation import Observation, reported_exit


def with_endings(seen: Observation) -> Observation:
    """Account for each pod that has ended since the last pass, once, the earliest first."""
    internal = seen.internal
    ended = [name for name in internal.ended if name in seen.pods]
    blamed = [name for name in internal.blamed if name in seen.pods]
    for pod in sorted(seen.pods.values(), key=lambda pod: (_end_time(pod, seen.now), pod.name)):
        fault = None
        if pod.name not in ended and (pod.termination or reported_exit(seen.members[pod.name])):
            ended.append(pod.name)
            if fault := _fault(seen, pod):
                blamed.append(pod.name)
        # An agent can report a kill, and its pod be removed, before the kubelet says that memory was the cause.
        if pod.name in blamed and pod.termination and pod.termination.out_of_memory:
            blamed.remove(pod.name)
            internal = _after_running_out_of_memory(seen, internal, pod)
        elif fault:
            internal = _after(seen, internal, pod, fault, out_of_memory=False)
    return replace(seen, internal=internal.model_copy(update={"ended": tuple(ended), "blamed": tuple(blamed)}))


def _fault(seen: Observation, pod: WorkerPod) -> Exit | None:
    """The ending, if it is to be held against the job."""
    member = seen.members[pod.name]
    if pod.disrupted or member.stopping or not member.wanted or pod.name in seen.internal.roster.leavers:
        return None
    ending = (pod.termination and pod.termination.exit) or reported_exit(member)
    if ending and ending.code == 0 and not member.in_phase("finished", "left") and not seen.job.spec.recreates:
        return Exit(code=1, message="the command ended before training had finished; does it call Run.train?")
    return ending


def _after_running_out_of_memory(seen: Observation, internal: InternalStatus, pod: WorkerPod) -> InternalStatus:
    """Unlike other kills this one is the job's own doing, so it counts even in an incident that was let off."""
    failures = internal.failures
    if failures.retry_at <= failures.time:
        internal = internal.model_copy(update={"failures": failures.model_copy(update={"time": 0})})
    message = f"pod {pod.name} ran out of memory (OOMKilled); raise the trainer container's memory limit"
    return _after(seen, internal, pod, Exit(code=1, message=message), out_of_memory=True)


def _after(
    seen: Observation, internal: InternalStatus, pod: WorkerPod, fault: Exit, *, out_of_memory: bool
) -> InternalStatus:
    report = seen.members[pod.name].report
    failures = internal.failures.after(
        fault,
        started=(pod.termination and pod.termination.started) or pod.created,
        ended=_end_time(pod, seen.now),
        step=report.progress.step if report and report.progress else seen.status.step or 0,
    )
    cause = out_of_memory if failures.count > internal.failures.count else internal.out_of_memory
    return internal.model_copy(update={"failures": failures, "out_of_memory": cause})


def _end_time(pod: WorkerPod, now: float) -> float:
    return (pod.termination and pod.termination.time) or now
