"""What a framework's trainer gets in place of its DataLoader."""

from collections.abc import Callable, Iterator
from typing import Any

from steadystep.integrations._core.session import Session


class EpochLoader:
    """As long as a whole epoch. Each loop over it runs from where the job stands to the end of that epoch."""

    def __init__(self, session: Session, before_first_batch: Callable[[], None] = lambda: None) -> None:
        self._session, self._before_first_batch = session, before_first_batch
        self.dataset = session.dataset

    def __len__(self) -> int:
        return self._session.timeline.steps_per_epoch * self._session.feed.accumulation_steps

    def __iter__(self) -> Iterator[Any]:
        self._before_first_batch()
        yield from self._session.rest_of_epoch()
