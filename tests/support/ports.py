"""Loopback ports for servers that must be told their port before they start."""

import socket


def free_port() -> int:
    """It stays bound, or the kernel might give it to any connection first. A server's SO_REUSEADDR gets past that."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        holder.detach()
    return port
