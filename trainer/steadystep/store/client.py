"""The connection to a bucket, with its failures as the OSErrors that a file system would give."""

import contextlib
import errno
import functools
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from steadystep.contract.settings import SettingError
from steadystep.store.variables import PREFIXES, check_variables

_QUICK_SECONDS, _BULK_SECONDS = 10, 90


class Conflict(OSError):
    """A conditional request found another version of the object."""


def client(bucket: str, *, bulk: bool = False) -> Any:
    """`bulk` is for requests of many megabytes. Credentials and the endpoint come from the environment."""
    variables = frozenset(item for item in os.environ.items() if item[0].startswith(tuple(PREFIXES.values())))
    return _client(bucket, _BULK_SECONDS if bulk else _QUICK_SECONDS, variables)


@functools.lru_cache(maxsize=16)
def _client(bucket: str, seconds: int, variables: frozenset[tuple[str, str]]) -> Any:
    """Not for a process that is forked after a request: obstore hangs there."""
    check_variables(bucket, dict(variables))
    try:
        from obstore.exceptions import BaseError
        from obstore.store import from_url
    except ImportError:
        raise SettingError(bucket, "object storage needs the package obstore: pip install obstore") from None
    limit = timedelta(seconds=seconds)
    try:
        return from_url(
            bucket,
            # Only an endpoint that the user has named can be plain HTTP.
            client_options={"timeout": limit, "allow_http": True},
            retry_config={"max_retries": 5, "retry_timeout": limit},
        )
    except (BaseError, ValueError) as error:
        raise SettingError(bucket, _summary(error)) from None


@contextlib.contextmanager
def os_errors(name: str) -> Iterator[None]:
    """A ConnectionError is one that may pass."""
    try:
        yield
    except Exception as error:
        raise _as_os_error(error, name) from None
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # the client's Rust code exports no such class
            raise
        raise SettingError(
            name, "no request can be made of the store's endpoint, region and keys; check them"
        ) from None


def _as_os_error(error: Exception, name: str) -> Exception:
    if isinstance(error, SettingError) or getattr(error, "filename", None):
        return error
    from obstore import exceptions

    summary = _summary(error)
    status = int(found[1]) if (found := re.search(r"status(?: code:)? (\d{3})\b", summary)) else None
    if isinstance(error, exceptions.PreconditionError | exceptions.AlreadyExistsError):
        return Conflict(errno.EEXIST, "another writer has changed it", name)
    if isinstance(error, exceptions.NotFoundError | FileNotFoundError) or status == 404:
        return FileNotFoundError(errno.ENOENT, "there is no such bucket or object", name)
    if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError) or status in (401, 403):
        return PermissionError(errno.EACCES, "the store refuses these credentials, or they lack the right", name)
    if isinstance(error, exceptions.NotSupportedError | NotImplementedError) or status in (400, 405, 501):
        return OSError(errno.ENOTSUP, summary, name)
    if isinstance(error, exceptions.BaseError | OSError):
        return ConnectionError(errno.EIO, summary, name)
    return error


def _summary(error: Exception) -> str:
    """Without the library's debugging text, and without a query, which may hold a token."""
    text = " ".join(str(error).partition("\n\nDebug source")[0].split())
    return re.sub(r"\?\S+=\S+", "", text)[:400]
