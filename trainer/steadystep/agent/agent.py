"""Runs a replica's workers, and carries news between them and the coordinator."""

import asyncio
import contextlib
import functools
import os
import secrets
import signal
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from steadystep.agent.kept_logs import KeptLogs
from steadystep.agent.listening import serve
from steadystep.agent.own_files import upload_folder
from steadystep.agent.summary import as_termination_message, summarize
from steadystep.agent.worker_process import WorkerProcess, worker_env
from steadystep.contract import env
from steadystep.contract.messages import (
    MAX_MESSAGE_BYTES,
    MAX_TEXT,
    Exit,
    Generation,
    Hello,
    Message,
    Notice,
    Report,
    Stop,
    encode,
    with_notice,
)
from steadystep.contract.settings import SettingError

_FAREWELL_SECONDS = 2.0
_LAST_WRITE_SECONDS = 3.0  # for storage to take the last lines of the logs


class Agent:
    """A replica's first process: the parent of its workers, and the coordinator's peer."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        self._command = command
        self._env, self._timeouts = variables, env.timeouts(variables)
        _, workers = env.replica_shape(variables)
        self._logs = KeptLogs(variables, workers)
        self._workers = [
            WorkerProcess(self._timeouts, functools.partial(self._logs.add, rank)) for rank in range(workers)
        ]
        self._coordinator: asyncio.StreamWriter | None = None
        self._generation: Generation | None = None
        self._notices: tuple[Notice, ...] = ()
        self._stopping = False
        self._exit: Exit | None = None
        self._sent: Report | None = None
        self._last_report_delivered = asyncio.Event()

    async def run(self) -> int:
        self._listen_for_stops()
        secret, inner = secrets.token_hex(16), socket.create_server(("127.0.0.1", 0))
        servers = [
            await serve(inner, secret, self._serve_worker, self._timeouts.silence),
            await serve(self._outer_socket(), self._env[env.TOKEN], self._serve_coordinator, self._timeouts.silence),
        ]
        heartbeat = asyncio.create_task(self._beat())
        self._exit = await self._with_own_files(await self._run_workers(f"{inner.getsockname()[1]}:{secret}"))
        self._publish()
        if path := self._env.get(env.REPORT_FILE):
            with contextlib.suppress(OSError):
                Path(path).write_bytes(as_termination_message(self._report()))
        # After the report, so that neither a slow reader nor slow storage keeps the peers waiting.
        await asyncio.gather(*(worker.drain(self._timeouts.silence) for worker in self._workers))
        await asyncio.to_thread(self._logs.close, _LAST_WRITE_SECONDS)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._last_report_delivered.wait(), _FAREWELL_SECONDS)
        heartbeat.cancel()
        for server in servers:
            server.close()
        return self._exit.code

    async def _run_workers(self, address: str) -> Exit:
        async def run(rank: int, worker: WorkerProcess) -> Exit:
            ending = await worker.run(self._command, worker_env(self._env, rank, len(self._workers), address))
            return ending.model_copy(update={"output": worker.last_lines})

        runs = [asyncio.create_task(run(rank, worker)) for rank, worker in enumerate(self._workers)]
        outcome = Exit(code=0)
        for next_ending in asyncio.as_completed(runs):
            ending = await next_ending
            if ending.code and not outcome.code:
                outcome = ending  # a replica joins and leaves as a whole
                for worker in self._workers:
                    worker.signal(signal.SIGKILL)
        return outcome if outcome.code else runs[0].result()

    async def _with_own_files(self, ending: Exit) -> Exit:
        """With object storage, what the script has saved by itself would go with the pod."""
        if not (uri := env.job_settings(self._env).output_uri):
            return ending
        has_finished = not ending.code and self._report().phase == "finished"
        while True:
            try:
                await asyncio.to_thread(upload_folder, Path(self._env[env.OUTPUT_DIR]), uri)
            except (OSError, SettingError) as error:
                message = f"The script's own files cannot be uploaded: {error}"[:MAX_TEXT]
                self._notices = with_notice(self._notices, "UploadFailed", message)
                if has_finished and isinstance(error, ConnectionError) and not self._stopping:
                    await asyncio.sleep(self._timeouts.heartbeat)
                    continue
                return Exit(code=1, message=message, output=ending.output) if has_finished else ending
            return ending

    def _outer_socket(self) -> socket.socket:
        if env.LISTEN_FD in self._env:
            return socket.socket(fileno=int(self._env[env.LISTEN_FD]))
        host = self._env[env.HOST]
        return socket.create_server((host, env.AGENT_PORT), family=socket.AF_INET6 if ":" in host else socket.AF_INET)

    def _listen_for_stops(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop)
        if env.LIFELINE_FD in self._env:
            loop.add_reader(int(self._env[env.LIFELINE_FD]), self._abandon)

    def _stop(self) -> None:
        self._stopping = True
        for worker in self._workers:
            if worker.connection:
                worker.connection.write(encode(Stop()))
            else:
                worker.signal(signal.SIGTERM)  # still starting, so it has nothing to save
        self._publish()

    def _abandon(self) -> None:
        """The launcher is gone, and with it the lock on the output folder: no worker may write there any more."""
        for worker in self._workers:
            worker.signal(signal.SIGKILL)
        self._logs.close(_LAST_WRITE_SECONDS)
        os._exit(1)

    async def _serve_worker(self, hello: Hello, messages: AsyncIterator[Message], writer: asyncio.StreamWriter) -> None:
        if hello.local_rank is None or hello.local_rank >= len(self._workers):
            return
        worker = self._workers[hello.local_rank]
        worker.connection, worker.script_pid = writer, hello.pid
        if self._generation:
            writer.write(encode(self._generation))
        if self._stopping:
            writer.write(encode(Stop()))
        try:
            async for message in messages:
                if isinstance(message, Report):
                    self._collect_notices(worker.report, message)
                    worker.report = message
                    worker.hang_detector.reset()
                    self._publish()
        finally:
            worker.hung_up.set()

    async def _serve_coordinator(
        self, _: Hello, messages: AsyncIterator[Message], writer: asyncio.StreamWriter
    ) -> None:
        if self._coordinator:
            self._coordinator.close()
        self._coordinator = writer
        self._publish(even_if_unchanged=True)
        try:
            async for message in messages:
                if isinstance(message, Generation):
                    self._pass_on(message)
        finally:
            if self._coordinator is writer:
                self._coordinator = None
                if self._exit:
                    self._last_report_delivered.set()

    def _pass_on(self, generation: Generation) -> None:
        if self._generation and generation.number <= self._generation.number:
            return
        self._generation = generation
        for worker in self._workers:
            if worker.connection and not worker.hung_up.is_set():
                worker.connection.write(encode(generation))

    def _collect_notices(self, before: Report, now: Report) -> None:
        for notice in now.notices:
            if notice not in before.notices:
                self._notices = with_notice(self._notices, notice.reason, notice.message)

    def _report(self) -> Report:
        summary = summarize([worker.report for worker in self._workers])
        stopping = summary.stopping or self._stopping
        return summary.updated(Report(stopping=stopping, notices=self._notices, exit=self._exit))

    def _publish(self, *, even_if_unchanged: bool = False) -> None:
        report = self._report()
        if self._coordinator is None or (report == self._sent and not even_if_unchanged):
            return
        if self._coordinator.transport.get_write_buffer_size() > MAX_MESSAGE_BYTES:
            self._coordinator.transport.abort()  # it has stopped reading; it will dial again
        else:
            self._coordinator.write(encode(report))
            self._sent = report

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(self._timeouts.heartbeat)
            self._publish(even_if_unchanged=True)
            for worker in self._workers:
                if self._stopping and not worker.connection and not worker.was_told_to_stop:
                    worker.signal(signal.SIGTERM)  # it had not been started yet when the stop came
                if worker.has_hung():
                    worker.signal(signal.SIGKILL)
