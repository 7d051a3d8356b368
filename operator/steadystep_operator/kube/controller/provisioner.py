"""Makes and removes what a job owns, and tells the cache at once, so that the next reconcile does not do it again."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from http import HTTPStatus

from steadystep_operator.api.model import Json
from steadystep_operator.api.names import PRODUCT_LABEL
from steadystep_operator.api.reasons import Problem, Reason
from steadystep_operator.api.trainingjob import TrainingJob
from steadystep_operator.kube.capacity.demand import required_domain
from steadystep_operator.kube.client.cache import Cache
from steadystep_operator.kube.client.gateway import ApiError, Gateway
from steadystep_operator.kube.manifests.budget import Budget, budget_manifest
from steadystep_operator.kube.manifests.gpus import own_claim_templates
from steadystep_operator.kube.manifests.placeholders import placeholder_manifests, unschedulable
from steadystep_operator.kube.manifests.pods import Launch, network_policy
from steadystep_operator.kube.manifests.probes import asking_for_nothing
from steadystep_operator.kube.objects.jobs import JobRef, ResolvedTemplate
from steadystep_operator.kube.objects.pods import STARTING_SECONDS, WorkerPod
from steadystep_operator.kube.options import OperatorOptions
from steadystep_operator.kube.policy.observation import Observation
from steadystep_operator.kube.policy.strategies import strategy_of

log = logging.getLogger(__name__)

_SIDECAR_GRACE_SECONDS = 10
_MAY_EXIST = (HTTPStatus.CONFLICT, HTTPStatus.INTERNAL_SERVER_ERROR)


class Provisioner:
    """A refusal is returned, for the job's owner to see. Any other failure raises ApiError."""

    def __init__(self, cache: Cache, gateway: Gateway, options: OperatorOptions) -> None:
        self._cache, self._gateway, self._options = cache, gateway, options

    async def remove(self, ref: JobRef, pods: Iterable[WorkerPod]) -> None:
        for pod in pods:
            grace = _SIDECAR_GRACE_SECONDS if pod.lingering else None
            body = await self._gateway.delete_pod(ref.namespace, pod.name, pod.uid, grace)
            log.info("%s: removed pod %s", ref, pod.name)
            if body and body["metadata"].get("deletionGracePeriodSeconds"):
                self._cache.pods.put(body)
            else:
                self._cache.pods.remove(pod.uid)

    async def hurry_deaf_pods(self, job_uid: str) -> None:
        """They would hold their GPUs for the whole grace period."""
        for pod in self._cache.deaf_pods(job_uid):
            try:
                body = await self._gateway.delete_pod(pod.namespace, pod.name, pod.uid, STARTING_SECONDS)
            except ApiError as error:
                if not error.is_refusal:  # as in a namespace that is not the operator's
                    raise
            else:
                self._cache.pods.put(body) if body else self._cache.pods.remove(pod.uid)

    async def keep_budget(self, job: TrainingJob, budget: Budget) -> ApiError | None:
        """No failure of this may keep the job from its pods."""
        try:
            await self._gateway.apply("poddisruptionbudgets", budget_manifest(job, budget))
        except ApiError as error:
            return error
        return None

    async def keep_probes(self, ref: JobRef, wanted: Mapping[str, Json]) -> bool:
        """`wanted` has their manifests by name. False if the API server takes none."""
        present = {one.name: one for one in self._cache.probes(ref.uid)}
        for name in present.keys() - wanted.keys():
            await self._gateway.delete_pod(ref.namespace, name, present[name].uid, grace_seconds=0)
            self._cache.pods.remove(present[name].uid)
        for name in wanted.keys() - present.keys():
            if not (
                await self._create_probe(wanted[name]) or await self._create_probe(asking_for_nothing(wanted[name]))
            ):
                return False
        return True

    async def _create_probe(self, manifest: Json) -> bool:
        try:
            if body := await self._gateway.create_if_absent("pods", manifest):
                self._cache.pods.put(body)
        except ApiError as error:
            if not error.is_refusal:
                raise
            return False
        return True

    async def launch(
        self, job: TrainingJob, template: ResolvedTemplate, revision: int, launches: Iterable[Launch]
    ) -> Problem | None:
        if refusal := await self._prepare(job, template):
            return refusal
        for launch in launches:
            product = self._product(launch.node)
            if template.product_limits:  # the pod is told the limit of one product
                launch = replace(
                    launch, alternatives=tuple(one for one in launch.alternatives if self._product(one) == product)
                )
            placed = replace(launch, product=product, allow_cpu_fallback=self._options.allow_cpu_fallback)
            manifest = strategy_of(job.spec).pod(job, template, revision, placed)
            if refusal := await self._create_pod(job, manifest):
                return refusal
            owner, name = job.metadata, manifest["metadata"]["name"]
            log.info("%s/%s: made pod %s for node %s", owner.namespace, owner.name, name, launch.node)
        return None

    def _product(self, name: str) -> str | None:
        return node.empty.labels.get(PRODUCT_LABEL) if (node := self._cache.node(name)) else None

    async def call_for_nodes(self, ref: JobRef, seen: Observation, count: int) -> str | None:
        """Keep this many placeholders. Returns the API server's words if it refuses one."""
        wanted = {}
        if count and (template := seen.surroundings.template):
            template = template.model_copy(update={"within": required_domain(seen)})
            home = self._cache.node(seen.group.held[0].node) if seen.group.held else None
            wanted = placeholder_manifests(seen.job, template, count, home.empty.labels if home else None)
        try:
            await self.keep_placeholders(ref, wanted, seen.now)
        except ApiError as error:
            if not error.is_refusal:
                raise
            return str(error)
        return None

    async def keep_placeholders(self, ref: JobRef, wanted: Mapping[str, Json], now: float) -> None:
        """`wanted` has their manifests by name."""
        present = {one.name: one for one in self._cache.placeholders(ref.uid)}
        for name in present.keys() - wanted.keys():
            await self._gateway.delete_pod(ref.namespace, name, present[name].uid, grace_seconds=0)
            self._cache.pods.remove(present[name].uid)
        for name, manifest in wanted.items():
            if name in present and present[name].is_marked:
                continue
            body = None if name in present else await self._gateway.create_if_absent("pods", manifest)
            # An earlier attempt got as far as making it. A stranger's pod of that name is left alone.
            body = body or await self._gateway.get("pods", ref.namespace, name)
            if body and any(owner["uid"] == ref.uid for owner in body["metadata"].get("ownerReferences", ())):
                self._cache.pods.put(await self._gateway.write_pod_condition(body, unschedulable(now)))

    async def _create_pod(self, job: TrainingJob, manifest: Json) -> Problem | None:
        try:
            self._cache.pods.put(await self._gateway.create("pods", manifest))
        except ApiError as error:
            name = manifest["metadata"]["name"]
            if error.status in _MAY_EXIST and (body := await self._gateway.get("pods", job.metadata.namespace, name)):
                self._cache.pods.put(body)  # this attempt or an earlier one went through, whatever its answer
                if any(pod.name == name for pod in self._cache.workers(job.metadata.uid)):
                    return None
            elif not error.is_refusal:
                raise
            return Problem(Reason.POD_REFUSED, str(error))
        return None

    async def _prepare(self, job: TrainingJob, template: ResolvedTemplate) -> Problem | None:
        """Before every launch, so that no pod starts without these even if someone has deleted them."""
        peer = self._options.network_policy_peer
        wanted = [("networkpolicies", network_policy(job, peer), Reason.NETWORK_POLICY_REFUSED)] if peer else []
        wanted += [("services", service, Reason.SERVICE_REFUSED) for service in strategy_of(job.spec).services(job)]
        wanted += [("resourceclaimtemplates", one, Reason.POD_REFUSED) for one in own_claim_templates(job, template)]
        for plural, manifest, reason in wanted:
            try:
                await self._gateway.create_if_absent(plural, manifest)
            except ApiError as error:
                if not error.is_refusal:
                    raise
                return Problem(reason, str(error))
        return None
