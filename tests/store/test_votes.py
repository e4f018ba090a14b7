import pytest

from rampgate.evidence import batch
from tests.support.store import StoredRun, T, key_of, posted


@pytest.fixture
def scene(store):
    merged = {"interleave": {"percent": 10, "jsonPath": "$.items", "window": "100s"}}
    return StoredRun(store, stages=[merged, {"canary": {"percent": 50}}])


def show(scene, user, request, at=0, now=None):
    teams = {"old": 0, "new": 1, "newer": 1}
    impression = batch.Impression(request, "stage-0", key_of(user), T + at, teams)
    scene.ship(now or at, impressions=[impression])


def click(scene, request, *items, at=1, now=None):
    scene.report(
        *(posted(None, at, event="click", request=request, item=i) for i in items), now=now
    )


def votes(scene, at):
    return scene.gather(at).votes["stage-0"]


def test_a_unit_has_one_vote_once_its_window_closes(scene):
    for user, request in (("ann", "a1"), ("ann", "a2"), ("bob", "b"), ("tie", "t"), ("idle", "i")):
        show(scene, user, request)
    click(scene, "a1", "new", "newer")
    click(scene, "a2", "new", "old")
    click(scene, "b", "old", "unlisted")
    click(scene, "t", "old", "new", "new")
    assert votes(scene, 99) == (0, 0)
    click(scene, "i", "new", at=101)
    assert votes(scene, 101) == (1, 1)


def test_a_late_click_changes_the_vote(scene):
    show(scene, "ann", "a")
    click(scene, "a", "old")
    assert votes(scene, 100) == (1, 0)
    click(scene, "a", "new", now=200)
    assert votes(scene, 200) == (0, 0)
    click(scene, "a", "newer", now=201)
    assert votes(scene, 201) == (0, 1)


def test_a_list_may_arrive_after_its_click_and_its_window(scene):
    show(scene, "ann", "first")
    click(scene, "second", "new", at=20)
    assert votes(scene, 100) == (0, 0)
    show(scene, "ann", "second", at=19, now=150)
    assert votes(scene, 150) == (0, 1)
