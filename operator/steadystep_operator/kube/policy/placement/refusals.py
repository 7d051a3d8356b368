"""Learns from the scheduler where a job's pods cannot go, and asks it before another job gives way. Pure."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from steadystep_operator.kube.objects.jobs import InternalStatus, Proof, Refusals
from steadystep_operator.kube.objects.pods import Probe, WorkerPod
from steadystep_operator.kube.objects.resources import depends_on_other_pods
from steadystep_operator.kube.policy.observation import Observation
from steadystep_operator.kube.policy.placement.waits import given_up_at, is_short_of_room

# The first and the longest wait before refused nodes are tried again. It doubles with each try.
_AFTER_A_CHANGE = 10, 600
_WITHOUT_A_CHANGE = 300, 3600
_PROOF_SECONDS = 600


def has_other_rules(seen: Observation) -> bool:
    """Whether the scheduler may go by something that the allocator does not know."""
    around = seen.surroundings
    spec = around.admitted or (around.template.spec if around.template else {})
    return bool(
        seen.internal.refusals
        or around.is_repelled
        or depends_on_other_pods(spec)
        or spec.get("resourceClaims")
        or spec.get("schedulingGates")
        or spec.get("schedulerName", WorkerPod.scheduler) != WorkerPod.scheduler
        or any("ephemeral" in volume for volume in spec.get("volumes", ()))
        or any(claim.is_for_one_pod or not claim.is_known for claim in around.volumes)
    )


def with_refusals(internal: InternalStatus, seen: Observation) -> InternalStatus:
    before, proof, generation = internal.refusals, internal.proof, seen.job.metadata.generation
    bound = Counter(pod.node for pod in seen.group.pods.values() if pod.live and pod.is_bound)
    if proof and (seen.now >= proof.until or bound >= Counter(proof.pods)):
        proof = None
    if before and before.job_generation != generation:
        before = before.model_copy(update={"caps": {}, "tries": 0, "job_generation": generation})
    elif before and not proof and seen.now >= retry_at(before, seen):
        before = before.model_copy(update={"caps": {}})

    caps, message = dict(before.caps) if before else {}, ""
    for pod in seen.group.pods.values():
        if not pod.is_bound and pod.problem and (due := given_up_at(pod)) and seen.now >= due:
            caps |= {node: min(bound[node], caps.get(node, bound[node])) for node in pod.offered}
            message = pod.problem.message
    probed = bound + _accepted(seen.surroundings.probes)
    for probe in seen.surroundings.probes:
        if probe.refusal and not _is_accepted(probe):
            caps[probe.node], message = min(probed[probe.node], caps.get(probe.node, probed[probe.node])), probe.refusal
    if caps != (before.caps if before else {}):
        tries = (before.tries if before else 0) + (not (before and before.caps))
        found = Refusals(caps=caps, message=message[:1000], time=seen.now, tries=tries, job_generation=generation)
        return replace(internal, refusals=found, proof=None)
    is_whole = not message and bound.total() >= seen.group.wanted + len(seen.group.draining)
    return replace(internal, refusals=None if is_whole else before, proof=proof)


def retry_at(refusals: Refusals, seen: Observation) -> float:
    first, longest = _AFTER_A_CHANGE if seen.surroundings.changed_at > refusals.time else _WITHOUT_A_CHANGE
    return refusals.time + min(first << min(max(0, refusals.tries - 1), 16), longest)


def probing(seen: Observation, nodes: Sequence[str]) -> tuple[Proof | None, tuple[str, ...]]:
    """The proof that the job's pods can go on these nodes, or else the node of each probe that it should have now."""
    wanted, accepted = Counter(nodes), _accepted(seen.surroundings.probes)
    if nodes and (accepted >= wanted or not seen.surroundings.can_probe):
        pods = wanted + Counter(pod.node for pod in seen.group.kept)
        return Proof(pods=dict(pods), until=seen.now + _PROOF_SECONDS), ()
    # One more at a time on each node, which may take only one.
    return seen.internal.proof, tuple((wanted & (accepted + Counter(set(wanted)))).elements())


def _accepted(probes: Sequence[Probe]) -> Counter[str]:
    return Counter(probe.node for probe in probes if _is_accepted(probe))


def _is_accepted(probe: Probe) -> bool:
    """On a node that is too full even for a probe, the scheduler looks no further. Making room is what mends that."""
    return probe.is_bound or is_short_of_room(probe.refusal or "")
