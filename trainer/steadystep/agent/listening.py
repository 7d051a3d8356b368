"""A server that hears only from those who open with its token."""

import asyncio
import contextlib
import hmac
import socket
from collections.abc import AsyncIterator, Awaitable, Callable

from steadystep.contract.messages import MAX_MESSAGE_BYTES, Hello, Message, decode

Handler = Callable[[Hello, AsyncIterator[Message], asyncio.StreamWriter], Awaitable[None]]


async def serve(listener: socket.socket, token: str, handler: Handler, hello_seconds: float) -> asyncio.Server:
    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # A malformed or oversized line ends its own connection and nothing else.
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, asyncio.CancelledError):
            writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            hello = decode(await asyncio.wait_for(reader.readline(), hello_seconds))
            if isinstance(hello, Hello) and hmac.compare_digest(hello.token.encode(), token.encode()):
                await handler(hello, _messages(reader), writer)

    return await asyncio.start_server(greet, sock=listener, limit=MAX_MESSAGE_BYTES)


async def _messages(reader: asyncio.StreamReader) -> AsyncIterator[Message]:
    while (line := await reader.readline()).endswith(b"\n"):
        yield decode(line)
