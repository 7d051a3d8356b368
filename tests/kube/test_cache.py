import asyncio

from steadystep_operator.allocation.snapshot import Request
from steadystep_operator.kube.cache import Cache, Store
from steadystep_operator.kube.placement import Placement
from steadystep_operator.kube.workqueue import WorkQueue


def body(uid, version, **fields):
    return {"metadata": {"uid": uid, "name": uid, "resourceVersion": str(version)}, **fields}


def test_late_news_neither_undoes_a_write_nor_revives_what_is_gone():
    store = Store(lambda item: item["value"])
    store.put(body("a", 10, value="written"))
    store.put(body("a", 9, value="watched"))
    store.remove("b")
    store.put(body("b", 8, value="listed"))
    assert dict(store) == {"a": "written"}


def test_a_list_drops_what_it_lacks_unless_that_is_newer():
    store = Store(lambda item: None)
    for uid, version in (("listed", 1), ("deleted", 2), ("just-made", 11)):
        store.put(body(uid, version))
    store.prune({"listed"}, version=10)
    assert set(store) == {"listed", "just-made"}


def test_an_unreadable_object_is_passed_over(caplog):
    store = Store(lambda item: item["value"])
    store.put(body("odd", 1))
    assert not store
    assert "Cannot read /odd" in caplog.text


def test_room_for_a_pod_that_is_being_created_goes_to_no_one_else():
    cache, woken = Cache(), []
    placement = Placement(cache, woken.append)
    status = {"allocatable": {"gpu": "1"}, "conditions": [{"type": "Ready", "status": "True"}]}
    cache.nodes.put(body("a", 1, status=status))
    placement.submit(Request("younger", 1, 1, {"gpu": 1000}, created=2))
    assert placement.grant("younger").additions == ("a",)
    placement.expect("younger", {"pod": "a"})
    placement.submit(Request("older", 1, 1, {"gpu": 1000}, created=1))
    assert placement.grant("older").size == 0

    woken.clear()
    placement.withdraw("younger")
    assert woken == ["older"]
    assert placement.grant("older").additions == ("a",)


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
