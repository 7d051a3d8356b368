"""Carries one job through on this machine, as the operator would on a cluster."""

import asyncio
import contextlib
import signal
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from steadystep.contract.messages import Exit, Progress, Resize
from steadystep.contract.timeouts import Timeouts
from steadystep_operator.api.spec import TrainingJobSpec
from steadystep_operator.coordination import membership
from steadystep_operator.coordination.coordinator import Coordinator, newest_progress
from steadystep_operator.coordination.failures import Failures
from steadystep_operator.coordination.membership import Members, has_succeeded, is_settled, training_finished
from steadystep_operator.coordination.roster import Member, Roster, Target
from steadystep_operator.local.launching import Launcher, LocalReplica
from steadystep_operator.local.resizes import PlannedResize

MAX_RETRY_WAIT_SECONDS = 2.0  # somebody is watching


class Display(Protocol):
    def progress(self, progress: Progress) -> None: ...
    def resized(self, resize: Resize) -> None: ...
    def say(self, text: str) -> None: ...


@dataclass(frozen=True)
class RunResult:
    phase: Literal["Succeeded", "Suspended", "Failed"]
    step: int
    checkpoint: int | None
    failure: Exit | None
    stopped_by: signal.Signals | None
    non_finite_steps: int


class LocalJob:
    def __init__(
        self,
        spec: TrainingJobSpec,
        resizes: Sequence[PlannedResize],
        launcher: Launcher,
        display: Display,
        timeouts: Timeouts,
    ) -> None:
        self._spec, self._launcher, self._display = spec, launcher, display
        self._size, self._resizes = spec.replicas, deque(resizes)
        self._news = asyncio.Event()
        self._coordinator = Coordinator(self._news.set, timeouts)
        self._replicas: dict[str, LocalReplica] = {}
        self._roster, self._failures = Roster(), Failures()
        self._failure: Exit | None = None
        self._stopped_by: signal.Signals | None = None
        self._step, self._non_finite, self._resize_shown = 0, 0, 0
        self._checkpoint: int | None = None

    async def run(self) -> RunResult:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN or number != signal.SIGHUP:  # respect nohup
                loop.add_signal_handler(number, self._stop, number)
        try:
            while True:
                self._news.clear()
                if phase := await self._reconcile():
                    return RunResult(
                        phase, self._step, self._checkpoint, self._failure, self._stopped_by, self._non_finite
                    )
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._news.wait(), MAX_RETRY_WAIT_SECONDS / 4)
        finally:
            self._coordinator.close()
            for replica in self._replicas.values():
                replica.remove()
            await self._launcher.wait_for_all()

    def scale(self, replicas: int) -> None:
        self._size = replicas
        self._resizes.clear()
        self._news.set()

    async def _reconcile(self) -> Literal["Succeeded", "Suspended", "Failed"] | None:
        members = self._coordinator.observe([replica.as_replica() for replica in self._replicas.values()], self._roster)
        self._show(members)
        if has_succeeded(members):
            return "Succeeded"
        for member in members.values():
            self._count_failure(member)
        if self._failures.exhausted(self._spec.backoff_limit) and not training_finished(members):
            return "Failed"
        if not self._size and not any(member.running for member in members.values()):
            return "Suspended"

        self._resize_if_due(members)
        hold_after = self._resizes[0].after_step if self._resizes else None
        target = Target(self._size, self._spec.min_replicas, self._spec.batch.max_micro_size, hold_after)
        self._roster = membership.next_roster(self._roster, members, target) or self._roster
        self._coordinator.announce(self._roster)

        # The next resize's joiners warm up while the job trains, but do not compete with its start.
        under_way = self._resizes and self._roster.number
        wanted = max(self._size, self._resizes[0].replicas) if under_way else self._size
        self._remove(members, wanted)
        if not training_finished(members) and time.time() >= self._failures.retry_at:
            await self._start(members, wanted)
        return None

    def _resize_if_due(self, members: Members) -> None:
        if not self._resizes or not is_settled(self._roster, members):
            return
        resize, progress = self._resizes[0], newest_progress(members)
        if self._roster.hold_after != resize.after_step or not members[self._roster.members[0]].in_phase("holding"):
            return
        if not resize.replicas and progress and progress.learning_rate is None:
            self._resizes.popleft()  # no step has been made: this is the pause that the run has just resumed from
        elif sum(m.willing and m.in_phase("ready", "training", "holding") for m in members.values()) >= resize.replicas:
            self._size = self._resizes.popleft().replicas

    def _remove(self, members: Members, wanted: int) -> None:
        for name in membership.removable(self._roster, members, wanted):
            self._replicas[name].remove()
            if self._replicas[name].ended:
                del self._replicas[name]

    async def _start(self, members: Members, wanted: int) -> None:
        leaving = set(self._roster.members if self._roster.halt else self._roster.leavers)
        for place in range(sum(m.willing and m.name not in leaving for m in members.values()), wanted):
            running = [replica for replica in self._replicas.values() if not replica.ended]
            size = self._size if place < self._size else wanted
            if replica := await self._launcher.start(running, size, place, self._news.set):
                self._replicas[replica.name] = replica
                self._news.set()  # to connect to it at once

    def _count_failure(self, member: Member) -> None:
        replica = self._replicas[member.name]
        ending = member.exit
        if ending is None and replica.process.returncode:
            ending = Exit(code=replica.process.returncode, message="Its agent ended unexpectedly.")
        if ending is None or replica.accounted or replica.removed or (member.stopping and not ending.permanent):
            return
        replica.accounted, before = True, self._failures
        if ending.turned_away and self._size > self._spec.min_replicas:
            self._size -= 1  # another in its place would differ too
            self._display.say(f"{member.name} was turned away, so the job trains on with {self._size}")
            return
        self._failures = before.after(
            ending, started=replica.started, ended=time.time(), step=self._step, max_wait=MAX_RETRY_WAIT_SECONDS
        )
        if self._failures.count > before.count:
            self._failure = ending
            if not self._failures.exhausted(self._spec.backoff_limit):
                self._display.say(f"{member.name} failed; retry {self._failures.count} of {self._spec.backoff_limit}")

    def _show(self, members: Members) -> None:
        reports = [member.report for member in members.values() if member.report]
        for resize in sorted((r for report in reports for r in report.resizes), key=lambda r: r.generation):
            if resize.generation > self._resize_shown:
                self._resize_shown = resize.generation
                self._display.resized(resize)
        if progress := newest_progress(members):
            self._step, self._non_finite = progress.step, progress.non_finite_steps
            self._display.progress(progress)
        saved = [self._checkpoint, *(report.last_checkpoint for report in reports)]
        self._checkpoint = max((step for step in saved if step is not None), default=None)

    def _stop(self, number: signal.Signals) -> None:
        if not self._stopped_by:
            self._stopped_by = number
            self._display.say("Stopping after this step, with a checkpoint. Press Ctrl-C again to stop at once.")
        elif number == signal.SIGINT:  # `timeout` and a terminal that closes send their one signal twice
            for replica in self._replicas.values():
                replica.remove()
        self.scale(0)
