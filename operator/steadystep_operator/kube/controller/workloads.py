"""A job's side of Kueue's protocol: makes and removes its Workloads, and writes what a job's controller must."""

from collections.abc import Callable
from http import HTTPStatus

from steadystep_operator.api.model import Json, timestamp
from steadystep_operator.api.names import QUEUE_LABEL
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.kube.client.cache import Cache
from steadystep_operator.kube.client.gateway import ApiError, Gateway
from steadystep_operator.kube.controller.lookups import Lookups
from steadystep_operator.kube.manifests.workloads import PRIORITY_LABEL, workload_manifest, workload_priority
from steadystep_operator.kube.objects.jobs import JobRef, StoredJob
from steadystep_operator.kube.objects.workloads import KUEUE, KUEUE_VERSION, Workload, read_workload
from steadystep_operator.kube.policy.observation import Observation
from steadystep_operator.kube.policy.placement.drains import spares_wanted
from steadystep_operator.kube.policy.placement.kueue import workload_changes

# After any other eviction Kueue requeues the Workload itself, when its back-off has passed or it is active again.
_REQUEUED_AT_ONCE = ("Preempted", "NodeFailures")

Conditions = dict[str, tuple[bool, str, str]]  # by type: whether it holds, its reason in Kueue's words, and its message


class Workloads:
    def __init__(self, cache: Cache, gateway: Gateway, clock: Callable[[], float]) -> None:
        self._cache, self._gateway, self._clock = cache, gateway, clock

    async def keep(self, ref: JobRef, seen: Observation, lookups: Lookups) -> Problem | None:
        """Returns why a Workload cannot be made."""
        workloads = seen.admission.workloads if seen.admission else self._cache.workloads_of(ref)
        if not (workloads or seen.admission):
            return None
        changes = workload_changes(seen, workloads, spares_wanted(seen) + len(seen.group.outgoing))
        for one in changes.delete:
            await self._gateway.delete("workloads", one.namespace, one.name, one.uid)
            self._cache.workloads.remove(one.uid)
        for one in changes.requeue:
            assert one.eviction is not None
            why = one.eviction
            conditions = {
                "QuotaReserved": (False, "Pending", why.message),
                "Admitted": (False, "NoReservation", "its quota is given back"),
                "Requeued": (why.reason in _REQUEUED_AT_ONCE, why.reason, why.message),
                "PodsReady": (False, "WaitForStart", ""),
            }
            await self._write(one, conditions, clears=True)
        for one in changes.ready:
            await self._write(one, {"PodsReady": (True, "Started", "all pods run")})
        job, template, queue = seen.job, seen.internal.template, seen.internal.queue
        own_class = lookups.value("workloadpriorityclasses", (job.metadata.labels or {}).get(PRIORITY_LABEL, ""))
        for name, replicas in changes.create.items():
            assert template is not None
            assert queue is not None
            manifest = workload_manifest(
                job, template, name, replicas, queue, workload_priority(seen.priority, own_class)
            )
            if problem := await self._create(manifest):
                return problem
        return None

    async def finish(self, stored: StoredJob) -> None:
        """Once its pods have given their room back."""
        now, phase = self._clock(), stored.status.phase or ""
        unfinished = [one for one in self._cache.workloads_of(stored.ref) if "Finished" not in one.holds]
        if unfinished and not any(pod.will_free(now) for pod in self._cache.workers(stored.ref.uid)):
            for one in unfinished:
                await self._write(one, {"Finished": (True, phase, f"the job has {phase.lower()}")})

    async def _create(self, manifest: Json) -> Problem | None:
        try:
            body = await self._gateway.create_if_absent("workloads", manifest)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                message = f"the job has the label {QUEUE_LABEL}, but this cluster has no {KUEUE}/{KUEUE_VERSION}"
                return Problem(Reason.KUEUE_UNUSABLE, message)
            if not error.is_refusal:
                raise
            return Problem(Reason.KUEUE_UNUSABLE, str(error))
        if body:
            self._cache.workloads.put(body)
        if not self._cache.workloads.is_served:
            self._cache.on_new_api()
        return None

    async def _write(self, workload: Workload, conditions: Conditions, *, clears: bool = False) -> None:
        """Only if it is still as it was seen. Otherwise the change brings another reconcile."""
        body = await self._gateway.get("workloads", workload.namespace, workload.name)
        if body and read_workload(body) == workload:
            status, now = body.setdefault("status", {}), timestamp(self._clock())
            kept = [one for one in status.get("conditions", ()) if one["type"] not in conditions]
            common = {"lastTransitionTime": now, "observedGeneration": body["metadata"]["generation"]}
            status["conditions"] = kept + [
                {"type": kind, "status": str(holds), "reason": reason, "message": message, **common}
                for kind, (holds, reason, message) in conditions.items()
            ]
            if clears:
                status.pop("admission", None)
            if (body := await self._gateway.replace_status("workloads", body)) is None:
                return await self._write(workload, conditions, clears=clears)
        if body:
            self._cache.workloads.put(body)
        return None
