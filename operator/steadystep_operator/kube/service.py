"""The operator's process: its endpoints, its watches and the loops that work off the queue."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator
from http import HTTPStatus

import yaml
from aiohttp import web
from kubernetes.aio.config.config_exception import ConfigException
from prometheus_client.exposition import choose_encoder

from steadystep_operator.kube.cache import Cache
from steadystep_operator.kube.gateway import ApiError, Gateway, load_configuration
from steadystep_operator.kube.metrics import Metrics
from steadystep_operator.kube.options import Options, StartupError
from steadystep_operator.kube.reconciler import Reconciler
from steadystep_operator.kube.watches import list_everything, watch
from steadystep_operator.kube.workqueue import WorkQueue

log = logging.getLogger(__name__)

RELIST_SECONDS = 60
_CONCURRENT_PASSES = 16
_MAX_RETRY_SECONDS = 15


def serve(options: Options) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("kopf").setLevel(logging.WARNING)
    asyncio.run(_serve(options))


async def _serve(options: Options) -> None:
    try:
        gateway = Gateway(await load_configuration())
    except (ConfigException, OSError, yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        # The last three are what the client raises for a file that is YAML but no kubeconfig.
        raise StartupError(f"no cluster to run against; set KUBECONFIG to a valid kubeconfig ({error})") from None
    try:
        await _Service(gateway, options).run()
    finally:
        await gateway.close()


class _Service:
    def __init__(self, gateway: Gateway, options: Options) -> None:
        self._gateway = gateway
        self._options = options
        self._cache = Cache()
        self._queue = WorkQueue()
        self._reconciler = Reconciler(self._cache, gateway, self._queue, options)
        self._metrics = Metrics(self._reconciler.statuses, lambda: len(self._queue))
        self._failures: Counter[str] = Counter()
        self._loops: list[asyncio.Task[None]] = []

    async def run(self) -> None:
        async with self._endpoints():
            try:
                await list_everything(self._cache, self._gateway, self._options.namespaces)
            except ApiError as error:
                missing = error.status == HTTPStatus.NOT_FOUND
                raise StartupError("the TrainingJob CRD is not installed" if missing else str(error)) from None
            self._reconciler.survey()
            self._loops = [asyncio.create_task(self._work()) for _ in range(_CONCURRENT_PASSES)]
            self._loops.append(asyncio.create_task(self._relist()))
            log.info("Following %d jobs on %d nodes", len(self._cache.jobs), len(self._cache.nodes))
            try:
                await watch(self._cache, self._options.namespaces, on_stop=self._stop)
            finally:
                self._stop()

    def _stop(self) -> None:
        for loop in self._loops:
            loop.cancel()
        self._reconciler.close()

    async def _work(self) -> None:
        while True:
            uid = await self._queue.take()
            try:
                with self._metrics.reconcile_seconds.time():
                    await self._reconciler.reconcile(uid)
            except Exception as error:  # whatever is wrong with one job, the others go on
                stored = self._cache.jobs.get(uid)
                log.error("%s: %r", stored.ref if stored else uid, error, exc_info=not isinstance(error, ApiError))
                self._metrics.reconcile_errors.inc()
                self._failures[uid] += 1
                self._queue.retry(uid, min(0.1 * 2 ** min(self._failures[uid], 10), _MAX_RETRY_SECONDS))
            else:
                del self._failures[uid]
                self._queue.done(uid)
            await asyncio.sleep(0)  # a pass with nothing to write never yields

    async def _relist(self) -> None:
        while True:
            await asyncio.sleep(RELIST_SECONDS)
            try:
                await list_everything(self._cache, self._gateway, self._options.namespaces)
            except Exception as error:
                log.error("Listing failed: %r", error, exc_info=not isinstance(error, ApiError))
                self._metrics.list_errors.inc()
            for uid in self._cache.jobs:
                self._queue.add(uid)

    @contextlib.asynccontextmanager
    async def _endpoints(self) -> AsyncIterator[None]:
        app = web.Application()
        app.add_routes(
            [web.get("/metrics", self._scrape), web.get("/healthz", self._health), web.get("/readyz", self._readiness)]
        )
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        host, port = self._options.metrics_host, self._options.metrics_port
        try:
            try:
                await web.TCPSite(runner, host, port).start()
            except OSError as error:
                raise StartupError(f"--metrics-port: cannot listen on {host}:{port}: {error.strerror}") from None
            yield
        finally:
            await runner.cleanup()

    async def _scrape(self, request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(self._metrics.registry), headers={"Content-Type": content_type})

    async def _health(self, _: web.Request) -> web.Response:
        return _verdict(not any(loop.done() for loop in self._loops))

    async def _readiness(self, _: web.Request) -> web.Response:
        return _verdict(bool(self._loops))


def _verdict(good: bool) -> web.Response:
    return web.Response(text="ok\n") if good else web.Response(text="not ok\n", status=HTTPStatus.SERVICE_UNAVAILABLE)
