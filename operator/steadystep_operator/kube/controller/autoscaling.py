"""Makes and removes a job's placeholders."""

from collections.abc import Mapping
from http import HTTPStatus

from steadystep_operator.kube.client.cache import Cache
from steadystep_operator.kube.client.gateway import ApiError, Gateway
from steadystep_operator.kube.manifests.placeholders import unschedulable
from steadystep_operator.kube.objects.jobs import JobRef
from steadystep_operator.kube.objects.resources import Json


async def keep_placeholders(
    cache: Cache, gateway: Gateway, job: JobRef, wanted: Mapping[str, Json], now: float
) -> None:
    """`wanted` has their manifests by name."""
    present = {one.name: one for one in cache.placeholders(job.uid)}
    for name in present.keys() - wanted.keys():
        await gateway.delete_pod(job.namespace, name, present[name].uid, grace_seconds=0)
        cache.pods.remove(present[name].uid)
    for name, manifest in wanted.items():
        if name in present and present[name].is_marked:
            continue
        body: Json | None
        try:
            body = await gateway.create("pods", manifest) if name not in present else None
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            body = None
        # An earlier attempt got as far as making it. A stranger's pod of that name is left alone.
        body = body or await gateway.get("pods", job.namespace, name)
        if body and any(owner["uid"] == job.uid for owner in body["metadata"].get("ownerReferences", ())):
            cache.pods.put(await gateway.write_pod_condition(body, unschedulable(now)))
