"""Changes what a framework calls, for a moment."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def patched(owner: object, **attributes: object) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(owner).pop(name, None)
        vars(owner).update(before)
