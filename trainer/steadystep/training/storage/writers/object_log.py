"""The step log in an object store, as the file that its writer appends to."""

import threading

from steadystep.store import ObjectPath
from steadystep.store.index import BLOCK_BYTES, Blocks, StoredLog, block_path, read_log, size_of


class ObjectLog:
    """A change is made in memory. It counts once the index has what `upload` returns."""

    def __init__(self, folder: ObjectPath, writer: str, stored: StoredLog) -> None:
        self._folder, self._writer = folder, writer
        self._blocks, self._tail = stored.blocks, bytearray(stored.tail, "latin-1")
        self._next_block = 0
        self._changing = threading.Lock()  # never held during a request: training would wait for it
        self._uploading = threading.Lock()

    def size(self) -> int:
        with self._changing:
            return size_of(self._blocks) + len(self._tail)

    def read(self, start: int, end: int) -> bytes:
        with self._changing:
            blocks, tail = self._blocks, bytes(self._tail)
        return read_log(self._folder, blocks, tail, start, end)

    def append(self, data: bytes) -> None:
        with self._changing:
            self._tail += data

    def truncate(self, size: int) -> None:
        if size >= self.size():
            return
        with self._uploading:
            whole = min(size // BLOCK_BYTES, size_of(self._blocks) // BLOCK_BYTES)
            tail, kept = self.read(whole * BLOCK_BYTES, size), []
            for run in self._blocks:
                if count := min(run.count, whole):
                    kept.append(Blocks(writer=run.writer, first=run.first, count=count))
                whole -= count
            with self._changing:
                self._blocks, self._tail = tuple(kept), bytearray(tail)

    def upload(self) -> StoredLog:
        """Moves all whole blocks from the tail to the store."""
        with self._uploading:
            while len(self._tail) >= BLOCK_BYTES:
                with self._changing:
                    data = bytes(self._tail[:BLOCK_BYTES])
                # A request that failed may still arrive, so its name is not used again.
                number, self._next_block = self._next_block, self._next_block + 1
                block_path(self._folder, self._writer, number).write_bytes(data)
                with self._changing:
                    self._blocks = self._with_block(number)
                    del self._tail[:BLOCK_BYTES]
            with self._changing:
                return StoredLog(blocks=self._blocks, tail=self._tail.decode("latin-1"))

    def _with_block(self, number: int) -> tuple[Blocks, ...]:
        last = self._blocks[-1] if self._blocks else None
        if last and (last.writer, last.first + last.count) == (self._writer, number):
            return (*self._blocks[:-1], Blocks(writer=last.writer, first=last.first, count=last.count + 1))
        return (*self._blocks, Blocks(writer=self._writer, first=number, count=1))
