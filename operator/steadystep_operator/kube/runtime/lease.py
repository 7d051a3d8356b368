"""Leader election over a Lease. Clocks are never compared: each replica times what it sees on its own."""

import asyncio
import logging
import math
import secrets
import socket
import time
from datetime import UTC, datetime
from http import HTTPStatus

from steadystep_operator.kube.client.gateway import ApiError, Gateway
from steadystep_operator.kube.objects.resources import Json
from steadystep_operator.kube.options import LeaseName
from steadystep_operator.kube.runtime.side_loop import SideLoop

log = logging.getLogger(__name__)

LEASE_SECONDS = 15  # a standby waits this long for a renewal
ACTING_SECONDS = 10  # the leader acts this long on one, so it has stopped before a standby starts
_RENEW_SECONDS = 2.0
_POLL_SECONDS = 1.0
_REQUEST_SECONDS = 4.0


class Lease:
    def __init__(self, gateway: Gateway, name: LeaseName) -> None:
        """Takes the gateway over. The caller's loop sets off each renewal, so a replica that hangs loses the Lease."""
        self._gateway = gateway
        self._side = SideLoop("lease")
        self._name = name
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._acting_until = -math.inf
        self._rival_record: Json | None = None
        self._rival_until = -math.inf

    @property
    def held(self) -> bool:
        return time.monotonic() < self._acting_until

    async def check_access(self) -> None:
        await self._side.run(self._read())

    async def close(self) -> None:
        await self._side.run(self._gateway.close())

    async def acquire(self) -> None:
        await self._side.run(self._bid(_REQUEST_SECONDS))
        while not self.held:
            await asyncio.sleep(_POLL_SECONDS)
            await self._side.run(self._bid(_REQUEST_SECONDS))
        log.info("Leading as %s", self._identity)

    async def keep(self) -> None:
        """Returns at the moment at which this replica must stop acting."""
        while self.held:
            await asyncio.sleep(self._within_term(_RENEW_SECONDS))
            if self.held:
                await self._side.run(self._bid(self._within_term(_REQUEST_SECONDS)))
        log.warning("Lost the lease; standing by")

    async def release(self) -> None:
        """Call this only after all acting has stopped."""
        await self._side.run(self._release())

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

    def _within_term(self, seconds: float) -> float:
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
            self._acting_until = began + ACTING_SECONDS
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
                self._rival_until = time.monotonic() + record.get("leaseDurationSeconds", LEASE_SECONDS)
        return time.monotonic() < self._rival_until

    async def _write(self, body: Json | None) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        record = body.get("spec", {}) if body else {}
        if record.get("holderIdentity") != self._identity:
            record = {"acquireTime": now, "leaseTransitions": record.get("leaseTransitions", -1) + 1}
        record = {**record, "holderIdentity": self._identity, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": now}
        if body:
            await self._gateway.replace("leases", {**body, "spec": record})
        else:
            metadata = {"namespace": self._name.namespace, "name": self._name.name}
            await self._gateway.create("leases", {"metadata": metadata, "spec": record})
