"""The course of an examination: two probes, and then a job. It is the same here and on a cluster."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, get_args

from steadystep.contract.doctor import Address, Check, Finding, Message, Scale, heard_in
from steadystep_operator.api.reasons import Problem

_POLL_SECONDS = 0.4
_LINES_KEPT = 20
_READ_THE_OUTPUT = (
    "Read its output. An image needs this release of steadystep, with the extra `trainer`. If the cause is not "
    "yours to mend, send the output of `-o json` with a bug report."
)


@dataclass(frozen=True)
class Sighting:
    """How a probe or the job is doing."""

    lines: Sequence[str] = ()  # its output so far
    node: str | None = None
    succeeded: bool = False
    failed: bool = False
    problem: Problem | None = None
    advice: str | None = None  # for the problem

    @property
    def messages(self) -> list[Message]:
        return list(filter(None, map(heard_in, self.lines)))


class Site(Protocol):
    """Where the doctor's processes run."""

    def start_probes(self) -> None: ...

    def introduce(self, side: int, other: Address) -> None:
        """Tell a probe where the other one listens."""

    def start_training(self) -> None: ...

    def scale(self, replicas: int) -> None: ...

    def look(self) -> list[Sighting]:
        """At the two probes, or at the job once that has been started."""

    def events(self) -> list[str]:
        """What else may explain a failure."""

    def close(self) -> None:
        """Remove all that was made."""


class Examination:
    def __init__(self, site: Site, seconds: int, say: Callable[[str], None]) -> None:
        self.findings: list[Finding] = []
        self.output: list[str] = []  # the last lines of what has failed
        self._site, self._seconds, self._say = site, seconds, say
        self._deadline = time.monotonic() + seconds
        self._done: set[object] = set()  # what must not be said or done twice

    @property
    def passed(self) -> bool:
        return all(finding.status != "failed" for finding in self.findings)

    def run(self) -> None:
        self._say("Checking the devices, the network and the storage")
        self._site.start_probes()
        self._follow(self._introduce)
        if self.passed:
            self._say("Training through a grow, a kill and a shrink")
            self._site.start_training()
            self._follow(self._scale)
        for check in get_args(Check):
            if all(finding.check != check for finding in self.findings):
                self.findings.append(self._unanswered(check))

    def _follow(self, respond: Callable[[Sequence[Sighting]], None]) -> None:
        while not self._is_over(sightings := self._site.look()):
            respond(sightings)
            for problem in filter(None, (one.problem for one in sightings)):
                if self._is_new(problem.reason):
                    self._say(f"Waiting: {problem.reason}: {problem.message}")
            time.sleep(_POLL_SECONDS)
        self.findings += _findings(sightings)
        troubled = [one for one in sightings if one.failed]
        if not troubled and self.passed:
            troubled = [one for one in sightings if one.problem] or [one for one in sightings if not one.succeeded]
        for one in troubled:
            self.findings.append(self._trouble(one))
        if not self.passed:
            for one in sightings:
                self.output += [line for line in one.lines if not heard_in(line)][-_LINES_KEPT:]
            self.output += self._site.events()

    def _is_over(self, sightings: Sequence[Sighting]) -> bool:
        # A probe whose peer cannot connect would wait for it in vain.
        is_blocked = any((one.check, one.status) == ("ports", "failed") for one in _findings(sightings))
        has_ended = all(one.succeeded for one in sightings) or any(one.failed for one in sightings)
        return is_blocked or has_ended or time.monotonic() > self._deadline

    def _introduce(self, probes: Sequence[Sighting]) -> None:
        addresses = [next((one for one in probe.messages if isinstance(one, Address)), None) for probe in probes]
        if all(addresses) and self._is_new(Address):
            for side, other in enumerate(filter(None, reversed(addresses))):
                self._site.introduce(side, other)

    def _scale(self, jobs: Sequence[Sighting]) -> None:
        for message in jobs[0].messages:
            if isinstance(message, Scale) and self._is_new(message):
                self._site.scale(message.replicas)

    def _is_new(self, what: object) -> bool:
        is_new = what not in self._done
        self._done.add(what)
        return is_new

    def _trouble(self, one: Sighting) -> Finding:
        why = f"{one.problem.reason}: {one.problem.message}" if one.problem else ""
        if one.failed:
            message, advice = why or "a process of the doctor's has failed", one.advice or _READ_THE_OUTPUT
        else:
            message = f"not finished in {self._seconds} s. {why}".rstrip(". ")
            advice = f"{one.advice or _READ_THE_OUTPUT} If it was only slow, raise --timeout."
        return Finding(check="job", status="failed", message=message, advice=advice, node=one.node)

    def _unanswered(self, check: Check) -> Finding:
        if self.passed:
            return Finding(check=check, status="failed", message="no result was heard", advice=_READ_THE_OUTPUT)
        return Finding(check=check, status="skipped", message="not reached")


def _findings(sightings: Sequence[Sighting]) -> list[Finding]:
    heard = ((message, one.node) for one in sightings for message in one.messages)
    return [message.model_copy(update={"node": node}) for message, node in heard if isinstance(message, Finding)]
