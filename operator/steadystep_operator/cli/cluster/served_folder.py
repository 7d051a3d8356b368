"""An output folder as `in_pod.py` serves it, over connections that may break."""

import contextlib
import errno
import hashlib
import json
import re
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import IO

from steadystep.contract.output import CHECKPOINTS, MANIFEST, UNFINISHED
from steadystep_operator.api.model import Json

_ATTEMPTS = 4  # in a row, with nothing received
_MAX_LINE_BYTES = 2**16
_MAX_PIECE_BYTES = 2**20


@dataclass(frozen=True)
class Connection:
    send: Callable[[bytes], object]
    answers: IO[bytes]


Connect = Callable[[], contextlib.AbstractContextManager[Connection]]


class ServedFolder:
    def __init__(self, place: str, connect: Connect) -> None:
        self.place, self._connect = place, connect
        self._open = contextlib.ExitStack()
        self._connection: Connection | None = None
        self._is_idle = True  # or else the rest of an answer is still to come

    def close(self) -> None:
        self._connection = None
        self._open.close()

    def files(self, folder: str = "") -> list[str]:
        return sorted({str(answer["name"]) for answer, _ in self._ask(lambda: {"list": folder}) if "name" in answer})

    def checkpoints(self) -> dict[int, str]:
        names = set(self.files(CHECKPOINTS))
        found = filter(None, (re.fullmatch(rf"({CHECKPOINTS}/step-([0-9]+))/{MANIFEST}", name) for name in names))
        return {int(one[2]): one[1] for one in found if f"{one[1]}/{UNFINISHED}" not in names}

    def read(self, name: str) -> tuple[int, Generator[bytes, None, None]]:
        request: Json = {"read": name, "start": 0, "size": None}
        answers = self._ask(lambda: request)
        request["size"] = int(next(answers)[0]["size"])

        def pieces() -> Generator[bytes, None, None]:
            digest = hashlib.sha256()
            for answer, data in answers:
                digest.update(data)
                request["start"] += len(data)
                if answer.get("done") and answer["sha256"] != digest.hexdigest():
                    raise OSError(errno.EIO, "what has arrived does not match its checksum", name)
                yield data

        return request["size"], pieces()

    def _ask(self, request: Callable[[], Json]) -> Generator[tuple[Json, bytes], None, None]:
        """After a break it asks again, for what `request` gives by then."""
        failures = 0
        while True:
            try:
                for answer, data in self._exchange(request()):
                    failures = 0 if data else failures
                    yield answer, data
                return
            except ConnectionError:
                self.close()
                if (failures := failures + 1) == _ATTEMPTS:
                    raise

    def _exchange(self, request: Json) -> Generator[tuple[Json, bytes], None, None]:
        if self._connection is None or not self._is_idle:
            self.close()
            self._connection = self._open.enter_context(self._connect())
        connection, self._is_idle = self._connection, False
        connection.send(json.dumps(request).encode() + b"\n")
        while not self._is_idle:
            answer, data = _receive(connection.answers)
            self._is_idle = bool(answer.get("done"))
            if "errno" in answer:
                # That is how NFS tells of a file that was removed while it was open.
                number = errno.ENOENT if answer["error"] == "Stale file handle" else answer["errno"]
                raise OSError(number, answer["error"], request.get("read", request.get("list")) or None)
            yield answer, data


def _receive(stream: IO[bytes]) -> tuple[Json, bytes]:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        answer = json.loads(stream.readline(_MAX_LINE_BYTES))
        if 0 <= answer["bytes"] <= _MAX_PIECE_BYTES and len(data := stream.read(answer["bytes"])) == answer["bytes"]:
            return answer, data
    raise ConnectionError("the pod's answer breaks off")
