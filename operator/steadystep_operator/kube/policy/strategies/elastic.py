"""InPlace and Relaunch: each pod has an agent, and pods join and leave while the others stay."""

import secrets
from collections import Counter
from dataclasses import replace

from steadystep.contract import env
from steadystep.contract.expansion import escape
from steadystep.contract.messages import Cause
from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.api.model import Json
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.coordination.membership import Members, has_succeeded, next_roster, removable
from steadystep_operator.coordination.roster import Member, Target
from steadystep_operator.kube.manifests.pods import Launch, pod_env, pod_manifest, pod_name, pod_settings
from steadystep_operator.kube.objects.jobs import Event, InternalStatus, ResolvedTemplate
from steadystep_operator.kube.objects.pods import AGENT_PROGRAM, WorkerPod
from steadystep_operator.kube.policy.observation import Observation, PodGroup, with_waiting
from steadystep_operator.kube.policy.strategies.base import Ask, Regrouping, Strategy


class Elastic(Strategy):
    reports_progress = True

    def prepare(self, trainer: Json) -> None:
        # The agent fills in $(VAR) itself, so the kubelet must leave it alone.
        trainer["command"] = [AGENT_PROGRAM, "--", *map(escape, [*trainer["command"], *trainer.pop("args")])]
        ports = trainer.setdefault("ports", [])
        if all(port.get("containerPort") != env.AGENT_PORT for port in ports):
            ports.append({"name": "steadystep", "containerPort": env.AGENT_PORT})

    def pod(self, job: TrainingJob, template: ResolvedTemplate, revision: int, launch: Launch) -> Json:
        settings = pod_settings(job, template, job.spec.experiment(), template.product_limits.get(launch.product or ""))
        plumbing = {
            env.TOKEN: secrets.token_hex(32),
            env.MEMBER: pod_name(job, launch.serial),
            env.NODE_RANK: str(launch.node_rank),
            env.REPORT_FILE: str(template.spec["containers"][template.trainer]["terminationMessagePath"]),
        }
        host = {"name": env.HOST, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
        return pod_manifest(
            job, template, revision, launch, [*pod_env(job, template, launch, settings, plumbing), host]
        )

    def members(self, pods: list[WorkerPod], internal: InternalStatus, misplaced: set[str], ask: Ask) -> Members:
        return ask()

    def left_early(self, member: Member) -> bool:
        return not member.in_phase("finished", "left")

    def success(self, group: PodGroup, step: int) -> str | None:
        return f"training finished at step {step}" if has_succeeded(group.members) else None

    def regroup(self, seen: Observation, grant: Grant) -> Regrouping:
        released, target = _released(seen.group, grant)
        group = replace(released, roster=next_roster(released.roster, released.members, target) or released.roster)
        removals = _removals(group, target.size)
        # A leaver that is still finishing its step counts: there are never more pods than were asked for.
        missing = group.wanted - sum(pod.live and pod not in removals for pod in group.pods.values())
        spares = grant.spares if len(group.held) == len(group.roster.members) or group.outgoing else ()
        nodes = (*grant.additions[: max(0, missing)], *spares) if seen.now >= seen.internal.failures.retry_at else ()
        serial = max([seen.internal.next_serial, *(pod.serial + 1 for pod in group.pods.values())])
        places = enumerate(nodes, start=len(group.held))
        launches = tuple(
            Launch(serial + at, node, max(grant.size, rank + 1), rank) for at, (rank, node) in enumerate(places)
        )
        moving = [pod for pod in group.kept if pod.name in group.draining]
        events = tuple(
            Event("Moving", f"node {pod.node} is being drained, so pod {pod.name} goes once its replacement trains")
            for pod in moving[: len(spares) if nodes else 0]
        )
        internal = replace(with_waiting(seen, released, grant), next_serial=serial)
        return Regrouping(group, internal, removals, launches, events=events)


def _released(group: PodGroup, grant: Grant) -> tuple[PodGroup, Target]:
    """Mark the members that the grant takes away, so that they leave in good order."""
    left, released = Counter(() if group.finished else grant.releases), set()
    for pod in reversed(group.kept):
        if left[pod.node]:
            left[pod.node] -= 1
            released.add(pod.name)
    outgoing = [pod.name for pod in group.outgoing]
    trained = sum(member.willing and member.holds_state for member in group.seated) if group.settled else 0
    moved = outgoing if grant.size < len(group.kept) else outgoing[: max(0, trained - group.wanted)]
    released.update(moved)

    # A joiner that has a seat may still be turned away.
    willing = [member for member in group.seated if member.willing]
    holders = [member.name for member in willing if member.holds_state] or [member.name for member in willing]
    size = grant.size + len(outgoing) - len(moved)
    if holders and not group.pausable and released.issuperset(holders):
        # The run would go with them, so one stays until a joiner has its state.
        released.remove(holders[0])
        size += 1
    cause: Cause | None = None
    if not released.isdisjoint(group.roster.members):
        cause = grant.cause or ("scale" if all(member.wanted for member in group.seated) else None)
    if outgoing and not grant.cause and (not moved or group.roster.cause == "move"):
        cause = "move"
    members = {name: replace(one, wanted=False) if name in released else one for name, one in group.members.items()}
    if not group.evicted.isdisjoint(group.roster.members):
        cause = "preemption"
    target = Target(size, group.spec.min_replicas, group.spec.batch.max_micro_size, cause=cause)
    return replace(group, members=members), target


def _removals(group: PodGroup, keep: int) -> tuple[WorkerPod, ...]:
    names = removable(group.roster, group.members, keep)
    return tuple(pod for name, pod in group.pods.items() if name in names and not pod.terminating)
