"""Workers declare what they do next, so that those whose loop bodies disagree fail instead of hanging."""

from collections.abc import Sequence
from enum import IntEnum

from pydantic import BaseModel

from steadystep.training.base.errors import LeftAlone, Refusal
from steadystep.training.comm.group import Group


class Action(IntEnum):
    """What a worker can do between two steps that needs all of its peers."""

    STEP = 1
    EVALUATE = 2
    FINISH = 3
    HALT = 4
    LEAVE = 5
    VERIFY = 6


class _Intents(BaseModel):
    """Of some workers: the first rank that declared each, with its action, its step and its samples."""

    distinct: list[tuple[int, tuple[Action, int, int]]]


def declare(group: Group, action: Action, step: int, samples: int = 0) -> None:
    """Returns once all workers have declared the same."""
    if group.size == 1:
        return
    own = _Intents(distinct=[(group.rank, (action, step, samples))])
    (_, first), *others = group.reduce(own, _merge, lambda merged: merged, _Intents).distinct
    if others:
        rank, other = others[0]
        # Whether one that left did so by mistake or by an exception, only its exit will tell.
        has_left = Action.LEAVE in (first[0], *(intent[0] for _, intent in others))
        raise (LeftAlone if has_left else Refusal)(
            f"After step {first[1]}, worker 0 {_describe(first)}, but worker {rank} {_describe(other)}. "
            "Every worker must make the same calls to evaluate, and break or stop at the same step: "
            "neither may depend on is_main, the clock or the rank."
        )


def _merge(parts: Sequence[_Intents]) -> _Intents:
    ranks: dict[tuple[Action, int, int], int] = {}
    for part in parts:
        for rank, intent in part.distinct:
            ranks.setdefault(intent, rank)
    return _Intents(distinct=[(rank, intent) for intent, rank in ranks.items()])


def _describe(intent: tuple[Action, int, int]) -> str:
    return {
        Action.STEP: "went on to the next step",
        Action.EVALUATE: f"called evaluate on {f'{intent[2]} samples' if intent[2] else 'a stream'}",
        Action.FINISH: "called stop",
        Action.LEAVE: "left the loop with break or an exception",
        Action.VERIFY: "went on to the next step",
        Action.HALT: "paused",
    }[intent[0]]
