"""Lets a command clear up after itself when it is told to stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def stops_raised() -> Iterator[None]:
    """As SystemExit. A signal that is ignored, as under nohup, stays so."""

    def stop(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    numbers = _STOPS if threading.current_thread() is threading.main_thread() else ()
    before = {one: signal.signal(one, stop) for one in numbers if signal.getsignal(one) is not signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
