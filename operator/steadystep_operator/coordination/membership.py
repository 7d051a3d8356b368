"""Who trains next, and who may be removed. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from steadystep.contract.messages import Cause
from steadystep_operator.coordination.roster import Member, Roster, Target

Members = Mapping[str, Member]


def next_roster(roster: Roster, members: Members, target: Target) -> Roster | None:
    """The generation to issue now, if there is one."""
    present = [member for member in _seated(roster, members) if member.active]
    if any(member.report is None for member in present):
        return None  # the coordinator has just restarted
    if training_finished(members):
        # Only those that missed the last vote need a group, to conclude in.
        holders = [member for member in present if member.holds_state]
        return _issue(roster, holders, target, "failure", repair=True) if _has_broken(roster, holders) else None
    if not present:
        return _start(roster, members, target)
    disturbed = _is_disturbed(roster, members, present)
    if disturbed and not any(member.holds_state for member in present) and _leavers_with_state(roster, members):
        return _start(roster, members, target)  # joiners alone would go back to the last checkpoint
    if roster.halt:
        return _issue(roster, present, target, "failure", repair=True, halt=True) if disturbed else None
    if any(member.is_preloading for member in present) and any(member.holds_state for member in present):
        return _while_preloading(roster, members, present, target, repair=disturbed)
    if not disturbed and not _is_formed(roster, present):
        return None  # one change at a time
    return _change(roster, members, present, target, repair=disturbed)


def removable(roster: Roster, members: Members, keep: int) -> set[str]:
    """The members whose pods or processes can go now, if `keep` members are to remain. Ended ones are included."""
    finished = training_finished(members)
    gone, staying, waiting = set(), 0, []
    for member in members.values():
        seated = member.name in roster.members
        if not member.running:
            # A seat is taken away before its pod: a silent member may still come back.
            if not seated or not any(other.active for other in _seated(roster, members)):
                gone.add(member.name)
        elif member.in_phase("finished", "left"):
            continue  # it exits by itself
        elif finished and member.report is not None and not member.holds_state:
            gone.add(member.name)
        elif seated:
            staying += member.willing
        elif (member.generation and not member.is_preloading) or member.name in roster.leavers:
            if 0 < member.generation <= roster.revoked and not member.stopping:
                gone.add(member.name)
        elif member.willing and not finished:
            waiting.append(member)
        else:
            gone.add(member.name)
    waiting.sort(key=lambda member: not member.in_phase("ready"))
    # The reports of those that finished are the evidence of success, and their logs the job's last.
    evidence = {name for name, member in members.items() if finished and member.in_phase("finished")}
    return (gone - evidence) | {member.name for member in waiting[max(0, keep - staying) :]}


def training_finished(members: Members) -> bool:
    """Whether the last step is saved, and some member is still to say how the script ended."""
    return has_succeeded(members) or _is_concluding(members)


def has_succeeded(members: Members) -> bool:
    """The main process exited 0 after training, and no other is still running the code below the loop."""
    reports = [member.report for member in members.values() if member.report and member.in_phase("finished")]
    main_is_done = any(report.is_main and report.exit and report.exit.code == 0 for report in reports)
    return main_is_done and not _is_concluding(members)


def is_settled(roster: Roster, members: Members) -> bool:
    """Whether everyone on the roster trains in its generation."""
    present = [member for member in _seated(roster, members) if member.active]
    return bool(present) and len(present) == len(roster.members) and _is_formed(roster, present)


def _is_concluding(members: Members) -> bool:
    """Whether some member runs the code below the loop, even if it has not been heard to say so."""
    if any(member.running and member.in_phase("finished") for member in members.values()):
        return True
    # A group finishes together, but one member's exit can overtake another's news, as after a coordinator's restart.
    group = [member for member in members.values() if member.has_seat]
    behind = [member for member in group if not member.in_phase("finished")]
    if len(behind) == len(group) or not all(member.running for member in behind):
        return False  # after a loss, the others may still be waiting for the lost one
    return any(member.report is None or member.in_phase("training", "holding") for member in behind)


def _start(roster: Roster, members: Members, target: Target) -> Roster | None:
    if any(member.active and member.holds_state for member in members.values()):
        # Leavers may be waiting for the lost ones to finish a step, which only a new generation ends.
        stranded = _leavers_with_state(roster, members)
        # Any other is still writing its checkpoint.
        return _change(roster, members, stranded, target, repair=True) if stranded else None
    joiners = _joiners(roster, members, target.size)
    if not joiners or len(joiners) < target.minimum:
        return None
    return _issue(roster, _ranked(joiners, main=joiners[0]), target, "start", repair=True)


def _leavers_with_state(roster: Roster, members: Members) -> list[Member]:
    return [m for m in members.values() if m.name in roster.leavers and m.active and m.holds_state]


def _change(
    roster: Roster, members: Members, present: Sequence[Member], target: Target, *, repair: bool
) -> Roster | None:
    staying = [member for member in present if member.willing][: target.size]
    cause = _cause(roster, members, target, repair=repair)
    if not staying or any(m.holds_state for m in present) > any(m.holds_state for m in staying):
        return _issue(roster, present, target, cause, repair=repair, halt=True)
    group = staying + _joiners(roster, members, target.size - len(staying))
    proposed = _issue(roster, _ranked(group, _main(roster, members, staying)), target, cause, repair=repair)
    if repair or set(proposed.members) != set(roster.members):
        return proposed
    if (proposed.hold_after, proposed.max_micro_batch_size) != (roster.hold_after, roster.max_micro_batch_size):
        return replace(proposed, cause="reconfigure")
    return None


def _while_preloading(
    roster: Roster, members: Members, present: Sequence[Member], target: Target, *, repair: bool
) -> Roster | None:
    """That can take minutes. Anything more urgent goes first, and the joiners begin again afterwards."""
    if not repair and all(member.willing for member in present) and target.size >= len(present):
        return None
    others = [member for member in present if not member.is_preloading]
    proposed = _change(roster, members, others, target, repair=repair)
    # Revoked, or members that are sending to a joiner would wait for it long after it has lost its seat.
    return proposed and replace(proposed, revoked=roster.number, leavers=())


def _main(roster: Roster, members: Members, staying: Sequence[Member]) -> Member:
    if staying[0].name == roster.members[0]:
        return staying[0]
    age = {name: index for index, name in enumerate(members)}
    return min(staying, key=lambda member: (not member.holds_state, age[member.name]))


def _ranked(group: Sequence[Member], main: Member) -> list[Member]:
    """Neighbours get neighbouring ranks. The farthest from the main worker come last, and so are the first to go."""

    def place(member: Member) -> tuple[bool, list[bool], tuple[str, ...]]:
        apart = [ours != theirs for ours, theirs in zip(main.domain, member.domain, strict=False)]
        return member is not main, list(accumulate(apart, max)), member.domain

    return sorted(group, key=place)


def _joiners(roster: Roster, members: Members, room: int) -> list[Member]:
    ready = [m for m in members.values() if m.willing and m.in_phase("ready") and m.name not in roster.members]
    if len(ready) >= room or any(member.has_waited for member in ready):
        return ready[:room]
    return []


def _cause(roster: Roster, members: Members, target: Target, *, repair: bool) -> Cause:
    seated = _seated(roster, members)
    if target.cause and not repair and not any(member.stopping for member in seated):
        return target.cause
    if any(member.stopping or not member.wanted for member in seated):
        return "drain"
    if repair:
        return "failure"
    replacing = target.size == roster.size and roster.cause in ("drain", "failure", "move")
    return roster.cause if replacing else "scale"


def _issue(
    roster: Roster, group: Sequence[Member], target: Target, cause: Cause, *, repair: bool, halt: bool = False
) -> Roster:
    names = tuple(member.name for member in group)
    return Roster(
        number=roster.number + 1,
        members=names,
        leavers=() if repair else tuple(name for name in roster.members if name not in names),
        size=target.size,
        cause=cause,
        revoked=roster.number if repair else roster.revoked,
        halt=halt,
        # Too few to train, but replacements are granted: the survivors keep their state and wait for them.
        hold_after=0 if len(names) < target.minimum else target.hold_after,
        max_micro_batch_size=target.max_micro_batch_size,
    )


def _seated(roster: Roster, members: Members) -> list[Member]:
    return [members[name] for name in roster.members if name in members]


def _is_formed(roster: Roster, present: Sequence[Member]) -> bool:
    return all(m.generation == roster.number and m.in_phase("training", "holding") for m in present)


def _has_broken(roster: Roster, present: Sequence[Member]) -> bool:
    return any(member.generation == roster.number and member.in_phase("broken") for member in present)


def _is_disturbed(roster: Roster, members: Members, present: Sequence[Member]) -> bool:
    def has_left(name: str) -> bool:
        return name in members and members[name].in_phase("left")

    def is_active(name: str) -> bool:
        return name in members and members[name].active

    if _has_broken(roster, present):
        return True
    halted = {name for name in roster.members if has_left(name) and members[name].generation == roster.number}
    if any(not is_active(name) and not (roster.halt and name in halted) for name in roster.members):
        return True
    # Until the others have moved on they depend on the leavers, and would wait for ever on a silent one.
    lagging = any(0 < member.generation < roster.number for member in present)
    return lagging and any(not is_active(name) and not has_left(name) for name in roster.leavers)
