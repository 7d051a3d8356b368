"""Under Relaunch, gets a process out of a framework's or FSDP2's collectives when a peer is lost."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

import torch

from steadystep.contract.messages import Report
from steadystep.training.elastic.membership import Membership
from steadystep.training.link.base import Link
from steadystep.training.link.relaunch import hand_over_on_peer_error

_POLL_SECONDS = 0.05
_UPDATE_SECONDS = 5.0  # for an update that has begun to end, so that there is a whole state to save


class Watchdog:
    """A dead peer ends the script with an error. A frozen one blocks it, and only the coordinator knows."""

    def __init__(self, link: Link, membership: Membership, device: torch.device, *, saves: bool) -> None:
        """It `saves` unless the state is sharded, and so of no use without the peers'."""
        self._link, self._membership, self._device, self._saves = link, membership, device, saves
        self._lock = threading.RLock()
        self._state_is_whole = threading.Event()
        self._updated: torch.cuda.Event | None = None  # follows the last update's kernels
        if link.relaunches:
            hand_over_on_peer_error(self._abandon)
            threading.Thread(target=self._watch, daemon=True).start()

    @contextlib.contextmanager
    def suspended(self, *, state_is_whole: bool) -> Iterator[None]:
        """Keeps the watchdog from saving meanwhile, and tells it whether it could afterwards."""
        with self._lock:
            has_changed = state_is_whole and not self._state_is_whole.is_set()
            (self._state_is_whole.set if state_is_whole else self._state_is_whole.clear)()
            try:
                yield
            finally:
                if has_changed and self._device.type == "cuda":
                    self._updated = torch.cuda.current_stream(self._device).record_event()

    @contextlib.contextmanager
    def held_off(self) -> Iterator[None]:
        with self._lock:
            yield

    def _watch(self) -> None:
        while not self._is_revoked():
            time.sleep(_POLL_SECONDS)
        self._state_is_whole.wait(_UPDATE_SECONDS if self._saves else 0)
        with contextlib.suppress(SystemExit), self._lock if self._saves else contextlib.nullcontext():
            if self._link.report.phase == "finished":
                return
            self._abandon()
        os._exit(1)

    def _is_revoked(self) -> bool:
        own, newest = self._membership.generation, self._link.generation
        return own is not None and newest is not None and newest.revokes(own)

    def _abandon(self) -> None:
        if not self._saves:  # the script may be stuck in a collective of its checkpoint, and hold the lock
            if not self._is_revoked():
                self._link.update(Report(phase="broken"))
            self._link.leave()
        # The framework's stream is stuck behind the dead collective, and so would be a copy of the state on it.
        stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        with self._lock, torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            self._membership.abandon(intact=self._state_is_whole.is_set() and self._update_has_ended())

    def _update_has_ended(self) -> bool:
        deadline = time.monotonic() + _UPDATE_SECONDS
        while self._updated and not self._updated.query():
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True
