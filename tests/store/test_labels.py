from rampgate.evidence import batch
from tests.support.store import StoredRun, T, count_rows, key_of, posted


def labelled(store, **source):
    metric = {"name": "right", "label": {"jsonPath": "$.class"} | source, "margin": "2pp"}
    return StoredRun(store, primary=metric)


def predict(scene, request, predicted, at=0, cohort="canary", user=None):
    prediction = batch.Prediction(request, cohort, key_of(user or request), T + at, 0, predicted)
    scene.ship(at, predictions=[prediction])


def label(request, truth, at=1):
    return posted(None, at, truth, "label", request=request)


def strikes(scene, at, cohort="canary"):
    return scene.gather(at).cohorts[cohort].metrics[0].bad_events


def test_a_label_may_come_before_or_after_its_prediction(store):
    scene = labelled(store)
    scene.report(label("early", "cat"))
    scene.gather(1)
    predict(scene, "early", {1: "cat"})
    predict(scene, "late", {1: "cat"})
    assert scene.totals(1) == (1, 1, 1)
    assert scene.gather(1).feeds["right"].open == 1
    scene.report(label("late", "dog"))
    assert scene.totals(2) == (2, 2, 1)
    assert count_rows(store, "predictions") == 0


def test_only_the_first_label_counts(store):
    scene = labelled(store)
    predict(scene, "r", {1: 1})
    scene.report(label("r", "1"), label("r", 0.0))
    assert scene.totals(2) == (1, 1, 1)
    scene.report(label("r", 0.0))
    assert scene.totals(3) == (1, 1, 1)


def test_in_shadow_one_label_scores_both_arms_and_discordant_pairs_strike(store):
    scene = labelled(store, window="1h")
    pairs = {"both right": (1, 1), "both wrong": (0, 0), "a": (1, 0), "b": (1, None), "c": (0, 1)}
    for request, pair in pairs.items():
        predict(scene, request, dict(enumerate(pair)), cohort="stage-0")
        scene.report(label(request, 1.0))
    assert scene.totals(1, arm=0, cohort="stage-0") == (5, 5, 3)
    assert scene.totals(1, arm=1, cohort="stage-0") == (5, 5, 2)
    assert strikes(scene, 1, "stage-0") == {0.5: {0: 1, 1: 2}}


def test_in_a_canary_labels_wait_out_the_window_in_request_order(store):
    scene = labelled(store, window="60s")
    predict(scene, "first", {0: 0}, at=0)
    predict(scene, "second", {1: 0}, at=10)
    scene.report(label("second", 1.0, at=11), label("first", 1.0, at=50))
    assert strikes(scene, 59) == {}
    assert strikes(scene, 60) == {0.5: {0: 1}}
    assert strikes(scene, 70) == {0.5: {0: 1, 1: 1}}


def test_recall_leaves_out_true_negatives_and_pools_a_units_requests(store):
    scene = labelled(store, measure="recall")
    for request, predicted, truth in (("a", 1, True), ("b", 0, True), ("c", 0, False)):
        predict(scene, request, {1: predicted}, user="ann")
        scene.report(label(request, truth))
    assert scene.totals(1) == (1, 2, 1)


def test_an_unenrolled_units_label_is_in_neither_arm(store):
    scene = labelled(store)
    predict(scene, "r", {-1: 1})
    scene.report(label("r", 1.0))
    track = scene.gather(1).cohorts["canary"].metrics[0]
    assert (track.unenrolled, track.arms) == ((1, 1), {})


def test_a_prediction_that_is_no_plain_value_is_wrong_and_blocks_nothing(store):
    scene, deep = labelled(store), []
    for _ in range(400):
        deep = [deep, 1]
    for request, predicted in {"deep": deep, "keyed": {1: b"x"}, "wrapped": [[1]]}.items():
        predict(scene, request, {1: predicted})
        scene.report(label(request, 1.0))
    assert scene.totals(1) == (3, 3, 1)


def test_a_mirrored_request_keeps_its_pair_while_stable_is_being_measured(store):
    scene = labelled(store)
    alone, pair = (({0: 1}, 0, "baseline"), ({0: 1, 1: 0}, 0, "stage-0"))
    for request, order in (("a", (alone, pair)), ("b", (pair, alone))):
        for fields in order:
            predict(scene, request, *fields)
    scene.report(label("a", 1), label("b", 1))
    assert scene.totals(2, cohort="stage-0") == (2, 2, 0)
    assert (scene.gather(2).feeds["right"].open, count_rows(store, "predictions")) == (0, 0)


def test_a_label_that_came_first_scores_the_pair_too(store):
    scene = labelled(store, window="1h")
    scene.report(label("r", 1))
    predict(scene, "r", {0: 1}, cohort="baseline")
    predict(scene, "r", {0: 1, 1: 1}, cohort="stage-0")
    assert scene.totals(2, cohort="stage-0") == (1, 1, 1)
    assert count_rows(store, "predictions") == 0
