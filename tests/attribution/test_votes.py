import pytest

from rampgate.evidence.batch import Impression
from tests.support.store import StoredRun, T, key_of, posted


@pytest.fixture
def stored(store):
    merged = {"interleave": {"percent": 10, "jsonPath": "$.items", "window": "100s"}}
    return StoredRun(store, stages=[merged, {"canary": {"percent": 50}}])


def show(stored, user, request, at=0, now=None):
    teams = {"old": 0, "new": 1, "newer": 1}
    impression = Impression(request, "stage-0", key_of(user), T + at, teams)
    stored.ship(now or at, impressions=[impression])


def click(stored, request, *items, at=1, now=None):
    stored.post(*(posted(None, at, event="click", request=request, item=i) for i in items), now=now)


def votes(stored, at):
    return stored.gather(at).votes["stage-0"]


def test_a_unit_has_one_vote_once_its_window_closes(stored):
    for user, request in (("ann", "a1"), ("ann", "a2"), ("bob", "b"), ("tie", "t"), ("idle", "i")):
        show(stored, user, request)
    click(stored, "a1", "new", "newer")
    click(stored, "a2", "new", "old")
    click(stored, "b", "old", "unlisted")
    click(stored, "t", "old", "new", "new")
    assert votes(stored, 99) == (0, 0)
    click(stored, "i", "new", at=101)
    assert votes(stored, 101) == (1, 1)


def test_a_late_click_changes_the_vote(stored):
    show(stored, "ann", "a")
    click(stored, "a", "old")
    assert votes(stored, 100) == (1, 0)
    click(stored, "a", "new", now=200)
    assert votes(stored, 200) == (0, 0)
    click(stored, "a", "newer", now=201)
    assert votes(stored, 201) == (0, 1)


def test_a_list_may_arrive_after_its_click_and_its_window(stored):
    show(stored, "ann", "first")
    click(stored, "second", "new", at=20)
    assert votes(stored, 100) == (0, 0)
    show(stored, "ann", "second", at=19, now=150)
    assert votes(stored, 150) == (0, 1)
