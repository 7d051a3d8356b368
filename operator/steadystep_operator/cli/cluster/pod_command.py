"""A command that runs in a pod, as under `kubectl exec`."""

import io
import json
from typing import Any

from kubernetes.stream.ws_client import ERROR_CHANNEL, STDERR_CHANNEL, STDIN_CHANNEL, STDOUT_CHANNEL
from websocket import ABNF, WebSocket, WebSocketException

_SILENCE_SECONDS = 60
_MAX_COMPLAINT = 300


class PodCommand(io.RawIOBase):
    """Its standard output and input. The client's own class for this would buffer all that arrives.

    The command is meant to outlive the connection, so its end raises ConnectionError like any other break.
    """

    def __init__(self, socket: WebSocket) -> None:
        self._socket, self._unread, self._complaint = socket, memoryview(b""), ""
        socket.settimeout(_SILENCE_SECONDS)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._unread:
            self._receive()
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def send(self, data: bytes) -> None:
        try:
            self._socket.send_binary(bytes([STDIN_CHANNEL]) + data)
        except (WebSocketException, OSError) as error:
            raise ConnectionError(str(error)) from None

    def close(self) -> None:
        self._socket.shutdown()  # type: ignore[no-untyped-call]
        super().close()

    def _receive(self) -> None:
        try:
            kind, frame = self._socket.recv_data()
        except (WebSocketException, OSError) as error:
            raise ConnectionError(self._complaint or str(error)) from None
        if kind == ABNF.OPCODE_CLOSE:
            raise ConnectionError(self._complaint or "the connection was closed")
        channel, data = frame[0] if frame else None, memoryview(frame)[1:]
        if channel == STDOUT_CHANNEL:
            self._unread = data
        elif channel == STDERR_CHANNEL:
            self._complaint = (self._complaint + str(data, errors="replace"))[-_MAX_COMPLAINT:]
        elif channel == ERROR_CHANNEL and data:
            raise ConnectionError(self._complaint or json.loads(bytes(data)).get("message", "the command has ended"))
