"""The membership rules against members that follow the protocol, with news delayed, lost and cut off at will.

The members are a model of a worker's moves. The decisions and the fencing on storage are the real ones.
"""

import itertools
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from steadystep.contract.messages import Exit, Report
from steadystep.training.base.errors import Fenced
from steadystep.training.storage.writers.folder_writer import FolderWriter
from steadystep_operator.coordination.membership import is_settled, next_roster, removable
from steadystep_operator.coordination.roster import Member, Roster, Target

pytestmark = pytest.mark.unit

somebody = st.integers(0, 9)


@dataclass
class Worker:
    name: str
    phase: str = "starting"
    seat: Roster = field(default_factory=Roster)  # the generation that it is in
    heard: Roster = field(default_factory=Roster)
    step: int | None = None
    stopping: bool = False
    dead: bool = False
    cut_off: bool = False  # from the coordinator, not from its peers or the storage
    claim: FolderWriter | None = None
    seen: Report | None = None  # by the coordinator

    def report(self):
        ending = Exit(code=0) if self.phase == "left" else None
        holds = self.step is not None
        return Report(
            phase=self.phase, generation=self.seat.number, holds_state=holds, stopping=self.stopping, exit=ending
        )


class Job(RuleBasedStateMachine):
    @initialize(minimum=st.integers(1, 3), extra=st.integers(0, 2))
    def start(self, minimum, extra):
        self.storage = tempfile.TemporaryDirectory()
        self.target, self.roster = Target(minimum + extra, minimum), Roster()
        self.names = (f"w{number}" for number in itertools.count())
        self.workers, self.listed = {}, []
        self.publishers, self.saved_step, self.furthest_step, self.harmed = [], 0, 0, False
        self.settle()

    def pick(self, number):
        alive = [worker for worker in self.workers.values() if not worker.dead]
        return alive[number % len(alive)] if alive else Worker("nobody")

    def members(self):
        workers = [self.workers[name] for name in self.listed]
        return {w.name: Member(w.name, w.seen, lost=w.dead or w.cut_off) for w in workers}

    @rule()
    def coordinate(self):
        members = self.members()
        if proposed := next_roster(self.roster, members, self.target):
            assert proposed.number == self.roster.number + 1
            assert len(set(proposed.members)) == len(proposed.members) > 0
            assert proposed.halt or len(proposed.members) <= self.target.size
            assert not set(self.roster.members[:1]) & set(proposed.members[1:]), "the main worker stays the main one"
            self.roster = proposed
        for name in removable(self.roster, members, self.target.size):
            self.listed.remove(name)
            self.workers[name].dead |= not self.workers[name].cut_off
        leaving = self.roster.members if self.roster.halt else self.roster.leavers
        present = sum(members[name].willing and name not in leaving for name in self.listed)
        for name in itertools.islice(self.names, max(0, self.target.size - present)):
            self.workers[name] = Worker(name)
            self.listed.append(name)

    @rule(number=somebody)
    def exchange_news(self, number):
        self.talk(self.pick(number))

    def talk(self, worker):
        if not worker.cut_off and worker.name in self.listed:
            worker.seen, worker.heard = worker.report(), self.roster

    @rule(number=somebody)
    def advance(self, number):
        self.move(self.pick(number))

    def move(self, worker):
        seat = worker.seat
        peers = [self.workers[name] for name in seat.members]
        if worker.dead or worker.phase == "left":
            return
        if worker.phase == "starting":
            worker.phase = "ready"
        elif worker.phase in ("ready", "broken", "holding"):
            self.look_for_a_seat(worker)
        elif worker.heard.revoked >= seat.number:
            worker.phase = "broken"
        elif worker.phase == "forming":
            if all(not peer.dead and peer.seat == seat and peer.phase == "forming" for peer in peers):
                self.form(seat, peers)
        elif any(peer.dead or peer.seat != seat or peer.phase != "training" for peer in peers):
            if not any(peer.dead for peer in peers):  # a silent death leaves it waiting for the coordinator
                worker.phase = "broken"
        else:
            self.train(seat, peers)

    def look_for_a_seat(self, worker):
        if worker.heard.number > worker.seat.number and worker.name in worker.heard.members:
            worker.phase, worker.seat = "forming", worker.heard
        elif worker.heard.number > worker.seat.number > 0:
            worker.phase = "left"
        elif worker.stopping:
            self.saved_step = max(self.saved_step, worker.step or 0)
            worker.phase = "left"

    def form(self, seat, peers):
        try:
            peers[0].claim = FolderWriter(Path(self.storage.name), "job", seat.number, 0, spare=[])
        except Fenced:
            peers[0].phase = "broken"
            return
        step = max((peer.step for peer in peers if peer.step is not None), default=self.saved_step)
        assert self.harmed or step == self.furthest_step, "without a fault, no step is lost"
        for peer in peers:
            peer.phase, peer.step = "training", step

    def train(self, seat, peers):
        if seat.halt or seat.hold_after == 0:
            self.saved_step = peers[0].step if seat.halt else self.saved_step
            for peer in peers:
                peer.phase = "left" if seat.halt else "holding"
            return
        assert len(peers) >= self.target.minimum
        try:
            peers[0].claim.check()
        except Fenced:
            peers[0].phase = "broken"
            return
        self.publishers.append(seat.number)
        for peer in peers:
            self.furthest_step = peer.step = peer.step + 1
        stop = any(peer.stopping for peer in peers)
        self.saved_step = self.furthest_step if stop else self.saved_step
        if stop or min(peer.heard.number for peer in peers) > seat.number:
            for peer in peers:
                peer.phase = "left" if peer.stopping else "broken"
                if not stop:
                    self.look_for_a_seat(peer)

    @rule(extra=st.integers(-1, 3))
    def scale(self, extra):
        self.target = Target(self.target.minimum + extra if extra >= 0 else 0, self.target.minimum)

    @rule(number=somebody)
    def kill(self, number):
        self.pick(number).dead = self.harmed = True

    @rule(number=somebody)
    def drain(self, number):
        self.pick(number).stopping = True

    @rule(number=somebody, everyone=st.booleans())
    def cut_off(self, number, everyone):
        for worker in self.workers.values() if everyone else [self.pick(number)]:
            worker.cut_off = self.harmed = True

    @rule(number=somebody)
    def reconnect(self, number):
        self.pick(number).cut_off = False

    @rule()
    def restart_the_coordinator(self):
        for worker in self.workers.values():
            worker.seen = None

    @rule()
    def one_round(self):
        self.coordinate()
        for worker in list(self.workers.values()):
            self.talk(worker)
            self.move(worker)

    @rule()
    def settle(self):
        for _ in range(20):
            self.one_round()
        before = self.roster
        self.one_round()
        assert self.roster == before
        assert len(self.listed) == self.target.size
        assert not self.target.size or (is_settled(self.roster, self.members()) and not self.roster.halt)
        assert not self.target.size or self.publishers[-1] == self.roster.number

    @invariant()
    def a_generation_never_publishes_after_its_successor(self):
        assert self.publishers == sorted(self.publishers)

    def teardown(self):
        if hasattr(self, "storage"):
            with self.storage:
                self.settle()


TestJob = Job.TestCase
TestJob.settings = settings(derandomize=True, deadline=None, max_examples=150, stateful_step_count=40)


def test_it_settles_when_all_who_stay_are_lost_in_the_step_before_a_shrink():
    job = Job()
    job.start(minimum=1, extra=1)
    job.scale(extra=0)
    job.coordinate()
    job.kill(0)
    job.teardown()
    assert job.roster.members == ("w1",)
