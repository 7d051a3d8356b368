"""Fills the cache: kopf's watches for speed, and full lists for what watches miss."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import kopf

from steadystep_operator.api.trainingjob import GROUP, PLURAL, VERSION
from steadystep_operator.kube.cache import Cache, Store
from steadystep_operator.kube.gateway import ApiError, Gateway, load_configuration


async def list_everything(cache: Cache, gateway: Gateway, namespaces: tuple[str, ...]) -> None:
    await _list(cache.nodes, gateway, "nodes", ())
    try:
        await _list(cache.pods, gateway, "pods", ())  # those of other namespaces hold GPUs too
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN or not namespaces:
            raise
        await _list(cache.pods, gateway, "pods", namespaces)
    await _list(cache.jobs, gateway, PLURAL, namespaces)


async def _list(store: Store[Any], gateway: Gateway, plural: str, namespaces: tuple[str, ...]) -> None:
    listed, versions = set(), []
    for namespace in namespaces or (None,):
        async for page in gateway.pages(plural, namespace):
            versions.append(int(page["metadata"]["resourceVersion"]))
            for body in page["items"]:
                listed.add(body["metadata"]["uid"])
                store.put(body)
    store.prune(listed, min(versions))


async def watch(cache: Cache, namespaces: tuple[str, ...], on_stop: Callable[[], None]) -> None:
    """Returns on SIGTERM or SIGINT."""
    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(_login)
    kopf.on.event(GROUP, VERSION, PLURAL, id="jobs", param=cache.jobs, registry=registry)(_record)
    kopf.on.event("", "v1", "pods", id="pods", param=cache.pods, registry=registry)(_record)
    kopf.on.event("", "v1", "nodes", id="nodes", param=cache.nodes, registry=registry)(_record)

    @kopf.on.cleanup(registry=registry)
    async def stop(**_: Any) -> None:
        on_stop()

    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True  # it would need to list CRDs and namespaces
    settings.posting.enabled = False
    settings.watching.server_timeout = 600
    settings.watching.client_timeout = 660
    settings.watching.connect_timeout = 30
    await kopf.operator(
        registry=registry, settings=settings, standalone=True, clusterwide=not namespaces, namespaces=namespaces
    )


async def _record(*, event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
    # Must return None: kopf patches anything else into the object's status.
    if event["type"] == "DELETED":
        param.remove(event["object"]["metadata"]["uid"])
    else:
        param.put(event["object"])


async def _login(**_: Any) -> kopf.ConnectionInfo:
    """The same cluster and identity as the gateway's. kopf asks again when a token expires."""
    configuration = await load_configuration()
    scheme, _space, token = (await configuration.get_api_key_with_prefix("BearerToken") or "").rpartition(" ")
    return kopf.ConnectionInfo(
        server=configuration.host,
        ca_path=configuration.ssl_ca_cert,
        insecure=not configuration.verify_ssl,
        scheme=scheme or None,
        token=token or None,
        certificate_path=configuration.cert_file,
        private_key_path=configuration.key_file,
        proxy_url=configuration.proxy,
        trust_env=True,
    )
