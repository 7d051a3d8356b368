import contextlib
import io
import sys
from itertools import islice

import pytest
from steadystep.training.loop.break_detection import is_unwinding
from steadystep.training.loop.iterator import StepIterator
from tqdm import tqdm

pytestmark = pytest.mark.unit


def watched(verdicts):
    try:
        yield from range(3)
    except GeneratorExit:
        verdicts.append(is_unwinding(sys._getframe().f_back))
        raise


def watched_steps(verdicts):
    return StepIterator(watched(verdicts), contextlib.nullcontext)


def relayed(steps):
    for step in steps:  # noqa: UP028
        yield step


def by_break(steps):
    for _ in steps():
        break


def by_return(steps):
    for _ in steps():
        return


def by_break_after_a_handled_error(steps):
    for _ in steps():
        try:
            int("x")
        except ValueError:
            break


def by_error(steps):
    for _ in steps():
        int("x")


def by_error_through_with(steps):
    for _ in steps():
        with contextlib.nullcontext():
            int("x")


def by_error_past_a_handler(steps):
    for _ in steps():
        try:
            int("x")
        except KeyError:
            break


def by_error_caught_around_the_loop(steps):
    with contextlib.suppress(ValueError):
        for _ in steps():
            int("x")


WAYS_OUT = [value for name, value in dict(globals()).items() if name.startswith("by_")]


@pytest.mark.parametrize("wrap", [iter, enumerate, relayed])
@pytest.mark.parametrize("leave", WAYS_OUT)
def test_ways_out_of_a_loop_are_told_apart(leave, wrap):
    verdicts = []
    with contextlib.suppress(ValueError):
        leave(lambda: wrap(watched_steps(verdicts)))

    assert verdicts == [leave.__name__.startswith("by_error")]


@pytest.mark.parametrize("wrap", [lambda steps: steps, lambda steps: tqdm(steps, file=io.StringIO())])
@pytest.mark.parametrize("leave", WAYS_OUT)
def test_a_loop_is_seen_to_end_while_a_variable_keeps_its_steps(leave, wrap):
    verdicts = []
    kept = wrap(watched_steps(verdicts))
    with contextlib.suppress(ValueError):
        leave(lambda: kept)

    assert verdicts == [leave.__name__.startswith("by_error")]


def test_steps_can_be_taken_a_few_at_a_time():
    verdicts = []
    steps = watched_steps(verdicts)

    assert [list(islice(steps, 1)), [next(steps)], list(steps)] == [[0], [1], [2]]
    assert not verdicts


def test_a_second_loop_after_a_break_is_refused():
    steps = watched_steps([])
    by_break(lambda: steps)

    with pytest.raises(ValueError, match="trains once"):
        list(steps)
