"""The vote and the intents, among many workers that are threads."""

import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from steadystep.contract.order import data_digest
from steadystep.training.base.errors import GroupBroken, LeftAlone, Refusal
from steadystep.training.comm import message_tree
from steadystep.training.comm.group import Group
from steadystep.training.comm.intent import Action, declare
from steadystep.training.comm.message_tree import FAN_OUT, Invitation, children_of
from steadystep.training.comm.vote import Ballot, hold_vote

pytestmark = pytest.mark.unit

SIZE = 8


@pytest.fixture(params=["a tree", "gloo"])
def everyone(request, monkeypatch):
    """Runs a function on each worker of one group. Returns its results, or its errors."""
    monkeypatch.setattr(message_tree, "FAN_OUT", 2)  # three levels
    store, revoked = dist.HashStore(), threading.Event()

    def connect(rank):
        group = Group(store, rank, SIZE, torch.device("cpu"), "127.0.0.1", revoked.is_set)
        if request.param == "a tree":
            texts = group.gather_bytes(group.invite().model_dump_json().encode())
            group.connect_tree(list(map(Invitation.model_validate_json, texts)))
        return group

    def everyone(function):
        return [one.exception() or one.result() for one in [threads.submit(function, group) for group in groups]]

    with ThreadPoolExecutor(SIZE) as threads:
        groups, everyone.revoke = list(threads.map(connect, range(SIZE))), revoked.set
        yield everyone
        for group in groups:
            group.close()


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(1, 1100))
def test_the_tree_has_every_rank_once_and_in_order(size):
    def walk(rank, depth):
        children = children_of(rank, size)
        assert len(children) <= FAN_OUT
        assert depth <= 3
        return [rank, *(one for child in children for one in walk(child, depth + 1))]

    assert walk(0, 0) == list(range(size))


def test_all_get_the_same_tally_of_all_ballots(everyone):
    chance = random.Random(0)
    losses = [[(chance.uniform(-1e9, 1e9), 3.0) for _ in range(rank % 3)] for rank in range(SIZE)]
    indexes = [chance.sample(range(10**12), 20_000 if rank == 6 else rank) for rank in range(SIZE)]

    def vote(group):
        rank = group.rank
        ballot = Ballot(
            generation=5 - (rank == 3),
            stopping=rank == 7,
            seconds=rank / 10,
            micro_sizes=[rank] * (rank % 3),
            losses=losses[rank],
            indexes=indexes[rank],
            digest=float(rank == 5),
            used=[rank == 4, False, True],
            next_batch=rank + 9,
        )
        return hold_vote(group, ballot)

    tally, *others = everyone(vote)

    assert others == [tally] * (SIZE - 1)
    assert (tally.generation, tally.stopping, tally.redo, tally.states_agree) == (4, True, False, False)
    assert (tally.micro_batch_size, tally.accumulation_steps, tally.next_batch) == (7, 2, 9)
    assert (tally.seconds, tally.used) == (tuple(rank / 10 for rank in range(SIZE)), (True, False, True))
    assert tally.loss_sum == math.fsum(total for own in losses for total, _ in own)
    assert tally.data_digest == data_digest(index for own in indexes for index in own)


@pytest.mark.parametrize(("action", "error"), [(Action.EVALUATE, Refusal), (Action.LEAVE, LeftAlone)])
def test_all_hear_of_one_that_does_something_else(everyone, action, error):
    assert everyone(lambda group: declare(group, Action.STEP, 3)) == [None] * SIZE
    for found in everyone(lambda group: declare(group, action if group.rank == 6 else Action.STEP, 4)):
        assert isinstance(found, error)
        assert "worker 0 went on to the next step, but worker 6" in str(found)


def test_small_things_are_gathered_in_the_order_of_the_ranks(everyone):
    def gather(group):
        return group.gather(torch.tensor([group.rank, -1.5])).tolist(), group.gather_bytes(b"\xff" * group.rank)

    expected = [[rank, -1.5] for rank in range(SIZE)], [b"\xff" * rank for rank in range(SIZE)]
    assert everyone(gather) == [expected] * SIZE


def test_a_wait_for_a_frozen_worker_ends_when_the_generation_is_revoked(everyone):
    *others, _ = everyone(lambda group: everyone.revoke() if group.rank == 7 else declare(group, Action.STEP, 0))

    assert all(isinstance(found, GroupBroken) for found in others)
