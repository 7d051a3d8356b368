import json

import pytest

from steadystep_operator.kube.client.cache import Store
from steadystep_operator.kube.client.gateway import Page

pytestmark = pytest.mark.unit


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
    store = Store(lambda item: True)
    for uid, version in (("listed", 1), ("deleted", 2), ("just-made", 11)):
        store.put(body(uid, version))
    store.prune({"listed"}, version=10)
    assert set(store) == {"listed", "just-made"}


def test_an_unreadable_object_is_passed_over(caplog):
    store = Store(lambda item: item["value"])
    store.put(body("odd", 1))
    assert not store
    assert "Cannot read /odd" in caplog.text


def test_a_page_is_read_even_with_a_deeply_nested_object_in_it():
    deep = body("deep", 7, spec=json.loads("[" * 300 + "]" * 300))
    page = Page(json.dumps({"metadata": {"resourceVersion": "9"}, "items": [deep]}).encode())
    assert (page.version, page.next_page, page.versions, page.objects()) == (9, "", {"deep": 7}, [deep])
