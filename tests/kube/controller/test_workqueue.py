import asyncio

import pytest

from steadystep_operator.kube.controller.workqueue import WorkQueue

pytestmark = pytest.mark.unit


def test_a_key_waits_once_and_is_not_handed_out_while_it_is_worked_on():
    async def order():
        queue = WorkQueue()
        for key in "aab":
            queue.add(key)
        taken = [await queue.take()]
        for key in "ac":
            queue.add(key)
        taken += [await queue.take(), await queue.take()]
        queue.retry("a", 0)
        return [*taken, await queue.take()], len(queue)

    assert asyncio.run(order()) == (["a", "b", "c", "a"], 0)


def test_other_news_never_queues_behind_routine_work():
    async def order():
        queue = WorkQueue()
        for key in "abcb":
            queue.add_paced(key)
        for key in "xc":
            queue.add(key)
        taken = [await queue.take() for _ in range(4)]
        queue.add_paced("d")
        return [*taken, await queue.take()], len(queue)

    assert asyncio.run(order()) == (["a", "x", "c", "b", "d"], 0)
