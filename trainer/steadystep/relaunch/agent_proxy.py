"""Stands in for the agent towards one launch of the script."""

import contextlib
import hmac
import secrets
import socket
import threading

from steadystep.agent.hang_detection import HangDetector
from steadystep.contract.messages import MAX_MESSAGE_BYTES, Generation, Handover, Hello, Message, Report, decode, encode
from steadystep.training.link.elastic import ElasticLink

_DRAIN_SECONDS = 1.0


class AgentProxy:
    """Makes the script's reports the standby's own."""

    def __init__(self, link: ElasticLink, generation: Generation) -> None:
        self.script_pid: int | None = None  # once it has connected
        self.handover: Handover | None = None
        self.hang_detector = HangDetector(link.timeouts)
        self._link, self._secret = link, secrets.token_hex(16)
        self._told: list[Message] = [generation]
        self._script: socket.socket | None = None
        self._sending = threading.Lock()
        self._closing = False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    @property
    def address(self) -> str:
        return f"{self._listener.getsockname()[1]}:{self._secret}"

    def tell(self, message: Message) -> None:
        """Once, however often it is called."""
        with self._sending, contextlib.suppress(OSError):
            if message not in self._told:
                self._told.append(message)
                if self._script:
                    self._script.sendall(encode(message))

    def close(self) -> None:
        """Call once the script has ended. Waits for its last words."""
        self._closing = True
        with contextlib.suppress(OSError):
            socket.create_connection(self._listener.getsockname()).close()  # a wait in `accept` outlasts closing
        self._thread.join(_DRAIN_SECONDS)
        self._listener.close()

    def _serve(self) -> None:
        with contextlib.suppress(OSError):
            while self.script_pid is None and not self._closing:
                connection, _ = self._listener.accept()
                with connection, contextlib.suppress(OSError, ValueError):
                    self._hear(connection)

    def _hear(self, connection: socket.socket) -> None:
        connection.settimeout(self._link.timeouts.silence)
        with connection.makefile("rb") as lines:
            hello = decode(lines.readline(MAX_MESSAGE_BYTES))
            if not (isinstance(hello, Hello) and hmac.compare_digest(hello.token.encode(), self._secret.encode())):
                return
            connection.settimeout(None)
            with self._sending:
                self._script, self.script_pid = connection, hello.pid
                connection.sendall(b"".join(map(encode, self._told)))
            for line in lines:
                if isinstance(report := decode(line), Report):
                    self.hang_detector.reset()
                    self.handover = report.handover
                    self._link.stopping |= report.stopping
                    self._link.update(report.updated(Report(handover=None)))
