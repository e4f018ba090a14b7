"""Predictions meet their labels, whichever comes first, and are scored once."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import msgpack
from sqlalchemy import bindparam, delete, select

from rampgate.evidence import batch
from rampgate.metrics.label import score_label
from rampgate.routing import BASELINE, cohorts_of
from rampgate.spec.metrics import Metric
from rampgate.spec.sources import LabelSource
from rampgate.spec.state import CANDIDATE, CONTROL
from rampgate.store import outcomes
from rampgate.store.bulk import Upsert, among, fetch_tuples, table_of
from rampgate.store.cohorts import StoredCohort
from rampgate.store.outcomes import NewOutcome
from rampgate.store.run_evidence import RunEvidence
from rampgate.store.tables import PredictionRow

DEEPEST = 16
"""The nesting of a prediction."""

_SCALAR = (str, int, float, type(None))
_table = table_of(PredictionRow)
_OF_RUN = _table.c.run == bindparam("owner")
_NAMED = (_OF_RUN, among(_table.c.request, "keys"), _table.c.metric == bindparam("index"))
_WAITING = select(_table.c.request, _table.c.prediction, _table.c.due).where(*_NAMED)
_DUE = (
    select(_table.c.request, _table.c.prediction, _table.c.truth)
    .where(_OF_RUN, _table.c.due <= bindparam("now"))
    .order_by(_table.c.due)
    .limit(bindparam("limit"))
)
_PUT = Upsert(PredictionRow, "run request metric prediction truth due", "prediction truth due")
_DROP = delete(_table).where(*_NAMED)
_PREDICTION = msgpack.Decoder(batch.Prediction)


def sources(book: RunEvidence) -> dict[int, LabelSource]:
    return {index: metric.label for index, metric in enumerate(book.plan.metrics) if metric.label}


def predict(book: RunEvidence, predictions: Sequence[batch.Prediction]) -> None:
    """While stable is being measured, a mirrored request comes twice. Its pair is the one kept,
    which measures stable too."""
    ordered = sorted(predictions, key=lambda p: p.cohort != BASELINE)
    for index, source in sources(book).items():
        own = {outcomes.request_key(book.tx, p.request): p for p in ordered if p.metric == index}
        if not own:
            continue
        added = len(own)
        for request, waiting, due in _waiting(book, index, own):
            added -= 1
            if _PREDICTION.decode(waiting).cohort != BASELINE:
                del own[request]
            elif due is not None:
                book.progress.labelled -= 1
        book.progress.unscored[index] = book.progress.unscored.get(index, 0) + added
        _put(book, source, {request: _scorable(p) for request, p in own.items()})


def attach(book: RunEvidence, arrivals: Mapping[str, list[NewOutcome]]) -> None:
    """Give waiting predictions the labels that have just come."""
    for index, source in sources(book).items():
        requests = {a.request for a in arrivals.get(source.event, ()) if a.request is not None}
        if requests and book.progress.unscored.get(index):
            rows = _waiting(book, index, requests)
            _put(book, source, {key: _PREDICTION.decode(p) for key, p, due in rows if due is None})


def score_due(book: RunEvidence, now: float, limit: int) -> int:
    """Score up to `limit` predictions, the earliest requests first, and return how many."""
    if not book.progress.labelled:
        return 0
    rows = fetch_tuples(book.connection, _DUE, {"owner": book.id, "now": now, "limit": limit})
    tallies: dict[str, batch.CohortBatch] = {}
    scored = defaultdict(list)
    for request, encoded, truth in rows:
        prediction = _PREDICTION.decode(encoded)
        if prediction.cohort not in tallies:
            tallies[prediction.cohort] = batch.CohortBatch(prediction.cohort)
        _score(book, tallies[prediction.cohort], prediction, msgspec.json.decode(truth))
        scored[prediction.metric].append(request)
    for tally in tallies.values():
        book.fold(tally)
    for index, requests in scored.items():
        book.connection.execute(_DROP, {"owner": book.id, "index": index, "keys": requests})
        book.progress.unscored[index] -= len(requests)
    book.progress.labelled -= len(rows)
    return len(rows)


def _scorable(prediction: batch.Prediction) -> batch.Prediction:
    """A value that scoring could choke on would fail every later look, so it counts as missing."""
    if all(isinstance(value, _SCALAR) for value in prediction.predicted.values()):
        return prediction
    predicted = {
        arm: v if _is_json(v, DEEPEST) else None for arm, v in prediction.predicted.items()
    }
    return msgspec.structs.replace(prediction, predicted=predicted)


def _is_json(value: object, depth: int) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) for key in value) and _is_json([*value.values()], depth)
    if isinstance(value, list):
        return depth > 0 and all(_is_json(item, depth - 1) for item in value)
    return isinstance(value, _SCALAR)


def _waiting(book: RunEvidence, index: int, requests: Collection[int]) -> Sequence[Any]:
    wanted = {"owner": book.id, "index": index, "keys": sorted(requests)}
    return fetch_tuples(book.connection, _WAITING, wanted)


def _put(
    book: RunEvidence, source: LabelSource, predictions: Mapping[int, batch.Prediction]
) -> None:
    found = outcomes.by_request(book.tx, source.event, predictions) if predictions else ()
    truths = {label.request: label.truth for label in reversed(found)}  # The first one counts.
    rows = []
    for request, prediction in sorted(predictions.items()):
        due = None
        if request in truths:
            due = prediction.time + (0 if book.cohort(prediction.cohort).paired else source.window)
        encoded = msgpack.encode(prediction)
        rows.append((book.id, request, prediction.metric, encoded, truths.get(request), due))
    _PUT(book.connection, rows)
    book.progress.labelled += len(truths)


def _score(
    book: RunEvidence, tally: batch.CohortBatch, prediction: batch.Prediction, truth: object
) -> None:
    index, width = prediction.metric, 2 * len(book.plan.metrics)
    metric = book.plan.metrics[index]
    assert metric.label
    scores = {}
    for arm, predicted in prediction.predicted.items():
        if (score := score_label(metric.label, predicted, truth)) is None:
            continue
        if arm < 0:
            tally.unenrolled = tally.unenrolled or [0.0] * width
            tally.unenrolled[2 * index] += 1
            tally.unenrolled[2 * index + 1] += score
            continue
        values = [0.0] * width
        values[2 * index : 2 * index + 2] = 1.0, score
        tally.increments.append(batch.Increment(prediction.unit, arm, prediction.time, values))
        scores[arm] = score
    cohort = book.cohort(tally.cohort)
    if (arm_at_fault := _fault(cohort, metric, scores)) is not None:
        share = cohorts_of(book.plan)[cohort.name].enrolled_share
        strike = batch.BadEvent(index, prediction.unit, arm_at_fault, share, prediction.time)
        tally.bad_events.append(strike)


def _fault(cohort: StoredCohort, metric: Metric, scores: dict[int, float]) -> int | None:
    """The arm to strike. Where both answered, only a discordant pair tells them apart."""
    bad = [arm for arm, score in scores.items() if metric.is_bad(score)]
    comparable = not cohort.paired or scores.keys() >= {CONTROL, CANDIDATE}
    counts = metric.is_rate and comparable and cohort.name != BASELINE
    return bad[0] if counts and len(bad) == 1 else None
