"""Fills the cache: kopf's watches for speed, and full lists for what watches miss."""

import asyncio
import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import kopf

from steadystep_operator.api.names import GROUP, PLURAL, VERSION
from steadystep_operator.kube.client.cache import Cache, Store
from steadystep_operator.kube.client.gateway import DRA, PAGE_SIZE, ApiError, Gateway, load_configuration
from steadystep_operator.kube.objects.workloads import KUEUE, KUEUE_VERSION
from steadystep_operator.kube.options import OperatorOptions

log = logging.getLogger(__name__)


def optional_apis(cache: Cache) -> list[tuple[str, str, str, Store[Any]]]:
    """Those that a cluster need not have."""
    return [
        (DRA, "v1", "deviceclasses", cache.device_classes),
        (DRA, "v1", "resourceslices", cache.resource_slices),
        (DRA, "v1", "resourceclaims", cache.resource_claims),
        (KUEUE, KUEUE_VERSION, "workloads", cache.workloads),
    ]


async def list_everything(cache: Cache, gateway: Gateway, namespaces: tuple[str, ...]) -> None:
    await _list(cache.priority_classes, gateway, "priorityclasses", ())
    await _list(cache.quotas, gateway, "resourcequotas", namespaces)
    await _list(cache.nodes, gateway, "nodes", ())
    try:
        await _list(cache.pods, gateway, "pods", ())  # those of other namespaces hold GPUs too
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN or not namespaces:
            raise
        await _list(cache.pods, gateway, "pods", namespaces)
    for _, _, plural, store in optional_apis(cache):
        try:
            await _list(store, gateway, plural, namespaces if plural == "workloads" else ())
            store.is_served = True
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
                raise
    await _list(cache.jobs, gateway, PLURAL, namespaces)


async def _list(store: Store[Any], gateway: Gateway, plural: str, namespaces: tuple[str, ...]) -> None:
    listed, versions = set[str](), []
    for namespace in namespaces or (None,):
        async for page in gateway.pages(plural, namespace):
            versions.append(page.version)
            listed.update(page.versions)
            if any(store.is_news(uid, version) for uid, version in page.versions.items()):
                for body in page.objects():
                    store.put(body)
    store.prune(listed, min(versions))


def core_apis(cache: Cache) -> list[tuple[str, str, str, Store[Any]]]:
    return [
        (GROUP, VERSION, PLURAL, cache.jobs),
        ("", "v1", "pods", cache.pods),
        ("", "v1", "nodes", cache.nodes),
        ("", "v1", "resourcequotas", cache.quotas),
        ("scheduling.k8s.io", "v1", "priorityclasses", cache.priority_classes),
    ]


def start_watches(
    apis: list[tuple[str, str, str, Store[Any]]], options: OperatorOptions, on_gap: Callable[[], None]
) -> None:
    """For the rest of the process's life. `on_gap` is called when a watch starts afresh, blind to earlier deletions.

    They get a thread and a loop of their own, since kopf takes over the signals and, when it stops, cancels every task.
    """
    loop = asyncio.get_running_loop()

    def record(store: Store[Any], event: kopf.RawEvent) -> None:
        if event["type"] == "DELETED":
            store.remove(event["object"]["metadata"]["uid"])
        else:
            store.put(dict(event["object"]))
        if event["type"] is None:
            on_gap()

    async def hand_over(*, event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
        # Must return None: kopf patches anything else into the object's status.
        with contextlib.suppress(RuntimeError):  # the process is ending
            loop.call_soon_threadsafe(record, param, event)

    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(_login)
    for group, version, plural, store in apis:
        kopf.on.event(group, version, plural, id=plural, param=store, registry=registry)(hand_over)
    threading.Thread(target=_keep_watching, args=(registry, options), name="watches", daemon=True).start()


def _keep_watching(registry: kopf.OperatorRegistry, options: OperatorOptions) -> None:
    while True:
        try:
            asyncio.run(_watch(registry, options))
        except Exception as error:
            log.warning("The watches failed, and will start again: %r", error)
        time.sleep(options.timeouts.reconnect)


class _NoDiffs(kopf.DiffBaseStorage):
    """kopf copies every object to compare it with its past, though no handler here asks what has changed."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        pass


async def _watch(registry: kopf.OperatorRegistry, options: OperatorOptions) -> None:
    settings, namespaces = kopf.OperatorSettings(), options.namespaces
    settings.scanning.disabled = True  # it would need to list CRDs and namespaces
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffs()
    # These two bound the whole objects that are in memory at once.
    settings.watching.chunk_size = PAGE_SIZE
    settings.queueing.idle_timeout = 0.1
    settings.process.ultimate_exiting_timeout = None
    settings.networking.error_backoffs = itertools.repeat(options.timeouts.reconnect)  # or it gives up in a minute
    settings.watching.server_timeout = 600
    settings.watching.client_timeout = 660
    settings.watching.connect_timeout = 30
    await kopf.operator(
        registry=registry, settings=settings, standalone=True, clusterwide=not namespaces, namespaces=namespaces
    )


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
