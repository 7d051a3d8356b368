"""Leader election over a Lease. Clocks are never compared: each replica times what it sees on its own."""

import asyncio
import logging
import math
import secrets
import socket
import threading
import time
from collections.abc import Coroutine
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

from steadystep_operator.api.model import Json
from steadystep_operator.kube.client.gateway import ApiError, Gateway
from steadystep_operator.kube.options import LeaseName, OperatorTimeouts

log = logging.getLogger(__name__)

_ACTING_SHARE = 2 / 3  # of the Lease's time, so that the leader has stopped before a standby starts
_REQUEST_SECONDS = 4.0


class Lease:
    def __init__(self, gateway: Gateway, name: LeaseName, timeouts: OperatorTimeouts) -> None:
        """Takes the gateway over. The caller's loop sets off each renewal, so a replica that hangs loses the Lease."""
        self._gateway, self._name, self._timeouts = gateway, name, timeouts
        # A loop and a thread of their own, so that its requests do not queue behind thousands of agents' reports.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="lease", daemon=True).start()
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._acting_until = -math.inf
        self._rival_record: Json | None = None
        self._rival_until = -math.inf

    @property
    def held(self) -> bool:
        return time.monotonic() < self._acting_until

    async def check_access(self) -> None:
        await self._aside(self._read())

    async def close(self) -> None:
        await self._aside(self._gateway.close())

    async def acquire(self) -> None:
        await self._aside(self._bid(_REQUEST_SECONDS))
        while not self.held:
            await asyncio.sleep(self._timeouts.renewal / 2)
            await self._aside(self._bid(_REQUEST_SECONDS))
        log.info("Leading as %s", self._identity)

    async def keep(self) -> None:
        """Returns at the moment at which this replica must stop acting."""
        while self.held:
            await asyncio.sleep(self._while_held(self._timeouts.renewal))
            if self.held:
                await self._aside(self._bid(self._while_held(_REQUEST_SECONDS)))
        log.warning("Lost the lease; standing by")

    async def release(self) -> None:
        """Call this only after all acting has stopped."""
        await self._aside(self._release())

    async def _aside(self, work: Coroutine[Any, Any, object]) -> None:
        """Cancelling this cancels the work."""
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def _read(self) -> Json | None:
        return await self._gateway.get("leases", self._name.namespace, self._name.name)

    async def _release(self) -> None:
        self._acting_until = -math.inf
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                body = await self._read()
                if body and body.get("spec", {}).get("holderIdentity") == self._identity:
                    await self._gateway.replace("leases", {**body, "spec": {**body["spec"], "holderIdentity": ""}})
        except (ApiError, TimeoutError) as error:
            log.warning("The lease was not released, and is left to expire: %r", error)

    def _while_held(self, seconds: float) -> float:
        return min(seconds, self._acting_until - time.monotonic())

    async def _bid(self, seconds: float) -> None:
        began = time.monotonic()  # no standby can have seen the write earlier
        try:
            async with asyncio.timeout(seconds):
                body = await self._read()
                if self._is_anothers(body):
                    self._acting_until = -math.inf
                    return
                await self._write(body)
            self._acting_until = began + self._timeouts.lease * _ACTING_SHARE
        except (ApiError, TimeoutError) as error:
            if not (isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT):
                log.warning("The lease could not be taken or renewed: %r", error)

    def _is_anothers(self, body: Json | None) -> bool:
        if body is not None:  # a Lease that was deleted is still its last holder's, who may not know
            record = body.get("spec", {})
            if record.get("holderIdentity") in (None, "", self._identity):
                self._rival_record, self._rival_until = None, -math.inf
            elif record != self._rival_record:
                self._rival_record = record
                self._rival_until = time.monotonic() + record.get("leaseDurationSeconds", self._timeouts.lease)
        return time.monotonic() < self._rival_until

    async def _write(self, body: Json | None) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        record = body.get("spec", {}) if body else {}
        if record.get("holderIdentity") != self._identity:
            record = {"acquireTime": now, "leaseTransitions": record.get("leaseTransitions", -1) + 1}
        record |= {"holderIdentity": self._identity, "leaseDurationSeconds": self._timeouts.lease, "renewTime": now}
        if body:
            await self._gateway.replace("leases", {**body, "spec": record})
        else:
            metadata = {"namespace": self._name.namespace, "name": self._name.name}
            await self._gateway.create("leases", {"metadata": metadata, "spec": record})
