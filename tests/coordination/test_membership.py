import pytest

from steadystep.contract.messages import Exit, Report
from steadystep_operator.coordination.failures import Failures
from steadystep_operator.coordination.membership import has_succeeded, next_roster, removable, training_finished
from steadystep_operator.coordination.roster import Member, Roster, Target

pytestmark = pytest.mark.unit

RAISED, KILLED = Exit(code=1, message="first"), Exit(code=-9)
PAIR = Roster(number=1, members=("a", "b"), size=2)


def members(**reports):
    return {name: Member(name, report) for name, report in reports.items()}


def seated(phase="training", **fields):
    return Report(phase=phase, generation=1, holds_state=True, **fields)


def test_success_needs_the_main_process_to_finish_and_exit_0():
    done = seated("finished", exit=Exit(code=0))
    main = Report(**dict(done) | {"is_main": True})

    assert has_succeeded(members(a=main, b=done))
    assert not has_succeeded(members(a=main, b=seated("finished")))
    assert not has_succeeded(members(a=seated("finished", is_main=True, exit=RAISED), b=done))
    assert not has_succeeded(members(a=seated("left", is_main=True, exit=Exit(code=0))))


@pytest.mark.parametrize("late", [seated(), None], ids=["a moment behind", "not heard since a restart"])
@pytest.mark.parametrize("is_main", [True, False])
def test_a_member_that_is_heard_to_finish_after_its_peer_has_exited_is_waited_for(late, is_main):
    done = seated("finished", is_main=is_main, exit=Exit(code=0))
    group = {"a": Member("a", done, has_seat=True), "b": Member("b", late, has_seat=True)}

    assert (training_finished(group), has_succeeded(group)) == (True, False)
    assert next_roster(PAIR, group, Target(2, 1)) is None


def test_success_waits_neither_for_a_joiner_nor_for_a_group_that_cannot_finish():
    main = Member("a", seated("finished", is_main=True, exit=Exit(code=0)), has_seat=True)
    silent = Member("c", seated(), lost=True, has_seat=True)

    assert has_succeeded({"a": main, "b": Member("b")})
    assert has_succeeded({"a": main, "b": Member("b", seated("broken"), has_seat=True)})
    assert has_succeeded({"a": main, "b": Member("b", seated(), has_seat=True), "c": silent})


def test_a_joiner_is_removed_when_training_ends_without_it():
    late = members(a=seated("finished"), b=seated("finished"), c=Report(phase="ready"))

    assert next_roster(PAIR, late, Target(3, 1)) is None
    assert removable(PAIR, late, 3) == {"c"}


def test_a_warm_joiner_waits_for_a_slow_one_but_not_for_ever():
    growing = members(a=seated(), b=seated(), c=Report(phase="ready"), d=Report())
    assert next_roster(PAIR, growing, Target(4, 1)) is None

    growing["c"] = Member("c", Report(phase="ready"), has_waited=True)
    assert next_roster(PAIR, growing, Target(4, 1)).members == ("a", "b", "c")


def test_a_leaver_is_removed_only_once_it_has_left():
    shrunk = next_roster(PAIR, members(a=seated(), b=seated()), Target(1, 1))

    assert (shrunk.members, shrunk.cause, shrunk.revoked) == (("a",), "scale", 0)
    assert removable(shrunk, members(a=seated(), b=seated()), 1) == set()
    assert removable(shrunk, members(a=seated(), b=seated("left", exit=Exit(code=0))), 1) == {"b"}


@pytest.mark.parametrize("stopping", [False, True])
def test_a_leaver_whose_whole_group_is_lost_carries_the_run_on_or_saves_it(stopping):
    shrunk = next_roster(PAIR, members(a=seated(), b=seated()), Target(1, 1))
    stranded = {"a": Member("a", seated(), lost=True), "b": Member("b", seated(stopping=stopping))}

    after = next_roster(shrunk, stranded, Target(1, 1))
    assert (after.members, after.revoked, after.halt) == (("b",), shrunk.number, stopping)
    assert removable(after, stranded, 1) == {"a"}


def test_replicas_that_fail_together_are_one_failure_with_the_first_message():
    first = Failures().after(RAISED, started=0, ended=100, step=5)
    both = first.after(Exit(code=1, message="second"), started=0, ended=101, step=5)
    again = both.after(RAISED, started=102, ended=110, step=5)

    assert (both.count, both.message, both.retry_at) == (1, "first", 101)
    assert (again.count, again.retry_at) == (2, 112)
    assert again.after(RAISED, started=102, ended=110, step=5) == again
    assert (again.exhausted(1), again.exhausted(2)) == (True, False)


def test_a_kill_is_free_while_the_job_advances():
    once = Failures().after(KILLED, started=0, ended=100, step=5)

    assert once.after(KILLED, started=101, ended=200, step=6).count == 0
    assert once.after(KILLED, started=101, ended=200, step=5).count == 1
    assert once.after(RAISED, started=0, ended=101, step=5).message == "first"


def test_a_refusal_ends_the_job_whatever_the_limit():
    assert Failures().after(Exit(code=2, permanent=True), started=0, ended=1, step=0).exhausted(100)


def test_neighbours_get_neighbouring_ranks_and_the_farthest_leave_first():
    places = {"a": "z2 r1 h1", "b": "z1 r1 h2", "c": "z2 r0 h3", "d": "z2 r1 h4", "e": "z1 r1 h2", "f": "z2 r1 h1"}

    def everyone(report):
        return {name: Member(name, report, domain=tuple(place.split())) for name, place in places.items()}

    started = next_roster(Roster(), everyone(Report(phase="ready")), Target(6, 1))
    assert started.members == ("a", "f", "d", "c", "b", "e")
    assert next_roster(started, everyone(seated()), Target(3, 1)).members == ("a", "f", "d")

    without_main = {name: member for name, member in everyone(seated()).items() if name != "a"}
    assert next_roster(started, without_main, Target(6, 1)).members[:2] == ("b", "e"), "the longest-lived takes over"


def test_a_leaver_keeps_the_run_when_only_a_joiner_without_state_is_left():
    roster = Roster(number=2, members=("a", "joiner"), leavers=("b",), size=2)
    group = members(a=seated(exit=KILLED), b=seated("broken"), joiner=Report(phase="forming", generation=2))

    repair = next_roster(roster, group, Target(2, 1))

    assert (repair.members[0], repair.revoked, repair.halt) == ("b", 2, False)


GROWN = Roster(number=2, members=("a", "b", "c"), size=3)
PRELOADING = Report(phase="forming", generation=2, preloading=True)


def test_a_joiner_is_preloaded_in_peace_unless_something_more_urgent_comes():
    group = members(a=seated(), b=seated(), c=PRELOADING)
    assert next_roster(GROWN, group, Target(3, 1)) is None
    assert next_roster(GROWN, group, Target(4, 1)) is None

    smaller = next_roster(GROWN, group, Target(1, 1))
    assert (smaller.members, smaller.leavers, smaller.revoked) == (("a",), (), 2)
    assert smaller.cause == "scale"
    assert removable(smaller, group, 1) == {"b", "c"}
    paused = next_roster(GROWN, group, Target(0, 1))
    assert (paused.members, paused.halt) == (("a", "b"), True)


def test_after_a_loss_the_survivors_do_not_wait_for_a_joiner_that_is_being_preloaded():
    group = members(a=seated(exit=KILLED), b=seated(), c=PRELOADING)
    repaired = next_roster(GROWN, group, Target(3, 1))

    assert (repaired.members, repaired.revoked) == (("b",), 2)
    assert removable(repaired, group, 3) == {"a"}
