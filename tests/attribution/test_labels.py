from rampgate.evidence.batch import Prediction
from tests.support.store import StoredRun, T, count_rows, key_of, posted


def labelled(store, **source):
    metric = {"name": "right", "label": {"jsonPath": "$.class"} | source, "margin": "2pp"}
    return StoredRun(store, primary=metric)


def predict(stored, request, predicted, at=0, cohort="canary", user=None):
    prediction = Prediction(request, cohort, key_of(user or request), T + at, 0, predicted)
    stored.ship(at, predictions=[prediction])


def label(request, truth, at=1):
    return posted(None, at, truth, "label", request=request)


def bad_events(stored, at, cohort="canary"):
    return stored.gather(at).cohorts[cohort].metrics[0].bad_events


def test_a_label_may_come_before_or_after_its_prediction(store):
    stored = labelled(store)
    stored.post(label("early", "cat"))
    stored.gather(1)
    predict(stored, "early", {1: "cat"})
    predict(stored, "late", {1: "cat"})
    assert stored.totals(1) == (1, 1, 1)
    assert stored.gather(1).feeds["right"].open == 1
    stored.post(label("late", "dog"))
    assert stored.totals(2) == (2, 2, 1)
    assert count_rows(store, "predictions") == 0


def test_only_the_first_label_counts(store):
    stored = labelled(store)
    predict(stored, "r", {1: 1})
    stored.post(label("r", "1"), label("r", 0.0))
    assert stored.totals(2) == (1, 1, 1)
    stored.post(label("r", 0.0))
    assert stored.totals(3) == (1, 1, 1)


def test_in_shadow_one_label_scores_both_arms_and_discordant_pairs_are_bad_events(store):
    stored = labelled(store, window="1h")
    pairs = {"both right": (1, 1), "both wrong": (0, 0), "a": (1, 0), "b": (1, None), "c": (0, 1)}
    for request, pair in pairs.items():
        predict(stored, request, dict(enumerate(pair)), cohort="stage-0")
        stored.post(label(request, 1.0))
    assert stored.totals(1, arm=0, cohort="stage-0") == (5, 5, 3)
    assert stored.totals(1, arm=1, cohort="stage-0") == (5, 5, 2)
    assert bad_events(stored, 1, "stage-0") == {0.5: {0: 1, 1: 2}}


def test_in_a_canary_labels_wait_out_the_window_in_request_order(store):
    stored = labelled(store, window="60s")
    predict(stored, "first", {0: 0}, at=0)
    predict(stored, "second", {1: 0}, at=10)
    stored.post(label("second", 1.0, at=11), label("first", 1.0, at=50))
    assert bad_events(stored, 59) == {}
    assert bad_events(stored, 60) == {0.5: {0: 1}}
    assert bad_events(stored, 70) == {0.5: {0: 1, 1: 1}}


def test_recall_leaves_out_true_negatives_and_pools_a_units_requests(store):
    stored = labelled(store, measure="recall")
    for request, predicted, truth in (("a", 1, True), ("b", 0, True), ("c", 0, False)):
        predict(stored, request, {1: predicted}, user="ann")
        stored.post(label(request, truth))
    assert stored.totals(1) == (1, 2, 1)


def test_an_unenrolled_units_label_is_in_neither_arm(store):
    stored = labelled(store)
    predict(stored, "r", {-1: 1})
    stored.post(label("r", 1.0))
    metric = stored.gather(1).cohorts["canary"].metrics[0]
    assert (metric.unenrolled, metric.arms) == ((1, 1), {})


def test_a_prediction_that_is_no_plain_value_is_wrong_and_blocks_nothing(store):
    stored, deep = labelled(store), []
    for _ in range(400):
        deep = [deep, 1]
    for request, predicted in {"deep": deep, "keyed": {1: b"x"}, "wrapped": [[1]]}.items():
        predict(stored, request, {1: predicted})
        stored.post(label(request, 1.0))
    assert stored.totals(1) == (3, 3, 1)


def test_a_mirrored_request_keeps_its_pair_while_stable_is_being_measured(store):
    stored = labelled(store)
    alone, pair = (({0: 1}, 0, "baseline"), ({0: 1, 1: 0}, 0, "stage-0"))
    for request, order in (("a", (alone, pair)), ("b", (pair, alone))):
        for fields in order:
            predict(stored, request, *fields)
    stored.post(label("a", 1), label("b", 1))
    assert stored.totals(2, cohort="stage-0") == (2, 2, 0)
    assert (stored.gather(2).feeds["right"].open, count_rows(store, "predictions")) == (0, 0)


def test_a_label_that_came_first_scores_the_pair_too(store):
    stored = labelled(store, window="1h")
    stored.post(label("r", 1))
    predict(stored, "r", {0: 1}, cohort="baseline")
    predict(stored, "r", {0: 1, 1: 1}, cohort="stage-0")
    assert stored.totals(2, cohort="stage-0") == (1, 1, 1)
    assert count_rows(store, "predictions") == 0


def test_an_unenrolled_units_wrong_prediction_is_no_bad_event(store):
    stored = labelled(store)
    predict(stored, "r", {-1: 0})
    stored.post(label("r", 1.0))
    metric = stored.gather(1).cohorts["canary"].metrics[0]
    assert (metric.unenrolled, metric.bad_events) == ((1, 0), {})
