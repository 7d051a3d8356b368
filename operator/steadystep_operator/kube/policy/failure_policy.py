"""Which of a job's ended pods spend its retries. Pure."""

from dataclasses import replace

from steadystep.contract.messages import Exit
from steadystep_operator.kube.objects.jobs import Memory
from steadystep_operator.kube.objects.pods import Worker
from steadystep_operator.kube.policy.observation import Observation, reported_exit


def with_endings(seen: Observation) -> Observation:
    """Account for each pod that has ended since the last pass, once, the earliest first."""
    memory = seen.memory
    ended = [name for name in memory.ended if name in seen.pods]
    blamed = [name for name in memory.blamed if name in seen.pods]
    for pod in sorted(seen.pods.values(), key=lambda pod: (_end_time(pod, seen.now), pod.name)):
        fault = None
        if pod.name not in ended and (pod.ending or reported_exit(seen.members[pod.name])):
            ended.append(pod.name)
            if fault := _fault(seen, pod):
                blamed.append(pod.name)
        # An agent can report a kill, and its pod be removed, before the kubelet says that memory was the cause.
        if pod.name in blamed and pod.ending and pod.ending.out_of_memory:
            blamed.remove(pod.name)
            memory = _after_running_out_of_memory(seen, memory, pod)
        elif fault:
            memory = _after(seen, memory, pod, fault, out_of_memory=False)
    return replace(seen, memory=memory.model_copy(update={"ended": tuple(ended), "blamed": tuple(blamed)}))


def _fault(seen: Observation, pod: Worker) -> Exit | None:
    """The ending, if it is to be held against the job."""
    member = seen.members[pod.name]
    if pod.disrupted or member.stopping or not member.wanted or pod.name in seen.memory.roster.leavers:
        return None
    ending = (pod.ending and pod.ending.exit) or reported_exit(member)
    if ending and ending.code == 0 and not member.in_phase("finished", "left") and not seen.job.spec.recreates:
        return Exit(code=1, message="the command ended before training had finished; does it call Run.train?")
    return ending


def _after_running_out_of_memory(seen: Observation, memory: Memory, pod: Worker) -> Memory:
    """Unlike other kills this one is the job's own doing, so it counts even in an incident that was let off."""
    failures = memory.failures
    if failures.retry_at <= failures.time:
        memory = memory.model_copy(update={"failures": failures.model_copy(update={"time": 0})})
    message = f"pod {pod.name} ran out of memory (OOMKilled); raise the trainer container's memory limit"
    return _after(seen, memory, pod, Exit(code=1, message=message), out_of_memory=True)


def _after(seen: Observation, memory: Memory, pod: Worker, fault: Exit, *, out_of_memory: bool) -> Memory:
    report = seen.members[pod.name].report
    failures = memory.failures.after(
        fault,
        started=(pod.ending and pod.ending.started) or pod.created,
        ended=_end_time(pod, seen.now),
        step=report.progress.step if report and report.progress else seen.status.step or 0,
    )
    cause = out_of_memory if failures.count > memory.failures.count else memory.out_of_memory
    return memory.model_copy(update={"failures": failures, "out_of_memory": cause})


def _end_time(pod: Worker, now: float) -> float:
    return (pod.ending and pod.ending.time) or now
