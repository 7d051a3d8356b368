"""The connections between the two probes: one each way, since a firewall may close only one."""

import json
import select
import socket
import time
from pathlib import Path
from typing import Any

from steadystep.contract.doctor import Address, Finding

_CONNECT_SECONDS = 8  # a new pod's NetworkPolicy can take a few to be in force
_POLL_SECONDS = 0.1
_OPEN_PORTS = (
    "Let a job's workers reach each other on every TCP port: they choose theirs as they start. Look at the "
    "namespace's NetworkPolicies, and at the firewalls and security groups between the nodes."
)


class Blocked(Exception):
    def __init__(self, address: Address, error: OSError) -> None:
        self.finding = Finding(
            check="ports",
            status="failed",
            message=f"TCP port {address.port} of {address.host} is blocked: {error.strerror or error}",
            advice=_OPEN_PORTS,
            facts={"host": address.host, "port": address.port},
        )


def listen(host: str) -> socket.socket:
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def await_address(file: Path) -> Address:
    """The doctor writes it once both probes listen."""
    while not (file.exists() and (text := file.read_text())):
        time.sleep(_POLL_SECONDS)
    return Address.model_validate_json(text)


class Peer:
    """Its waits have no limit of their own: the probe has one."""

    def __init__(self, listener: socket.socket, address: Address) -> None:
        self._outgoing = _connect(address)
        self._incoming = listener.accept()[0]
        self._lines = self._incoming.makefile("rb", buffering=0)

    def exchange(self, value: Any) -> Any:
        """Returns what the other side has given."""
        self._outgoing.sendall(json.dumps(value).encode() + b"\n")
        if not (line := self._lines.readline()):
            raise ConnectionError("the other probe has ended")
        return json.loads(line)

    def is_waiting(self) -> bool:
        """Whether the other side has reached its next exchange."""
        return bool(select.select([self._incoming], [], [], 0)[0])

    def close(self) -> None:
        for one in (self._outgoing, self._lines, self._incoming):
            one.close()


def _connect(address: Address) -> socket.socket:
    deadline = time.monotonic() + _CONNECT_SECONDS
    while True:
        try:
            return socket.create_connection((address.host, address.port), timeout=_CONNECT_SECONDS / 2)
        except OSError as error:
            if time.monotonic() > deadline:
                raise Blocked(address, error) from None
            time.sleep(_POLL_SECONDS)
