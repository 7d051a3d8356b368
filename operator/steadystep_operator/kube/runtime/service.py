"""The operator's process: its endpoints, its picture of the cluster, and its turns as the leader."""

import asyncio
import contextlib
import gc
import logging
import signal
import sys
from collections.abc import AsyncIterator
from http import HTTPStatus

import yaml
from aiohttp import web
from kubernetes.aio.client.configuration import Configuration
from kubernetes.aio.config.config_exception import ConfigException
from prometheus_client.exposition import choose_encoder

from steadystep_operator.kube.client.cache import Cache
from steadystep_operator.kube.client.gateway import ApiError, Gateway, load_configuration
from steadystep_operator.kube.options import OperatorOptions, StartupError
from steadystep_operator.kube.runtime.leader import Leader
from steadystep_operator.kube.runtime.lease import Lease
from steadystep_operator.kube.runtime.metrics import Metrics, Reading
from steadystep_operator.kube.runtime.watches import core_apis, list_everything, optional_apis, start_watches

log = logging.getLogger(__name__)

_REVISIT_SECONDS = 60


def serve(options: OperatorOptions) -> None:
    # By default each page of a list sets off collections that go through the whole cache.
    gc.set_threshold(50_000, 20, 20)
    # After each system call the loop waits this long for the watches' thread to give up the interpreter.
    sys.setswitchinterval(0.001)
    asyncio.run(_serve(options))


async def _serve(options: OperatorOptions) -> None:
    try:
        configuration = await load_configuration()
    except (ConfigException, OSError, yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        # The last three are what the client raises for a file that is YAML but no kubeconfig.
        raise StartupError(f"no cluster to run against; set KUBECONFIG to a valid kubeconfig ({error})") from None
    running = asyncio.create_task(_Service(configuration, options).run())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await running


class _Service:
    def __init__(self, configuration: Configuration, options: OperatorOptions) -> None:
        self._options = options
        self._lease = Lease(Gateway(configuration), options.lease, options.timeouts) if options.lease else None
        self._gateway = Gateway(configuration, may_write=lambda: self._lease is None or self._lease.held)
        self._cache = Cache()
        self._leader: Leader | None = None
        self._ready = False
        self._list_due = asyncio.Event()
        self._cache.on_new_api, self._watched = self._list_due.set, set[str]()
        self._metrics = Metrics(
            statuses=lambda: self._leader.reconciler.statuses() if self._leader else (),
            gpus=lambda: self._leader.reconciler.allocation_loop.gpus() if self._leader else None,
            queue_depth=lambda: len(self._leader.queue) if self._leader else 0,
            is_leading=lambda: self._leader is not None,
        )

    async def run(self) -> None:
        try:
            async with self._endpoints():
                await self._connect()
                self._watch_new_apis()
                self._ready = True
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._relist())
                    tasks.create_task(self._revisit())
                    tasks.create_task(self._take_turns(self._lease) if self._lease else self._act())
        finally:
            if self._lease and self._ready:
                await self._lease.release()
            await self._gateway.close()
            if self._lease:
                await self._lease.close()

    async def _connect(self) -> None:
        """A server that is overloaded is waited for. Any other failure is likelier a mistake in the set-up."""
        while True:
            try:
                await list_everything(self._cache, self._gateway, self._options.namespaces)
                if self._lease:
                    await self._lease.check_access()
                return
            except ApiError as error:
                if not error.is_overload:
                    missing = error.status == HTTPStatus.NOT_FOUND
                    raise StartupError("the TrainingJob CRD is not installed" if missing else str(error)) from None
                log.warning("Waiting for the API server: %s", error)
            await asyncio.sleep(self._options.timeouts.reconnect)

    def _watch_new_apis(self) -> None:
        """Kueue, for one, may be installed after the operator."""
        served = [*core_apis(self._cache), *(api for api in optional_apis(self._cache) if api[-1].is_served)]
        if new := [api for api in served if api[2] not in self._watched]:
            start_watches(new, self._options, on_gap=self._list_due.set)
            self._watched.update(api[2] for api in new)

    async def _take_turns(self, lease: Lease) -> None:
        while True:
            await lease.acquire()
            async with asyncio.TaskGroup() as tasks:
                acting = tasks.create_task(self._take_over())
                await lease.keep()
                acting.cancel()

    async def _take_over(self) -> None:
        await self._list()  # the watches may not have shown the last leader's last pods
        await self._act()

    async def _act(self) -> None:
        self._leader = Leader(self._cache, self._gateway, self._metrics, self._options)
        try:
            await self._leader.run()
        finally:
            self._leader = None

    async def _relist(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._list_due.wait(), self._options.relist_seconds)
                await asyncio.sleep(self._options.timeouts.reconnect)  # watches start together: one list does for all
            self._list_due.clear()
            await self._list()

    async def _revisit(self) -> None:
        while True:
            await asyncio.sleep(_REVISIT_SECONDS)
            if self._leader:
                self._leader.revisit_all()

    async def _list(self) -> None:
        while True:
            try:
                await list_everything(self._cache, self._gateway, self._options.namespaces)
                return self._watch_new_apis()
            except Exception as error:
                log.error("Listing failed: %r", error, exc_info=not isinstance(error, ApiError))
                self._metrics.list_errors.inc()
            await asyncio.sleep(self._options.timeouts.reconnect)

    @contextlib.asynccontextmanager
    async def _endpoints(self) -> AsyncIterator[None]:
        app = web.Application()
        app.add_routes([web.get("/metrics", self._scrape), web.get("/{probe:healthz|readyz}", self._probe)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        host, port = self._options.metrics_host, self._options.metrics_port
        try:
            try:
                await web.TCPSite(runner, host or None, port).start()
            except OSError as error:
                raise StartupError(f"--metrics-port: cannot listen on {host}:{port}: {error.strerror}") from None
            yield
        finally:
            await runner.cleanup()

    async def _scrape(self, request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        body = await asyncio.to_thread(encode, Reading(self._metrics.registry))  # long, with many jobs
        return web.Response(body=body, headers={"Content-Type": content_type})

    async def _probe(self, request: web.Request) -> web.Response:
        """It is healthy if the event loop answers, since any loop that fails ends the process."""
        if self._ready or request.path == "/healthz":
            return web.Response(text="ok\n")
        return web.Response(text="not ok\n", status=HTTPStatus.SERVICE_UNAVAILABLE)
