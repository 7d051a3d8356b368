"""Takes what a job's pods have done since the last reconcile into what is remembered of the job. Pure."""

from dataclasses import replace

from steadystep.contract.messages import MAX_OUTPUT
from steadystep_operator.kube.objects.jobs import InternalStatus, LastOutput
from steadystep_operator.kube.policy.failure_policy import with_failures
from steadystep_operator.kube.policy.faulty_nodes import with_outvoted
from steadystep_operator.kube.policy.joiners import next_turned_away, size_limit
from steadystep_operator.kube.policy.observation import Observation, PodGroup
from steadystep_operator.kube.policy.placement.drains import draining_since
from steadystep_operator.kube.policy.placement.refusals import with_refusals

_LAST_PODS = 4  # whose last lines are kept: they are in every write of the status


def accounted(seen: Observation) -> Observation:
    """Comes before the job's demand, so that the allocator never grants a pod that would be turned away."""
    turned_away = next_turned_away(seen)
    internal = with_failures(seen.internal, seen.group, seen.status.step or 0, seen.now)
    last_output = _last_output(seen.internal, seen.group, seen.now)
    internal = replace(with_outvoted(internal, seen.group), turned_away=turned_away, last_output=last_output)
    internal = replace(with_refusals(internal, seen), draining_since=draining_since(seen))
    return replace(seen, internal=internal, group=replace(seen.group, limit=size_limit(turned_away, seen)))


def _last_output(internal: InternalStatus, group: PodGroup, now: float) -> tuple[LastOutput, ...]:
    """With the pods that `internal` has yet to account for. Of many that end together, the first says the most."""
    fresh = []
    for name, pod in group.pods.items():
        if name not in internal.ended and (ending := group.members[name].exit or pod.exit):
            # An agent of 0.1.0 has only its message, in which standard error follows a line of its own.
            text = ending.message.partition("\n")[2] if ending.output is None else ending.output
            time = (pod.termination and pod.termination.time) or now
            fresh += [LastOutput(pod=name, time=time, text=_last_lines(text))] if text else []
    fresh.sort(key=lambda one: one.time)
    return (*internal.last_output, *fresh[:_LAST_PODS])[-_LAST_PODS:]


def _last_lines(text: str) -> str:
    end = text[-MAX_OUTPUT:]
    return end if end == text else end.partition("\n")[2] or end
