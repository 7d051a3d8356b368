"""The coordinator's standing connection to one agent."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from steadystep.contract import env, messages
from steadystep.contract.messages import PROTOCOL_VERSION, Count, Generation, Hello, Report, encode
from steadystep.contract.model import JsonModel
from steadystep.contract.timeouts import Timeouts

log = logging.getLogger(__name__)

_REDIAL_SECONDS = 0.2
_DIAL_TIMEOUT_SECONDS = 2.0
# A pod that floods its connection slows only itself.
_SECONDS_A_REPORT = 0.005
_SECONDS_A_BYTE = 1e-6
_FIRST_ANSWER_SECONDS = 60.0  # for a new agent to start listening


@dataclass(frozen=True)
class Endpoint:
    host: str
    token: str = field(repr=False)
    port: int = env.AGENT_PORT


class _Envelope(JsonModel):
    """What can be read of a report of any release."""

    protocol: Count = PROTOCOL_VERSION


class AgentConnection:
    """Dials until closed, keeps the newest report, and delivers the newest generation."""

    def __init__(
        self,
        endpoint: Endpoint,
        on_change: Callable[[], None],
        on_progress: Callable[[], None],
        timeouts: Timeouts,
        *,
        expected: bool,
    ) -> None:
        """`expected`: the agent is known to have been up, so it gets no time to start."""
        self.endpoint = endpoint
        self.report: Report | None = None
        self.protocol = PROTOCOL_VERSION  # the agent's, once it has spoken
        self._timeouts = timeouts
        self._ready_seconds = 0.0
        self._on_change, self._on_progress = on_change, on_progress
        self._silence_left = timeouts.silence if expected else _FIRST_ANSWER_SECONDS
        self._line = b""  # that the report was read from
        self._quiet_seconds = 0.0  # on the present connection
        self._generation: Generation | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._tasks = [asyncio.create_task(self._stay_connected()), asyncio.create_task(self._keep_time())]

    @property
    def silent(self) -> bool:
        return self._silence_left <= 0

    @property
    def has_waited(self) -> bool:
        return self._ready_seconds >= self._timeouts.slow_joiner

    def send(self, generation: Generation) -> None:
        if self._generation is None or generation.number > self._generation.number:
            self._generation = generation
            if self._writer:
                self._writer.write(encode(generation))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _stay_connected(self) -> None:
        while not (self.report and self.report.exit):
            try:
                await self._converse()
            except OSError:
                pass  # only silence counts: a connection may drop while the agent is well
            except ValueError as error:
                log.warning("Dropping a bad message from the agent at %s: %.200r", self.endpoint.host, str(error))
                await asyncio.sleep(self._timeouts.silence)
            await asyncio.sleep(_REDIAL_SECONDS)

    async def _converse(self) -> None:
        async with asyncio.timeout(_DIAL_TIMEOUT_SECONDS):
            reader, writer = await asyncio.open_connection(
                self.endpoint.host, self.endpoint.port, limit=messages.MAX_MESSAGE_BYTES
            )
        with contextlib.closing(writer):
            writer.write(encode(Hello(token=self.endpoint.token)))
            if self._generation:
                writer.write(encode(self._generation))
            self._writer, self._quiet_seconds, due = writer, 0, 0.0
            try:
                # Heartbeats are most of an operator's work, so one sets no timer.
                while (line := await reader.readline()).endswith(b"\n"):
                    if self._receive(line).exit:
                        return  # hanging up tells the agent that its last report has arrived
                    if (early := due - time.monotonic()) > 0:
                        await asyncio.sleep(early)
                    due = time.monotonic() + _SECONDS_A_REPORT + len(line) * _SECONDS_A_BYTE
            finally:
                self._writer = None

    def _receive(self, line: bytes) -> Report:
        report = self.report if self.report and line == self._line else self._decode(line)
        if not isinstance(report, Report):
            raise ValueError(f"expected a report, not a {report.kind}")
        is_news = (report is not self.report and report != self.report) or self.silent
        is_progress = is_news and not self.silent and _but_progress(report) == _but_progress(self.report)
        self.report, self.protocol, self._line = report, report.protocol, line
        self._silence_left, self._quiet_seconds = self._timeouts.silence, 0
        if is_progress:
            self._on_progress()
        elif is_news:
            self._on_change()
        return report

    def _decode(self, line: bytes) -> messages.Message:
        try:
            return messages.decode(line)
        except ValueError:
            if (protocol := _Envelope.model_validate_json(line).protocol) > self.protocol:
                self.protocol = protocol
                self._on_change()
            raise

    async def _keep_time(self) -> None:
        # Counting ticks, not reading a clock: if this process is stalled, that is no fault of the agent.
        tick = self._timeouts.heartbeat
        while True:
            await asyncio.sleep(tick)
            before = self.silent, self.has_waited
            self._silence_left -= tick
            self._quiet_seconds += tick
            if self._writer and self._quiet_seconds > self._timeouts.silence / 2:
                self._writer.transport.abort()  # and dial again
            if self.report and self.report.phase == "ready":
                self._ready_seconds += tick
            if (self.silent, self.has_waited) != before:
                self._on_change()


def _but_progress(report: Report | None) -> object:
    return report and vars(report) | {"progress": None}
