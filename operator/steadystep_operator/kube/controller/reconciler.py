"""One reconcile of one job: observe, decide, save, act."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from steadystep_operator.allocation.snapshot import AllocatorConfig
from steadystep_operator.api.model import timestamp, unix_time
from steadystep_operator.api.names import PLURAL
from steadystep_operator.api.reasons import Problem
from steadystep_operator.api.status import JobStatus
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.capacity.allocation_loop import Allocation, AllocationLoop
from steadystep_operator.kube.capacity.demand import demand_of
from steadystep_operator.kube.client.cache import Cache
from steadystep_operator.kube.client.gateway import ApiError, Gateway
from steadystep_operator.kube.controller.lookups import Lookups
from steadystep_operator.kube.controller.observer import Observer
from steadystep_operator.kube.controller.output_locks import OutputLocks
from steadystep_operator.kube.controller.provisioner import Provisioner
from steadystep_operator.kube.controller.tracked_job import TrackedJob
from steadystep_operator.kube.controller.triggers import Triggers
from steadystep_operator.kube.controller.workloads import Workloads
from steadystep_operator.kube.controller.workqueue import WorkQueue
from steadystep_operator.kube.manifests.pods import Launch, pod_name
from steadystep_operator.kube.manifests.probes import probe_manifests
from steadystep_operator.kube.objects.jobs import Event, JobRef, StoredJob
from steadystep_operator.kube.options import OperatorOptions
from steadystep_operator.kube.policy.decision import Decision, decide, leftovers
from steadystep_operator.kube.policy.events import events_between
from steadystep_operator.kube.policy.finished import reopened_status, resting_status
from steadystep_operator.kube.policy.observation import Observation
from steadystep_operator.kube.policy.progress import is_only_progress, with_figures
from steadystep_operator.kube.policy.status import unreadable_status

log = logging.getLogger(__name__)

_SURVEY_BATCH = 20
_JOBS_AT_FULL_RATE = 20  # more share as many writes of progress, or those would swamp the API server


class Reconciler:
    def __init__(
        self, cache: Cache, gateway: Gateway, queue: WorkQueue, options: OperatorOptions, clock: Callable[[], float]
    ) -> None:
        self._cache, self._gateway, self._queue, self._options, self._clock = cache, gateway, queue, options, clock
        config = AllocatorConfig(options.gpu_resource, options.topology_keys)
        self.allocation_loop = AllocationLoop(cache, config, queue.add, clock)
        self._provisioner = Provisioner(cache, gateway, options)
        self._locks = OutputLocks(cache)
        self._tracked: dict[str, TrackedJob] = {}
        self._triggers = Triggers(cache, queue.add, self._tracked, clock)
        self._workloads = Workloads(cache, gateway, clock)

    async def survey(self) -> None:
        """Hear every job's request before any is served, so that the order of the first reconciles decides nothing."""
        for number, first_seen in enumerate(sorted(self._cache.jobs.values(), key=lambda stored: stored.created)):
            if number % _SURVEY_BATCH == 0:
                await asyncio.sleep(0)  # the Lease is renewed, and agents are dialled, along the way
            if (stored := self._cache.jobs.get(first_seen.ref.uid)) and (job := stored.active):
                try:
                    self._submit(self._observe(stored, job))
                except Exception:
                    log.exception("%s: cannot be observed", stored.ref)

    def statuses(self) -> Iterator[tuple[StoredJob, JobStatus]]:
        for uid, stored in self._cache.jobs.items():
            yield stored, self._tracked[uid].status if uid in self._tracked else stored.status

    def close(self) -> None:
        for uid in list(self._tracked):
            self._forget(uid)
        self._cache.drop_listeners()

    async def reconcile(self, uid: str) -> None:
        await self._provisioner.hurry_deaf_pods(uid)
        stored = self._cache.jobs.get(uid)
        if stored is None or stored.deleting:
            self._forget(uid)  # the garbage collector removes its pods
        elif job := stored.to_reopen:
            self._forget(uid)
            await self._reopen(stored, job)
        elif stored.finished:
            self._forget(uid)
            await self._clear_away(stored)
        elif isinstance(stored.job, Problem):
            self._forget(uid)
            status = unreadable_status(stored, stored.job, self._clock())
            if status != stored.status and await self._save(stored, status):
                await self._post(stored.ref, events_between(stored.status, status))
        else:
            if uid not in self._tracked:
                # Before any request, or its place among jobs of the same second would go by how long that takes.
                self._submit(self._observe(stored, stored.job))
            if not (stored.lacks_replicas and await self._gateway.write_replicas(stored, stored.job.spec.replicas)):
                await self._advance(stored, stored.job)  # otherwise that write brings another reconcile

    async def _reopen(self, stored: StoredJob, job: TrainingJob) -> None:
        pods = self._cache.workers(stored.ref.uid)
        status = reopened_status(job, stored.status, stored.internal, pods, self._clock())
        if await self._save(stored, self._with_heartbeat(status)):
            await self._post(stored.ref, events_between(stored.status, status))

    async def _clear_away(self, stored: StoredJob) -> None:
        uid = stored.ref.uid
        await self._provisioner.remove(stored.ref, leftovers(self._cache.workers(uid), stored.internal))
        await self._provisioner.keep_placeholders(stored.ref, {}, self._clock())
        await self._provisioner.keep_probes(stored.ref, {})
        await self._workloads.finish(stored)
        if (status := resting_status(stored, self._clock())) != stored.status:
            await self._save(stored, status)
        elif stored.expiry is not None and stored.expiry > self._clock():
            self._queue.add_after(uid, stored.expiry - self._clock())
        elif stored.expiry is not None:
            await self._gateway.delete_job(stored)
            log.info("%s: deleted, as its ttlSecondsAfterFinished has passed", stored.ref)

    async def _advance(self, stored: StoredJob, job: TrainingJob) -> None:
        uid, seen = stored.ref.uid, self._observe(stored, job)
        lookups = self._tracked[uid].observer.lookups
        if await lookups.refresh(seen):
            self._queue.add(uid)
            return
        if (allocation := self._submit(seen)) is None:
            return
        decision = decide(seen, allocation.grant)
        if decision.launches and lookups.doubts_dry_run():
            self._queue.add(uid)
            return
        if decision.launches:
            self.allocation_loop.expect(uid, {pod_name(job, one.serial): one.node for one in decision.launches})
        tracked = self._tracked[uid]
        tracked.status = decision.status

        wait = self._wait_before_saving(stored, decision, seen.now)
        if wait == 0:
            if not tracked.writes.spend(seen.now):
                self._queue.add_after(uid, tracked.writes.refill_seconds)
                return
            if not await self._save(stored, self._with_heartbeat(decision.status)):
                return
            tracked.saved_at = seen.now
        poll = self._options.timeouts.recheck if seen.awaits_unwatched else None
        if waits := [seconds for seconds in (wait, poll, decision.recheck_seconds) if seconds]:
            self._queue.add_after(uid, min(waits))
        if decision.roster:
            tracked.observer.coordinator.announce(decision.roster)
        try:
            earlier = [pod for pod in self._cache.workers(uid) if pod.serial < seen.internal.first_serial]
            await self._provisioner.remove(stored.ref, [pod for pod in earlier if not pod.terminating])
            await self._provisioner.remove(stored.ref, decision.removals)
            await self._keep_neighbours_told(stored, seen, decision)
            await self._launch(seen, decision.launches)
            await self._call_for_nodes(stored.ref, seen, allocation.placeholders)
        finally:
            if wait == 0:
                await self._post(stored.ref, tracked.events_to_post(stored.status, decision, seen.now))

    async def _keep_neighbours_told(self, stored: StoredJob, seen: Observation, decision: Decision) -> None:
        """Before pods are made: the scheduler must not meet a probe, nor a drain count a joiner."""
        ref, tracked, template = stored.ref, self._tracked[stored.ref.uid], seen.surroundings.template
        probes = probe_manifests(seen.job, template, decision.probes) if template and decision.probes else {}
        if not await self._provisioner.keep_probes(ref, probes):
            tracked.observer.lookups.can_probe = False
            self._queue.add(ref.uid)
        if decision.budget and decision.budget != tracked.budget:
            error = await self._provisioner.keep_budget(seen.job, decision.budget)
            if error and (error.is_overload or not error.status):
                self._queue.add_after(ref.uid, self._options.timeouts.reconnect)
            else:
                tracked.budget = decision.budget
                refused = [Event("BudgetRefused", str(error), warning=True)] if error else []
                await self._post(ref, [one for event in refused for one in tracked.unless_repeated(event, seen.now)])
        if problem := await self._workloads.keep(ref, seen, tracked.observer.lookups):
            tracked.observer.launched(seen.job, problem, self._clock())
            self._queue.add(ref.uid)

    def _observe(self, stored: StoredJob, job: TrainingJob) -> Observation:
        tracked = self._track(stored)
        status = with_figures(stored.status, tracked.status, tracked.status.last_checkpoint)  # some may be unsaved
        seen = tracked.observer.observe(stored, job, status, self._clock(), self._triggers.changed_at)
        if (refusals := seen.internal.refusals) and refusals.time >= self._triggers.changed_at:
            self._triggers.refused.add(stored.ref.uid)
        return seen

    def _submit(self, seen: Observation) -> Allocation | None:
        return self.allocation_loop.submit(
            demand_of(seen, self._tracked[seen.job.metadata.uid].observer.forecast(seen))
        )

    def _wait_before_saving(self, stored: StoredJob, decision: Decision, now: float) -> float | None:
        """None if there is nothing to save."""
        timeouts = self._options.timeouts
        saved_at = self._tracked[stored.ref.uid].saved_at or unix_time(stored.status.heartbeat_time) or 0
        place = decision.status.queue_position or 1  # each start moves the whole queue
        slower = max(place, len(self._tracked) / _JOBS_AT_FULL_RATE)
        interval = min(timeouts.progress * slower, max(timeouts.progress, timeouts.status_heartbeat))
        if decision.launches and decision.events:
            return 0  # events go with a save
        if decision.status == stored.status:
            if stored.status.phase == "Suspended":
                return None  # nothing of it can go out of date
            interval = timeouts.status_heartbeat
        elif not is_only_progress(stored.status, decision.status):
            return 0
        return min(interval, max(0, saved_at + interval - now))

    def _with_heartbeat(self, status: JobStatus) -> JobStatus:
        """Someone who may view only the job's namespace has no other sign of the operator."""
        return replace(status, heartbeat_time=timestamp(self._clock()))

    async def _save(self, stored: StoredJob, status: JobStatus) -> bool:
        """False if the job has changed meanwhile; it is then due for another reconcile."""
        if body := await self._gateway.write_status(stored, status):
            self._cache.jobs.put(body)
            return True
        body = await self._gateway.get(PLURAL, stored.ref.namespace, stored.ref.name)
        if body is None or body["metadata"]["uid"] != stored.ref.uid:
            self._cache.jobs.remove(stored.ref.uid)
        if body:
            self._cache.jobs.put(body)
        self._queue.add_after(stored.ref.uid, self._options.timeouts.progress)
        return False

    async def _post(self, ref: JobRef, events: Iterable[Event]) -> None:
        for event in events:
            log.info("%s: %s: %.300r", ref, event.reason, event.message)
            try:
                await self._gateway.post_event(ref, event)
            except ApiError as error:
                log.warning("%s: an event was not recorded: %s", ref, error)

    async def _launch(self, seen: Observation, launches: tuple[Launch, ...]) -> None:
        job, template = seen.job, seen.surroundings.template
        if not launches or template is None:
            return
        observer = self._tracked[job.metadata.uid].observer
        self._queue.add(job.metadata.uid)
        refusal = await self._provisioner.launch(job, template, seen.internal.revision, launches)
        made_any = any(pod.serial == launches[0].serial for pod in self._cache.workers(job.metadata.uid))
        observer.launched(job, refusal, self._clock(), made_any=made_any)

    async def _call_for_nodes(self, ref: JobRef, seen: Observation, count: int) -> None:
        tracked = self._tracked[ref.uid]
        if count and seen.now < tracked.placeholders_due:
            self._queue.add_after(ref.uid, min(tracked.placeholders_due - seen.now, self._options.timeouts.progress))
            count = min(count, sum(one.is_marked for one in self._cache.placeholders(ref.uid)))
        if refusal := await self._provisioner.call_for_nodes(ref, seen, count):
            # No obstacle: the job can use the room that there is without them.
            await self._post(ref, tracked.placeholder_refused(refusal, seen.now))
            self._queue.add(ref.uid)

    def _track(self, stored: StoredJob) -> TrackedJob:
        uid = stored.ref.uid
        if uid not in self._tracked:
            lookups = Lookups(self._gateway, self._options, self._clock)
            observer = Observer(
                self._cache,
                self._locks,
                lookups,
                self._options,
                on_news=lambda: self._queue.add(uid),
                on_progress=lambda: self._queue.add_paced(uid),
            )
            self._tracked[uid] = TrackedJob(observer, stored.status)
        return self._tracked[uid]

    def _forget(self, uid: str) -> None:
        if tracked := self._tracked.pop(uid, None):
            tracked.observer.coordinator.close()
            self.allocation_loop.withdraw(uid)
            self._locks.release(uid)
