"""Ends the tries at a group that cannot be made, as with a wrong interface or a blocked port."""

import os
import time
from typing import NoReturn

from steadystep.contract.messages import MAX_TEXT, Exit, Generation, Report
from steadystep.training.link.reporter import Reporter, log

TRIES = 3
_ADVICE = (
    "The workers must reach each other on every port. Look at the network policies, and at NCCL_SOCKET_IFNAME and "
    "GLOO_SOCKET_IFNAME; `steadystep doctor` tests the network."
)


class FailedFormings:
    """Counts those in a row with the same seats. After a loss the seats change, so here nobody has been lost."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._link = reporter, reporter.link
        self._first: Generation | None = None
        self.count, self._cause = 0, ""

    def add(self, generation: Generation, fault: Exception) -> None:
        if self._first is None or self._first.seats != generation.seats:
            self._first, self.count, self._cause = generation, 0, ""
        self.count += 1
        is_own = not self._link.is_given_up()  # or a peer has failed first, and knows why
        self._cause = str(fault).strip()[:1000] if is_own else self._cause
        if self.count > 1:
            self._link.update(Report(cannot_connect=self._problem))
            if is_own:
                self._reporter.warn_once("CannotConnect", f"{self._problem} {_ADVICE}")
            time.sleep(self._link.timeouts.heartbeat)

    def clear(self) -> None:
        if self.count > 1:
            self._link.update(Report(cannot_connect=None))
        self._first, self.count = None, 0

    def are_too_many(self, rank: int, *, holds_state: bool) -> bool:
        """Joiners give up first, and the main replica last: those that remain may well reach each other."""
        rounds = 1 if not holds_state else 3 if rank < int(os.environ["LOCAL_WORLD_SIZE"]) else 2
        return self.count >= TRIES * rounds

    def give_up(self, *, holds_state: bool) -> NoReturn:
        assert self._first is not None
        message = f"{self._problem} {_ADVICE}"[:MAX_TEXT]
        log.error("steadystep: error: %s", message)
        is_joiner = not holds_state and self._first.cause != "start"
        self._link.update(Report(exit=Exit(code=1, message=message, turned_away=is_joiner)))
        raise SystemExit(1)

    @property
    def _problem(self) -> str:
        cause = f": {self._cause.rstrip('.')}" if self._cause else ""
        return f"The workers have failed to connect {self.count} times in a row{cause}."
