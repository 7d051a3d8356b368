"""One job's agents, as its owner sees them.

On every change the owner reconciles:

    members = coordinator.observe(replicas, roster)
    roster = next_roster(roster, members, target) or roster    # then save it
    coordinator.announce(roster)
    removable(roster, members, keep)                           # remove these, and start what is missing
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from steadystep.contract.messages import Generation, Progress, Report, Seat
from steadystep.contract.timeouts import Timeouts
from steadystep_operator.coordination.agent_connection import AgentConnection, Endpoint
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
    def __init__(
        self, on_change: Callable[[], None], timeouts: Timeouts, on_progress: Callable[[], None] | None = None
    ) -> None:
        """`on_change` is called on the event loop with each piece of news.

        News of progress alone, up to ten a second while a job trains, goes to `on_progress` if there is one.
        """
        self._on_change, self._on_progress, self._timeouts = on_change, on_progress or on_change, timeouts
        self._connections: dict[str, AgentConnection] = {}
        self._domains: dict[str, tuple[str, ...]] = {}

    def observe(self, replicas: Iterable[Replica], roster: Roster) -> dict[str, Member]:
        """Connect to new replicas, forget those not listed, and return all in the order given (oldest first)."""
        members = {replica.name: self._member(replica, roster) for replica in replicas}
        self._domains = {name: member.domain for name, member in members.items()}
        for name in self._connections.keys() - members.keys():
            self._connections.pop(name).close()
        return members

    def announce(self, roster: Roster) -> None:
        """Tell every agent of a roster that has been saved. Repeating this is free."""
        domains = dict.fromkeys(self._domains.get(name, ()) for name in roster.members)
        nodes = {domain: number for number, domain in enumerate(domains)}
        seats = [self._seat(name, nodes[self._domains.get(name, ())]) for name in roster.members]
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
            nodes=len(nodes),
        )
        for connection in self._connections.values():
            connection.send(generation)

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    def _member(self, replica: Replica, roster: Roster) -> Member:
        connection, has_seat = self._connections.get(replica.name), replica.name in roster.members
        if replica.ended:
            if connection:
                connection.close()
            heard = connection.report if connection else None
            report = heard if heard and heard.exit else replica.last_report or heard
            return Member(replica.name, report, replica.wanted, lost=True, has_seat=has_seat)
        if connection is None and replica.endpoint:
            connection = AgentConnection(
                replica.endpoint, self._on_change, self._on_progress, self._timeouts, expected=has_seat
            )
            self._connections[replica.name] = connection
        if connection is None:
            return Member(replica.name, wanted=replica.wanted, lost=has_seat, has_seat=has_seat)
        return Member(
            replica.name,
            connection.report,
            replica.wanted,
            connection.silent,
            connection.has_waited,
            replica.domain,
            connection.protocol,
            has_seat,
        )

    def _seat(self, name: str, node: int) -> Seat | None:
        connection = self._connections.get(name)
        if connection is None or connection.report is None or connection.report.store_port is None:
            return None
        return Seat(name=name, host=connection.endpoint.host, store_port=connection.report.store_port, node=node)


def newest_progress(members: Mapping[str, Member]) -> Progress | None:
    """The furthest progress of the newest generation that has reported any."""
    reported = [(m.generation, m.report.progress) for m in members.values() if m.report and m.report.progress]
    return max(reported, key=lambda pair: (pair[0], pair[1].step))[1] if reported else None
