"""Tells a `break` out of the training loop from an exception in its body.

Python closes a generator in the same way for both. But a `break` must complete the run, and an exception must not.
"""

import dis
import gc
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType

_RAISING = {dis.opmap["RERAISE"], dis.opmap["RAISE_VARARGS"]}


def conclude_after_break(closer: FrameType | None, conclude: Callable[[], None]) -> None:
    """For a generator that is being closed. If concluding fails, or the worker has to leave, the process ends here."""
    if is_unwinding(closer):
        return
    # Python ignores what a generator raises while it is closed, and the script would go on as if all were well.
    try:
        conclude()
    except SystemExit as leaving:
        code = leaving.code if isinstance(leaving.code, int) else 1
    except Exception:
        traceback.print_exc()
        code = 1
    else:
        return
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def loop_frame(frame: FrameType | None) -> FrameType | None:
    """The script's own, outside any generators that pass the steps on, such as tqdm's."""
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


def is_unwinding(closer: FrameType | None) -> bool:
    """Whether an exception is on its way through the frame that closes the generator, or the program has ended."""
    if (frame := loop_frame(closer)) is None:
        return True
    if frame.f_code.co_code[frame.f_lasti] in _RAISING:
        return True
    # Python makes the traceback entry of the failing instruction before it drops the loop's iterator.
    return any(
        isinstance(entry, TracebackType) and entry.tb_lasti == frame.f_lasti for entry in gc.get_referrers(frame)
    )
