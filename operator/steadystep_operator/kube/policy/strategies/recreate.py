"""Recreate: a job's pods have no agents, start together, and are replaced together."""

from dataclasses import replace

from steadystep.contract import env
from steadystep.contract.batch import exact_sizes
from steadystep.contract.messages import Cause, Exit, Report
from steadystep_operator.allocation.snapshot import Grant
from steadystep_operator.api.model import Json, timestamp
from steadystep_operator.api.names import JOB_LABEL
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.api.spec import TrainingJobSpec
from steadystep_operator.api.status import ResizeRecord
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.coordination.failures import was_killed
from steadystep_operator.coordination.membership import Members
from steadystep_operator.coordination.roster import Member, Roster
from steadystep_operator.kube.manifests.names import owned_metadata, unique_name
from steadystep_operator.kube.manifests.pods import Launch, pod_env, pod_manifest, pod_name, pod_settings
from steadystep_operator.kube.objects.jobs import Event, InternalStatus, Recreation, ResolvedTemplate
from steadystep_operator.kube.objects.pods import WorkerPod
from steadystep_operator.kube.policy.observation import Observation, PodGroup, with_waiting
from steadystep_operator.kube.policy.strategies.base import Ask, Regrouping, Strategy

_UNTOLD_SECONDS, _PEER_SECONDS, _FIRST_POD_SECONDS = 15, 300, 3600
_OUTPUT_LOST = Event(
    Reason.RESTARTED_FROM_ZERO,
    "the pods are being replaced, and without spec.checkpoint.claimName their output goes with them: "
    "the script starts over, unless it saves elsewhere",
    warning=True,
)


class Recreate(Strategy):
    reports_progress = False

    def pod(self, job: TrainingJob, template: ResolvedTemplate, revision: int, launch: Launch) -> Json:
        spec, rank, limits = job.spec, launch.node_rank, template.product_limits.values()
        # All workers take the same micro-batches, on whatever device.
        limit = min(filter(None, [*limits, spec.batch.max_micro_size])) if limits else None
        first = f"{pod_name(job, launch.serial - rank)}.{_service_name(job)}"
        plumbing = env.torchrun_env(launch.replicas, spec.workers_per_replica, rank, first, env.TORCHRUN_PORT)
        variables = pod_env(job, template, launch, pod_settings(job, template, spec.experiment(limit), limit), plumbing)
        pod = pod_manifest(job, template, revision, launch, variables)
        pod["spec"] |= {"hostname": pod_name(job, launch.serial), "subdomain": _service_name(job)}
        return pod

    def services(self, job: TrainingJob) -> list[Json]:
        """One that gives the first pod a name that the others can be told before it has an address."""
        spec = {"clusterIP": "None", "selector": {JOB_LABEL: job.metadata.name}, "publishNotReadyAddresses": True}
        metadata = owned_metadata(job, _service_name(job))
        return [{"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}]

    def members(self, pods: list[WorkerPod], internal: InternalStatus, misplaced: set[str], ask: Ask) -> Members:
        """What agents would have reported, as far as the kubelets tell it."""
        roster = internal.roster
        seated = [pod for pod in pods if pod.name in roster.members]
        # When one is taken away the others fail too, and that is no fault of theirs.
        unfit = misplaced | {pod.name for pod in seated if pod.live and pod.revision != internal.revision}
        is_whole = set(roster.members) == {pod.name for pod in seated if not (pod.terminating or pod.disrupted)} - unfit
        killed = {pod.name for pod in seated if pod.exit and was_killed(pod.exit)}
        answerable = (killed or set(roster.members)) if is_whole else set()

        def member(pod: WorkerPod) -> Member:
            has_run = pod.endpoint or pod.termination
            report = Report(phase="training" if has_run else "starting", generation=roster.number)
            # One that is done keeps its seat until all are.
            is_lost = pod.termination is not None and not (pod.name in roster.members and _is_done(pod))
            return Member(pod.name, report, wanted=pod.name in answerable, lost=is_lost)

        return {pod.name: member(pod) for pod in pods}

    def sizes(self, spec: TrainingJobSpec, most: int) -> frozenset[int]:
        return frozenset(exact_sizes(spec.batch.global_size, spec.workers_per_replica, most))

    def success(self, group: PodGroup, step: int) -> str | None:
        done = [name in group.pods and _is_done(group.pods[name]) for name in group.roster.members]
        return "every pod exited with 0" if done and all(done) else None

    def deadlines(self, seen: Observation) -> list[float]:
        """For telling of pods that go on after a peer is done, and for giving them up."""
        pods = [pod for name in seen.group.roster.members if (pod := seen.group.pods.get(name))]
        done = [pod.termination.time or pod.created for pod in pods if pod.termination and _is_done(pod)]
        if not 0 < len(done) < len(pods):
            return []
        # The first pod often has more to do than the others, such as an evaluation.
        longest = seen.job.spec.step_timeout_seconds or (_PEER_SECONDS if _is_done(pods[0]) else _FIRST_POD_SECONDS)
        return [min(done) + min(_UNTOLD_SECONDS, longest), min(done) + longest]

    def problem(self, seen: Observation) -> Problem | None:
        if not (deadlines := self.deadlines(seen)) or seen.now < deadlines[0]:
            return None
        names = ", ".join(name for name, pod in seen.group.pods.items() if pod.live)
        message = f"a pod has exited with 0, but {names} has not; the limit for that is {timestamp(deadlines[1])}"
        return Problem(Reason.PEERS_NOT_DONE, message)

    def regroup(self, seen: Observation, grant: Grant) -> Regrouping:
        internal = with_waiting(seen, seen.group, grant)
        if (problem := self.problem(seen)) and seen.now >= self.deadlines(seen)[1]:
            failures = internal.failures.after(Exit(code=1, message=problem.message), started=0, ended=seen.now, step=0)
            return _stop(seen, replace(internal, failures=failures), "failure")
        if not seen.group.roster.members:
            return _start(seen, internal, grant)
        cause = _cause_to_stop(seen.group, grant, internal.duration_revision)
        return _stop(seen, internal, cause) if cause else _carry_on(seen, internal)


def _start(seen: Observation, internal: InternalStatus, grant: Grant) -> Regrouping:
    group, strays = seen.group, _strays(seen.group)
    if not group.wanted:
        return Regrouping(group, replace(internal, recreation=None), strays)
    # Never two groups at once: both would write to the output folder.
    may_still_run = any(not pod.termination and pod.will_free(seen.now) for pod in group.pods.values())
    if may_still_run or not 0 < grant.size == len(grant.additions) or seen.now < internal.failures.retry_at:
        return Regrouping(group, internal, strays)
    first, cause = internal.next_serial, internal.recreation.cause if internal.recreation else "start"
    launches = tuple(Launch(first + rank, node, grant.size, rank) for rank, node in enumerate(grant.additions))
    names = tuple(pod_name(seen.job, launch.serial) for launch in launches)
    group = replace(group, roster=Roster(group.roster.number + 1, names, size=group.wanted, cause=cause))
    return Regrouping(group, replace(internal, next_serial=first + grant.size), _strays(group), launches)


def _stop(seen: Observation, internal: InternalStatus, cause: Cause) -> Regrouping:
    members = {name: replace(member, wanted=False) for name, member in seen.group.members.items()}
    group = replace(seen.group, roster=replace(seen.group.roster, members=()), members=members)
    if internal.recreation or not seen.status.replicas:
        return Regrouping(group, internal, _strays(group))
    ran = Recreation(cause=cause, replicas=seen.status.replicas, since=seen.now)
    events = () if group.spec.checkpoint.claim_name else (_OUTPUT_LOST,)
    return Regrouping(group, replace(internal, recreation=ran), _strays(group), events=events)


def _carry_on(seen: Observation, internal: InternalStatus) -> Regrouping:
    group, before = seen.group, internal.recreation
    if before is None or not group.settled:
        return Regrouping(group, internal, _strays(group))
    resize = ResizeRecord(
        generation=group.roster.number,
        cause=before.cause,
        from_world_size=before.replicas * group.spec.workers_per_replica,
        to_world_size=len(group.roster.members) * group.spec.workers_per_replica,
        pause_seconds=round(seen.now - before.since, 1),
        time=timestamp(seen.now),
    )
    return Regrouping(group, replace(internal, recreation=None), _strays(group), resizes=(resize,))


def _cause_to_stop(group: PodGroup, grant: Grant, duration_revision: int) -> Cause | None:
    names, seated = group.roster.members, group.seated
    if any(group.pods[member.name].revision < duration_revision for member in seated):
        return "reconfigure"
    if not group.evicted.isdisjoint(names):
        return "preemption"
    if len(seated) < len(names) or not all(member.wanted for member in seated):
        return "drain" if any(_was_taken_away(group.pods.get(name)) for name in names) else "failure"
    if group.wanted and any(_is_done(group.pods[name]) for name in names):
        return None  # it is about to finish
    if grant.releases:
        return grant.cause or "scale"
    # It grows only into room that is free now, so that it does not stand still waiting for it.
    return "scale" if len(names) < grant.size == len(names) + len(grant.additions) else None


def _strays(group: PodGroup) -> tuple[WorkerPod, ...]:
    return tuple(pod for name, pod in group.pods.items() if name not in group.roster.members and not pod.terminating)


def _is_done(pod: WorkerPod) -> bool:
    """A script that is told to stop may well exit with 0."""
    return pod.exit is not None and pod.exit.code == 0 and not pod.terminating and not pod.disrupted


def _was_taken_away(pod: WorkerPod | None) -> bool:
    """The same whether it is first seen stopping, ended or gone. Only a deletion makes a pod go."""
    return pod is None or (not pod.lost_with_node and (pod.terminating or pod.disrupted))


def _service_name(job: TrainingJob) -> str:
    return f"tj-{unique_name(job)}"  # it must begin with a letter
