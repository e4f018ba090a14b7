from collections import Counter

from rampgate.store import judge as judge_module
from tests.support.store import DAY, ERRORS, KEY, OTHER, StoredRun, T, count_rows, sample


def kept(stored, at=0, **paging):
    return stored.store.captures.list(KEY, stored.run.id, T + at, **paging)


def test_failures_take_all_but_a_fifth_of_a_full_set(store):
    stored = StoredRun(store, capture={"samples": 10})
    stored.ship(samples=[sample(f"o{n}", n) for n in range(15)])
    assert kept(stored).total == 10
    stored.ship(samples=[sample(f"f{n}", n, "failure") for n in range(15)])
    stored.ship(samples=[sample("o15", 15)])
    newest = [f"f{n}" for n in range(14, 6, -1)]
    assert [s.request for s in kept(stored).samples] == [*newest, "o15", "o14"]
    assert [s.request for s in kept(stored, offset=7, limit=2).samples] == ["f7", "o15"]


def test_a_long_canary_leaves_room_for_the_shadows_pairs(store):
    stored = StoredRun(store, capture={"samples": 10})
    stored.ship(samples=[sample(f"d{n}", 0, "disagreement", "stage-0") for n in range(10)])
    stored.ship(samples=[sample(f"f{n}", 9, "failure") for n in range(50)])
    assert Counter(s.cohort for s in kept(stored).samples) == {"stage-0": 5, "canary": 5}


def test_a_capture_is_read_only_by_its_rollout_and_only_until_it_expires(store):
    stored = StoredRun(store, capture={"retention": "1d"})
    stored.ship(samples=[sample("r", redaction=1), sample("unoffered", capture=False)])
    assert kept(stored).samples == [store.captures.get(KEY, "r", T)] == [sample("r", redaction=1)]
    assert store.captures.get(OTHER, "r", T) is store.captures.get(KEY, "r\0", T) is None
    assert store.captures.list(OTHER, stored.run.id, T).total == 0
    assert (kept(stored, DAY).total, store.captures.get(KEY, "r", T + DAY)) == (0, None)
    store.prune(T + DAY)
    assert count_rows(store, "captures") == 0


def test_capture_can_be_turned_off(store):
    StoredRun(store, capture={"samples": 0}).ship(samples=[sample("r")])
    assert count_rows(store, "captures") == 0


def test_the_judges_queue_is_bounded(store, monkeypatch):
    monkeypatch.setattr(judge_module, "LONGEST_QUEUE", 7)
    judge = {"name": "kind", "judge": {"question": "Is it kind?"}, "margin": "2pp"}
    stored = StoredRun(store, guardrails=[judge, ERRORS])
    for batch in "abc":
        stored.ship(samples=[sample(f"{batch}{n}", capture=False, judges=[0]) for n in range(5)])
    assert count_rows(store, "jobs") == 7
