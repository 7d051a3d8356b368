"""The time for which one replica acts on jobs. Nothing that it holds in memory outlives it."""

import asyncio
import logging
import time
from collections import Counter

from steadystep_operator.kube.client.cache import Cache
from steadystep_operator.kube.client.gateway import ApiError, Gateway
from steadystep_operator.kube.controller.reconciler import Reconciler
from steadystep_operator.kube.controller.workqueue import WorkQueue
from steadystep_operator.kube.options import OperatorOptions
from steadystep_operator.kube.runtime.metrics import Metrics

log = logging.getLogger(__name__)

_CONCURRENT_RECONCILES = 16
_MAX_RETRY_SECONDS = 15


class Leader:
    def __init__(self, cache: Cache, gateway: Gateway, metrics: Metrics, options: OperatorOptions) -> None:
        self.queue = WorkQueue()
        self.reconciler = Reconciler(cache, gateway, self.queue, options, time.time)
        self._cache = cache
        self._metrics = metrics
        self._failures: Counter[str] = Counter()

    async def run(self) -> None:
        """Until cancelled. The agents' connections are dropped first, without waiting for any request."""
        loops: list[asyncio.Task[None]] = []
        try:
            await self.reconciler.survey()
            for uid in self._cache.jobs:
                self.queue.add(uid)
            log.info("Following %d jobs on %d nodes", len(self._cache.jobs), len(self._cache.nodes))
            loops += [asyncio.create_task(self._work()) for _ in range(_CONCURRENT_RECONCILES)]
            loops.append(asyncio.create_task(self.reconciler.allocation_loop.run()))
            for loop in (await asyncio.wait(loops, return_when=asyncio.FIRST_EXCEPTION))[0]:
                loop.result()
        finally:
            for loop in loops:
                loop.cancel()
            self.reconciler.close()
            self.queue.close()
            if loops:
                await asyncio.wait(loops, timeout=1)

    def revisit_all(self) -> None:
        for uid in self._cache.jobs:
            self.queue.add_paced(uid)

    async def _work(self) -> None:
        while True:
            uid = await self.queue.take()
            try:
                with self._metrics.reconcile_seconds.time():
                    await self.reconciler.reconcile(uid)
            except Exception as error:  # whatever is wrong with one job, the others go on
                stored = self._cache.jobs.get(uid)
                log.error("%s: %r", stored.ref if stored else uid, error, exc_info=not isinstance(error, ApiError))
                self._metrics.reconcile_errors.inc()
                self._failures[uid] += 1
                self.queue.retry(uid, min(0.1 * 2 ** min(self._failures[uid], 10), _MAX_RETRY_SECONDS))
            else:
                del self._failures[uid]
                self.queue.done(uid)
            await asyncio.sleep(0)  # a reconcile with nothing to write never yields
