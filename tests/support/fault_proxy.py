"""An HTTP proxy on loopback in front of a real API server, which a test can make fail."""

import contextlib
import http.client
import json
import socket
import ssl
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.apiserver import ApiServer


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    body: bytes
    client: str
    time: float


@dataclass(frozen=True)
class Fault:
    status: int | None = None  # None: no answer until the proxy is closed
    retry_after: int | None = None
    goes_through: bool = False  # the server acts on the request all the same


class FaultProxy:
    def __init__(self, server: ApiServer) -> None:
        self.fault: Callable[[Call], Fault | None] = lambda _: None
        self.calls: list[Call] = []
        self.silent_watches = False  # they stay open, and what they would deliver is lost
        self._server = server
        self._context = ssl.create_default_context(cafile=server.certificate)
        self._watches: dict[BaseHTTPRequestHandler, socket.socket] = {}
        self._closed = threading.Event()
        relay = self._relay

        class Handler(BaseHTTPRequestHandler):
            disable_nagle_algorithm = True

            def do_GET(self) -> None:
                with contextlib.suppress(OSError, http.client.HTTPException):
                    relay(self)

            do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

            def log_message(self, *_: object) -> None:
                pass

        self._listener = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self._listener.request_queue_size = 128
        self._listener.server_bind()
        self._listener.server_activate()
        self.port = self._listener.server_port
        threading.Thread(target=self._listener.serve_forever, args=(0.05,)).start()

    @property
    def open_watches(self) -> int:
        return len(self._watches)

    def end_watches(self, code: int | None = None) -> None:
        """With an error event of this code, such as 410 for one that has expired."""
        for handler, upstream in list(self._watches.items()):
            self._watches.pop(handler, None)
            with contextlib.suppress(OSError, ValueError):
                if code:
                    handler.wfile.write(json.dumps({"type": "ERROR", "object": _status(code)}).encode() + b"\n")
                socket.socket.shutdown(upstream, socket.SHUT_RDWR)

    def close(self) -> None:
        self._closed.set()
        self._listener.shutdown()
        self._listener.server_close()
        self.end_watches()

    def _relay(self, handler: BaseHTTPRequestHandler) -> None:
        body = handler.rfile.read(int(handler.headers.get("Content-Length", 0)))
        call = Call(handler.command, handler.path, body, handler.headers["User-Agent"], time.monotonic())
        self.calls.append(call)
        fault = self.fault(call)
        upstream = http.client.HTTPSConnection("127.0.0.1", self._server.port, context=self._context)
        with contextlib.closing(upstream):
            if fault is None or fault.goes_through:
                names = ("Authorization", "Content-Type", "Accept")
                headers = {name: handler.headers[name] for name in names if name in handler.headers}
                upstream.request(call.method, call.path, body, headers)
                response = upstream.getresponse()
            if fault:
                self._fail(handler, fault)
                return
            is_watch = "watch=true" in call.path
            _begin(handler, response.status)
            if is_watch:
                self._watches[handler] = upstream.sock
            try:
                while line := response.readline():
                    if not (is_watch and self.silent_watches):
                        handler.wfile.write(line)
            finally:
                self._watches.pop(handler, None)

    def _fail(self, handler: BaseHTTPRequestHandler, fault: Fault) -> None:
        if fault.status is None:
            self._closed.wait()
            return
        _begin(handler, fault.status, fault.retry_after)
        handler.wfile.write(json.dumps(_status(fault.status)).encode())


def _begin(handler: BaseHTTPRequestHandler, status: int, retry_after: int | None = None) -> None:
    handler.send_response(status)
    handler.send_header("Content-Type", "application/json")
    if retry_after:
        handler.send_header("Retry-After", str(retry_after))
    handler.end_headers()


def _status(code: int) -> dict[str, object]:
    return {"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": "injected fault"}
