"""Keys that await a reconcile. A key waits once however often it is added, and is never worked on twice at once."""

import asyncio

_PACE_SECONDS = 0.01


class WorkQueue:
    def __init__(self) -> None:
        self._ready: asyncio.Queue[str] = asyncio.Queue()
        self._waiting: set[str] = set()
        self._busy: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._paced: dict[str, None] = {}  # in order
        self._pacer: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, key: str) -> None:
        if key not in self._waiting:
            self._waiting.add(key)
            if key not in self._busy:
                self._ready.put_nowait(key)

    def add_paced(self, key: str) -> None:
        """For routine work, which is let in one key at a time, so that other news never queues behind it all."""
        self._paced[key] = None
        if not self._pacer:
            self._let_in()

    def add_after(self, key: str, seconds: float) -> None:
        """Replaces the key's earlier timer."""
        if timer := self._timers.get(key):
            timer.cancel()
        self._timers[key] = asyncio.get_running_loop().call_later(seconds, self._ring, key)

    async def take(self) -> str:
        key = await self._ready.get()
        self._waiting.remove(key)
        self._busy.add(key)
        self._paced.pop(key, None)
        return key

    def done(self, key: str) -> None:
        self._busy.remove(key)
        if key in self._waiting:
            self._ready.put_nowait(key)

    def retry(self, key: str, seconds: float) -> None:
        """In place of `done`, after a failure: however much news there is, the key rests for this long."""
        self._waiting.add(key)
        asyncio.get_running_loop().call_later(seconds, self.done, key)

    def close(self) -> None:
        self._paced.clear()

    def _let_in(self) -> None:
        self._pacer = asyncio.get_running_loop().call_later(_PACE_SECONDS, self._let_in) if self._paced else None
        if self._paced and self._ready.empty():
            del self._paced[key := next(iter(self._paced))]
            self.add(key)

    def _ring(self, key: str) -> None:
        del self._timers[key]
        self.add(key)
