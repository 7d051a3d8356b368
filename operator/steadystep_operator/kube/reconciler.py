"""One pass over one job: observe, decide, save, act."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from http import HTTPStatus

from steadystep_operator.allocation.snapshot import Policy
from steadystep_operator.api.status import JobStatus
from steadystep_operator.api.trainingjob import PLURAL, PRODUCT_LABEL, TrainingJob
from steadystep_operator.kube.autoscaling import keep_placeholders
from steadystep_operator.kube.cache import Cache
from steadystep_operator.kube.decision import Decision, decide, leftovers
from steadystep_operator.kube.demand import demand_of
from steadystep_operator.kube.followed import FollowedJob
from steadystep_operator.kube.gateway import ApiError, Gateway
from steadystep_operator.kube.jobs import JobRef, Memory, StoredJob
from steadystep_operator.kube.manifest import Launch, headless_service, network_policy, pod_manifest, pod_name
from steadystep_operator.kube.nodes import StoredNode
from steadystep_operator.kube.observation import Observation
from steadystep_operator.kube.observer import Observer
from steadystep_operator.kube.options import Options
from steadystep_operator.kube.placeholders import placeholder_manifests
from steadystep_operator.kube.placement import Allotment, Placement
from steadystep_operator.kube.pods import Pod, Worker
from steadystep_operator.kube.priorities import PriorityClass
from steadystep_operator.kube.problem import Event, Problem
from steadystep_operator.kube.progress import with_figures_of, without_progress
from steadystep_operator.kube.status import events_between, unreadable_status
from steadystep_operator.kube.storage import Claim, OutputLocks
from steadystep_operator.kube.workqueue import WorkQueue

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 2.0  # between status writes that only tell of progress
_SIDECAR_GRACE_SECONDS = 10
_SURVEY_BATCH = 20
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)


class Reconciler:
    def __init__(
        self, cache: Cache, gateway: Gateway, queue: WorkQueue, options: Options, clock: Callable[[], float] = time.time
    ) -> None:
        self._cache = cache
        self._gateway = gateway
        self._queue = queue
        self._options = options
        self._clock = clock
        self.placement = Placement(cache, Policy(options.gpu_resource, options.topology_keys), queue.add, clock)
        self._locks = OutputLocks(cache)
        self._followed: dict[str, FollowedJob] = {}
        cache.jobs.listeners.append(self._on_job)
        cache.pods.listeners.append(self._on_pod)
        cache.nodes.listeners.append(self._on_node)
        cache.priority_classes.listeners.append(self._on_priority_class)

    async def survey(self) -> None:
        """Hear every job's request before any is served, so that the order of the first passes decides nothing."""
        for number, first_seen in enumerate(sorted(self._cache.jobs.values(), key=lambda stored: stored.created)):
            if number % _SURVEY_BATCH == 0:
                await asyncio.sleep(0)  # the Lease is renewed, and agents are dialled, along the way
            stored = self._cache.jobs.get(first_seen.ref.uid)
            if stored and isinstance(stored.job, TrainingJob) and not stored.finished and not stored.deleting:
                try:
                    self._observe(stored, stored.job)
                except Exception:
                    log.exception("%s: cannot be observed", stored.ref)

    def statuses(self) -> Iterator[tuple[StoredJob, JobStatus]]:
        for uid, stored in self._cache.jobs.items():
            yield stored, self._followed[uid].status if uid in self._followed else stored.status

    def close(self) -> None:
        for uid in list(self._followed):
            self._forget(uid)
        self.placement.close()
        self._cache.jobs.listeners.remove(self._on_job)
        self._cache.pods.listeners.remove(self._on_pod)
        self._cache.nodes.listeners.remove(self._on_node)
        self._cache.priority_classes.listeners.remove(self._on_priority_class)

    async def reconcile(self, uid: str) -> None:
        await self._read_claim(uid)
        stored = self._cache.jobs.get(uid)
        if stored is None or stored.deleting:
            self._forget(uid)  # the garbage collector removes its pods
        elif stored.finished:
            self._forget(uid)
            await self._clear_away(stored)
        elif isinstance(stored.job, Problem):
            self._forget(uid)
            status = unreadable_status(stored, stored.job, self._clock())
            if status != stored.status and await self._save(stored, status):
                await self._post(stored.ref, events_between(stored.status, status))
        else:
            await self._advance(stored, stored.job)

    async def _clear_away(self, stored: StoredJob) -> None:
        uid = stored.ref.uid
        await self._remove(stored.ref, leftovers(self._cache.workers(uid), stored.memory))
        await keep_placeholders(self._cache, self._gateway, stored.ref, {}, self._clock())
        if stored.status.observed_generation != stored.generation:
            # `kubectl wait` does not believe the conditions of an earlier generation.
            await self._save(stored, stored.status.model_copy(update={"observed_generation": stored.generation}))
        elif stored.expiry is not None and stored.expiry > self._clock():
            self._queue.add_after(uid, stored.expiry - self._clock())
        elif stored.expiry is not None:
            await self._gateway.delete_job(stored)
            log.info("%s: deleted, as its ttlSecondsAfterFinished has passed", stored.ref)

    async def _advance(self, stored: StoredJob, job: TrainingJob) -> None:
        uid = stored.ref.uid
        seen, allotment = self._observe(stored, job)
        if allotment is None:
            return
        decision = decide(seen, allotment.grant)
        if decision.launches:
            self.placement.expect(uid, {pod_name(job, launch.serial): launch.node for launch in decision.launches})
        followed = self._followed[uid]
        followed.status = decision.status

        wait = self._wait_before_saving(stored, decision, seen.now)
        if wait == 0:
            if not followed.writes.spend(seen.now):
                self._queue.add_after(uid, followed.writes.refill_seconds)
                return
            if not await self._save(stored, decision.status):
                return
            followed.saved_at = seen.now
        if waits := [seconds for seconds in (wait, decision.recheck_seconds) if seconds]:
            self._queue.add_after(uid, min(waits))
        if decision.roster:
            followed.observer.coordinator.announce(decision.roster)
        try:
            await self._remove(stored.ref, decision.removals)
            await self._launch(job, seen.memory, decision.launches)
            await self._call_for_nodes(stored.ref, seen, allotment.placeholders)
        finally:
            if wait == 0:
                await self._post(stored.ref, followed.events_to_post(stored.status, decision, seen.now))

    def _observe(self, stored: StoredJob, job: TrainingJob) -> tuple[Observation, Allotment | None]:
        followed = self._follow(stored)
        seen = followed.observer.observe(stored, job, with_figures_of(followed.status, stored.status), self._clock())
        return seen, self.placement.submit(demand_of(seen, followed.observer.forecast(seen)))

    def _wait_before_saving(self, stored: StoredJob, decision: Decision, now: float) -> float | None:
        """None if there is nothing to save."""
        if decision.status == stored.status:
            return None
        if without_progress(decision.status) != without_progress(stored.status):
            return 0
        return min(PROGRESS_SECONDS, max(0, self._followed[stored.ref.uid].saved_at + PROGRESS_SECONDS - now))

    async def _read_claim(self, uid: str) -> None:
        stored = self._cache.jobs.get(uid)
        if stored is None or stored.finished or stored.deleting or isinstance(stored.job, Problem):
            return
        observer = self._follow(stored).observer
        if name := observer.claim_to_read(stored.job, self._clock()):
            body = await self._gateway.get("persistentvolumeclaims", stored.ref.namespace, name)
            observer.claim = Claim.read(name, body, self._clock())

    async def _save(self, stored: StoredJob, status: JobStatus) -> bool:
        """False if the job has changed meanwhile; it is then due for another pass."""
        try:
            self._cache.jobs.put(await self._gateway.write_status(stored, status))
        except ApiError as error:
            if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                raise
            body = await self._gateway.get(PLURAL, stored.ref.namespace, stored.ref.name)
            if body is None or body["metadata"]["uid"] != stored.ref.uid:
                self._cache.jobs.remove(stored.ref.uid)
            if body:
                self._cache.jobs.put(body)
            self._queue.add_after(stored.ref.uid, PROGRESS_SECONDS)
            return False
        return True

    async def _remove(self, ref: JobRef, pods: Iterable[Worker]) -> None:
        for pod in pods:
            grace = _SIDECAR_GRACE_SECONDS if pod.lingering else None
            body = await self._gateway.delete_pod(ref.namespace, pod.name, pod.uid, grace)
            log.info("%s: removed pod %s", ref, pod.name)
            if body and body["metadata"].get("deletionGracePeriodSeconds"):
                self._cache.pods.put(body)
            else:
                self._cache.pods.remove(pod.uid)

    async def _launch(self, job: TrainingJob, memory: Memory, launches: tuple[Launch, ...]) -> None:
        if not launches or memory.blueprint is None:
            return
        uid, namespace = job.metadata.uid, job.metadata.namespace
        observer = self._followed[uid].observer
        self._queue.add(uid)
        if problem := await self._lay_network(job):
            observer.launch_refused(job, problem, self._clock())
            return
        for launch in launches:
            node = self._cache.node(launch.node)
            placed = replace(launch, product=node.empty.labels.get(PRODUCT_LABEL) if node else None)
            manifest = pod_manifest(job, memory.blueprint, memory.revision, placed, token=secrets.token_hex(32))
            name = manifest["metadata"]["name"]
            try:
                self._cache.pods.put(await self._gateway.create("pods", manifest))
            except ApiError as error:
                if error.status == HTTPStatus.CONFLICT and (body := await self._gateway.get("pods", namespace, name)):
                    self._cache.pods.put(body)  # an earlier attempt went through, though its answer was lost
                    if any(pod.name == name for pod in self._cache.workers(uid)):
                        return
                elif error.status not in _REFUSALS:
                    raise
                observer.launch_refused(job, Problem("PodRefused", str(error)), self._clock())
                return
            log.info("%s/%s: made pod %s for node %s", namespace, job.metadata.name, name, launch.node)
        observer.pods_accepted()

    async def _call_for_nodes(self, ref: JobRef, seen: Observation, count: int) -> None:
        followed, wanted = self._followed[ref.uid], {}
        if count and seen.now < followed.placeholders_due:
            self._queue.add_after(ref.uid, min(followed.placeholders_due - seen.now, PROGRESS_SECONDS))
            count = min(count, sum(one.is_marked for one in self._cache.placeholders(ref.uid)))
        if count and seen.memory.blueprint:
            home = self._cache.node(seen.held[0].node) if seen.held else None
            wanted = placeholder_manifests(seen.job, seen.memory.blueprint, count, home.empty.labels if home else None)
        try:
            await keep_placeholders(self._cache, self._gateway, ref, wanted, seen.now)
        except ApiError as error:
            if error.status not in _REFUSALS:
                raise
            # No obstacle: the job can use the room that there is without them.
            await self._post(ref, followed.placeholder_refused(str(error), seen.now))
            self._queue.add(ref.uid)

    async def _lay_network(self, job: TrainingJob) -> Problem | None:
        """Before every launch, so that no pod starts without these even if someone has deleted them."""
        peer = self._options.network_policy_peer
        wanted = [("networkpolicies", network_policy(job, peer), "NetworkPolicyRefused")] if peer else []
        wanted += [("services", headless_service(job), "ServiceRefused")] if job.spec.recreates else []
        for plural, manifest, reason in wanted:
            try:
                await self._gateway.create(plural, manifest)
            except ApiError as error:
                if error.status in _REFUSALS:
                    return Problem(reason, str(error))
                if error.status != HTTPStatus.CONFLICT:
                    raise
        return None

    async def _post(self, ref: JobRef, events: Iterable[Event]) -> None:
        for event in events:
            log.info("%s: %s: %.300r", ref, event.reason, event.message)
            try:
                await self._gateway.post_event(ref, event)
            except ApiError as error:
                log.warning("%s: an event was not recorded: %s", ref, error)

    def _follow(self, stored: StoredJob) -> FollowedJob:
        uid = stored.ref.uid
        if uid not in self._followed:
            observer = Observer(self._cache, self._locks, self._options, on_news=lambda: self._queue.add(uid))
            self._followed[uid] = FollowedJob(observer, stored.status)
        return self._followed[uid]

    def _forget(self, uid: str) -> None:
        if followed := self._followed.pop(uid, None):
            followed.observer.coordinator.close()
            self.placement.withdraw(uid)
            self._locks.release(uid)

    def _on_job(self, old: StoredJob | None, new: StoredJob | None) -> None:
        if stored := new or old:
            self._queue.add(stored.ref.uid)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        for pod in (old, new):
            if pod and pod.job_uid:
                self._queue.add(pod.job_uid)

    def _on_node(self, old: StoredNode | None, new: StoredNode | None) -> None:
        """A pod with no agent, or none yet, has nobody to tell of its node's death."""
        if old and old.empty.ready and not (new and new.empty.ready):
            for uid in self._followed:
                if any(pod.node == old.empty.name for pod in self._cache.workers(uid)):
                    self._queue.add(uid)

    def _on_priority_class(self, _old: PriorityClass | None, _new: PriorityClass | None) -> None:
        for uid in self._followed:
            self._queue.add(uid)
