"""An object or a prefix in a bucket, with as much of pathlib's Path as a run's readers use."""

import contextlib
import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, NamedTuple, TypeAlias, cast

from steadystep.store.client import Conflict, client, os_errors
from steadystep.store.streams import PART_BYTES, RangeReader, Upload

Version: TypeAlias = dict[str, str]  # what the store knows one state of an object by; empty if there is no object

_RANGE_BYTES, _RANGES_AT_ONCE = 2**22, 8
_QUICK_BYTES = 2**20


class Stat(NamedTuple):
    st_size: int
    version: Version


@dataclass(frozen=True, order=True)
class ObjectPath:
    bucket: str  # with its scheme
    key: str

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str) -> "ObjectPath":
        return ObjectPath(self.bucket, f"{self.key}/{name}".removeprefix("/"))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> "ObjectPath":
        return ObjectPath(self.bucket, self.key.rpartition("/")[0])

    def absolute(self) -> "ObjectPath":
        return self

    resolve = absolute

    def stat(self) -> Stat:
        with os_errors(str(self)):
            found = client(self.bucket).head(self.key)
        return Stat(found["size"], _version(found))

    def version(self) -> Version:
        try:
            return self.stat().version
        except FileNotFoundError:
            return {}

    def exists(self) -> bool:
        """Of an object. A prefix is not one."""
        return bool(self.version())

    def iterdir(self) -> Iterator["ObjectPath"]:
        with os_errors(str(self)):
            found = client(self.bucket).list_with_delimiter(self.key or None)
        keys = [*found["common_prefixes"], *(one["path"] for one in found["objects"])]
        return (ObjectPath(self.bucket, key) for key in keys if key != self.key)

    def objects(self) -> list["ObjectPath"]:
        """All below this prefix, at any depth."""
        return list(self.sizes())

    def sizes(self) -> dict["ObjectPath", int]:
        """Of those objects."""
        with os_errors(str(self)):
            found = client(self.bucket).list(self.key).collect()
        return {ObjectPath(self.bucket, one["path"]): one["size"] for one in found}

    def read_with_version(self) -> tuple[bytes, Version]:
        with os_errors(str(self)):
            found = client(self.bucket).get(self.key)
            version = _version(found.meta)
            return bytes(found.bytes()), version

    def read_bytes(self) -> bytes:
        """For small objects."""
        return self.read_with_version()[0]

    def open(self, mode: Literal["rb"], buffering: int = _RANGE_BYTES * _RANGES_AT_ONCE) -> BinaryIO:
        """A read fails once the object has been replaced, so two versions are never mixed."""
        size, version = self.stat()

        def part(start: int, end: int) -> bytes:
            options = {"range": (start, end), "if_match": version["e_tag"]}
            with os_errors(str(self)):
                return bytes(client(self.bucket, bulk=True).get(self.key, options=options).bytes())

        def read(start: int, end: int) -> bytes:
            starts = range(start, end, _RANGE_BYTES)
            with ThreadPoolExecutor(_RANGES_AT_ONCE) as pool:  # one connection gets only a part of the bandwidth
                return b"".join(pool.map(part, starts, [*starts[1:], end]))

        most = _RANGE_BYTES * _RANGES_AT_ONCE
        return io.BufferedReader(RangeReader(lambda: size, read, most), min(size + 1, buffering))

    def write_bytes(self, data: bytes, *, over: Version | None = None) -> Version:
        """With `over`, only if that is still its version. Raises Conflict if not."""
        mode = "overwrite" if over is None else over or "create"
        store = client(self.bucket, bulk=len(data) > _QUICK_BYTES)
        try:
            with os_errors(str(self)):
                return _version(store.put(self.key, data, mode=mode, use_multipart=False))
        except FileNotFoundError as error:
            if over:  # some stores answer so when the object has been deleted
                raise Conflict(*error.args) from None
            raise

    @contextlib.contextmanager
    def create(self, check: Callable[[], None] | None = None) -> Iterator[BinaryIO]:
        """An object of any size, in bounded memory. It appears whole, or not at all.

        `check` is called just before it appears. One of a single part then also needs the object to be as it was
        before the check; the stores' client has no such condition for several parts.
        """
        upload = Upload(self._open_parts, str(self))
        yield cast(BinaryIO, upload)
        over = self.version() if check else None
        if check:
            check()
        if (data := upload.finish()) is not None:
            self.write_bytes(data, over=over)

    def unlink(self, missing_ok: bool = True) -> None:
        """A store does not tell whether it was missing."""
        with contextlib.suppress(FileNotFoundError), os_errors(str(self)):
            client(self.bucket).delete(self.key)

    def _open_parts(self) -> Any:
        from obstore import open_writer

        return open_writer(client(self.bucket, bulk=True), self.key, buffer_size=PART_BYTES, max_concurrency=3)


def _version(found: Any) -> Version:
    return {name: found[name] for name in ("e_tag", "version") if found.get(name)}
