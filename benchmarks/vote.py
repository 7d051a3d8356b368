"""How the vote that ends a step grows with the number of workers. docs/benchmarks.md explains it.

The workers are threads, with real sockets between them. They share this machine's cores, where real ones would each
have their own. So the figure is the processor time along the slowest path: a leaf's, its parent's, and so on.
"""

import random
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from types import SimpleNamespace

import torch
import torch.distributed as dist

from steadystep.training.comm import message_tree
from steadystep.training.comm.group import Group
from steadystep.training.comm.message_tree import MessageTree, children_of
from steadystep.training.comm.vote import Ballot, hold_vote

SAMPLES_EACH, PARAMETERS, VOTES = 8, 300, 15


def ballot(rank):
    chance = random.Random(rank)
    return Ballot(
        generation=1,
        stopping=False,
        seconds=chance.random(),
        micro_sizes=[SAMPLES_EACH],
        losses=[(chance.random(), SAMPLES_EACH)],
        indexes=chance.sample(range(10**9), SAMPLES_EACH),
        used=[True] * PARAMETERS,
    )


def median_seconds(action, clock):
    times = []
    for _ in range(VOTES):
        started = clock()
        action()
        times.append(clock() - started)
    return median(times)


def along_the_tree(size):
    """Seconds, and messages that follow one another."""
    trees = [MessageTree("127.0.0.1", lambda: None) for _ in range(size)]
    invitations = [tree.invitation for tree in trees]

    def work(rank):
        trees[rank].connect(rank, invitations, 60)
        group, own = SimpleNamespace(reduce=lambda *arguments: trees[rank].reduce(*arguments, 60)), ballot(rank)
        return median_seconds(lambda: hold_vote(group, own), time.thread_time)

    def slowest_path(rank):
        seconds, hops = max((slowest_path(child) for child in children_of(rank, size)), default=(0, -2))
        return own[rank] + seconds, hops + 2

    with ThreadPoolExecutor(size) as threads:
        own = list(threads.map(work, range(size)))
    for tree in trees:
        tree.close()
    return slowest_path(0)


def round_a_ring(size):
    """The seconds of one all-gather by gloo, as the clock on the wall has them."""
    store = dist.HashStore()

    def work(rank):
        group, row = Group(store, rank, size, torch.device("cpu"), "127.0.0.1", lambda: False), torch.zeros(PARAMETERS)
        return median_seconds(lambda: group.gather(row), time.perf_counter), group

    with ThreadPoolExecutor(size) as threads:
        return max(seconds for seconds, _ in list(threads.map(work, range(size))))


resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
message_tree._POLL_SECONDS = 60  # or the waiting threads would take the cores from the working ones
print("Workers   the vote, ms   messages in a row   an all-gather, ms   messages in a row")
for size in (2, 4, 8, 32, 128, 1024):
    seconds, hops = along_the_tree(size)
    ring = f"{1000 * round_a_ring(size):.2f}" if size <= 32 else ""
    print(f"{size:<10}{1000 * seconds:<15.2f}{hops:<20}{ring:<20}{size - 1}")
