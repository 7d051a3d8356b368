"""One job's agents, as its owner sees them.

On every change the owner makes one pass:

    members = coordinator.observe(replicas, roster)
    roster = next_roster(roster, members, target) or roster    # then save it
    coordinator.announce(roster)
    removable(roster, members, keep)                           # remove these, and start what is missing
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from steadystep.contract.messages import Generation, Progress, Report, Seat
from steadystep.contract.timeouts import Timeouts
from steadystep_operator.coordination.agent_connection import AgentLink, Endpoint
from steadystep_operator.coordination.roster import Member, Roster


@dataclass(frozen=True)
class Replica:
    """A pod or a process, as far as its owner knows."""

    name: str
    endpoint: Endpoint | None = None  # None until its agent has been started
    wanted: bool = True  # False: take it out of the job in good order
    ended: bool = False
    last_report: Report | None = None  # what it left behind when it ended
    domain: tuple[str, ...] = ()  # where it is, widest first: such as zone, rack, host


class Coordinator:
    def __init__(self, on_change: Callable[[], None], timeouts: Timeouts) -> None:
        """`on_change` is called on the event loop with each piece of news: up to ten a second while a job trains."""
        self._on_change, self._timeouts = on_change, timeouts
        self._links: dict[str, AgentLink] = {}
        self._domains: dict[str, tuple[str, ...]] = {}

    def observe(self, replicas: Iterable[Replica], roster: Roster) -> dict[str, Member]:
        """Connect to new replicas, forget those not listed, and return all in the order given (oldest first)."""
        members = {replica.name: self._member(replica, roster) for replica in replicas}
        self._domains = {name: member.domain for name, member in members.items()}
        for name in self._links.keys() - members.keys():
            self._links.pop(name).close()
        return members

    def announce(self, roster: Roster) -> None:
        """Tell every agent of a roster that has been saved. Repeating this is free."""
        seats = [self._seat(name) for name in roster.members]
        known = tuple(seat for seat in seats if seat)
        if not known or len(known) < len(seats):
            return  # either the missing agents answer, or they are found lost and the roster is replaced
        generation = Generation(
            number=roster.number,
            seats=known,
            cause=roster.cause,
            revoked=roster.revoked,
            halt=roster.halt,
            hold_after=roster.hold_after,
            max_micro_batch_size=roster.max_micro_batch_size,
            nodes=len({self._domains[name] for name in roster.members}),
        )
        for link in self._links.values():
            link.send(generation)

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def _member(self, replica: Replica, roster: Roster) -> Member:
        link, has_seat = self._links.get(replica.name), replica.name in roster.members
        if replica.ended:
            if link:
                link.close()
            heard = link.report if link else None
            report = heard if heard and heard.exit else replica.last_report or heard
            return Member(replica.name, report, replica.wanted, lost=True, has_seat=has_seat)
        if link is None and replica.endpoint:
            link = AgentLink(replica.endpoint, self._on_change, self._timeouts, expected=has_seat)
            self._links[replica.name] = link
        if link is None:
            return Member(replica.name, wanted=replica.wanted, lost=has_seat, has_seat=has_seat)
        return Member(
            replica.name,
            link.report,
            replica.wanted,
            link.silent,
            link.has_waited,
            replica.domain,
            link.protocol,
            has_seat,
        )

    def _seat(self, name: str) -> Seat | None:
        link = self._links.get(name)
        if link is None or link.report is None or link.report.store_port is None:
            return None
        return Seat(name=name, host=link.endpoint.host, store_port=link.report.store_port)


def newest_progress(members: Mapping[str, Member]) -> Progress | None:
    """The furthest progress of the newest generation that has reported any."""
    reported = [(m.generation, m.report.progress) for m in members.values() if m.report and m.report.progress]
    return max(reported, key=lambda pair: (pair[0], pair[1].step))[1] if reported else None
