"""Keeps the workers' output in the output folder. A worker only ever adds to memory, so storage cannot hold it up."""

import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from steadystep.contract import env
from steadystep.contract.output import LOG_HEADER, LOGS, LogName
from steadystep.contract.settings import SettingError
from steadystep.store import Location, job_output

PART_BYTES = 2**18
PARTS_OF_A_WORKER = 16
PARTS_OF_A_JOB = 1024
_FOLDER_SECONDS, _STORE_SECONDS = 1, 5  # between writes. A store cannot append, so it gets a whole part each time


@dataclass
class _Part:
    name: str
    text: bytearray = field(default_factory=lambda: bytearray(LOG_HEADER))
    written: int = 0


class WorkerLog:
    def __init__(self, replica: str, local_rank: int) -> None:
        self._replica, self._local_rank = replica, local_rank
        self._lock = threading.Lock()  # never held while writing
        self._parts = 0
        self._held: deque[_Part] = deque(maxlen=PARTS_OF_A_WORKER)  # the newest, and those that storage has yet to take
        self._stored: deque[str] = deque()

    def add(self, lines: bytes) -> None:
        with self._lock:
            now = datetime.now(UTC)
            stamp = now.strftime("%Y-%m-%dT%H:%M:%S.%fZ ").encode()
            text = stamp + lines[:-1].replace(b"\n", b"\n" + stamp) + b"\n"
            while text:
                if self._held and (end := text.rfind(b"\n", 0, PART_BYTES - len(self._held[-1].text)) + 1):
                    self._held[-1].text += text[:end]
                    text = text[end:]
                else:
                    self._parts += 1
                    began = now.strftime("%Y%m%dT%H%M%S.%fZ")
                    self._held.append(_Part(str(LogName(began, self._replica, self._local_rank, self._parts))))

    def write(self, folder: Location) -> bool:
        """Returns whether it has made a file."""
        with self._lock:
            due = [(part, bytes(part.text)) for part in self._held if part.written < len(part.text)]
        has_new = any(not part.written for part, _ in due)
        for part, text in due:
            if part.name not in self._stored:
                if len(self._stored) == PARTS_OF_A_WORKER:
                    (folder / self._stored[0]).unlink(missing_ok=True)
                    self._stored.popleft()
                self._stored.append(part.name)
            _extend(folder / part.name, text)
            part.written = len(text)
        with self._lock:
            while len(self._held) > 1 and self._held[0].written == len(self._held[0].text):
                self._held.popleft()
        return has_new


class KeptLogs:
    def __init__(self, variables: Mapping[str, str], workers: int) -> None:
        self._env, self._closing = variables, threading.Event()
        self._logs: list[WorkerLog] = []
        self._thread = threading.Thread(target=self._run, daemon=True)
        if env.job_settings(variables).shared_output and env.NO_LOGS not in variables:
            self._logs = [WorkerLog(variables[env.MEMBER], rank) for rank in range(workers)]
            self._thread.start()

    def add(self, local_rank: int, lines: bytes) -> None:
        if self._logs:
            self._logs[local_rank].add(lines)

    def close(self, patience: float) -> None:
        self._closing.set()
        if self._logs:
            self._thread.join(patience)

    def _run(self) -> None:
        interval = _STORE_SECONDS if env.job_settings(self._env).output_uri else _FOLDER_SECONDS
        is_last = has_complained = False
        while not is_last:
            is_last = self._closing.wait(interval)
            try:
                self._write(job_output(self._env) / LOGS)
            except (OSError, SettingError) as error:
                if not has_complained:
                    has_complained = True
                    with contextlib.suppress(OSError):  # not by `print`, whose lock this thread could die holding
                        os.write(sys.stderr.fileno(), f"steadystep: logs cannot be kept for now: {error}\n".encode())

    def _write(self, folder: Location) -> None:
        made = [log.write(folder) for log in self._logs]
        if any(made):
            names = sorted(path.name for path in folder.iterdir() if LogName.parse(path.name))
            for name in names[:-PARTS_OF_A_JOB]:
                (folder / name).unlink(missing_ok=True)


def _extend(path: Location, text: bytes) -> None:
    """From wherever the file ends: the last write may have been cut short, or a peer may have pruned it."""
    if isinstance(path, Path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(text[os.fstat(file.fileno()).st_size :])
    else:
        path.write_bytes(text)
