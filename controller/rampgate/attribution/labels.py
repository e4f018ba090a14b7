"""Predictions meet their labels, whichever comes first, and are scored once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from rampgate.attribution.outcomes import event_key
from rampgate.attribution.storage import LabelCounts, NewOutcomes, RunStorage, StoredPrediction
from rampgate.evidence.batch import Prediction
from rampgate.evidence.builder import BatchBuilder, CohortBuilder
from rampgate.metrics.label import labelled_class, score_label
from rampgate.routing import BASELINE
from rampgate.spec.sources import LabelSource
from rampgate.spec.state import UNENROLLED

DEEPEST = 16
"""The nesting of a prediction."""

_SCALAR = (str, int, float, type(None))


def add_predictions(storage: RunStorage, predictions: Sequence[Prediction]) -> None:
    """While stable is being measured, a mirrored request comes twice. Its pair is the one kept,
    which measures stable too."""
    progress = storage.progress
    ordered = sorted(predictions, key=lambda prediction: prediction.cohort != BASELINE)
    for index, source in _sources(storage).items():
        new = {storage.outcomes.request_key(p.request): p for p in ordered if p.metric == index}
        if not new:
            continue
        waiting = storage.predictions(index, new)
        progress.unscored[index] = progress.unscored.get(index, 0) + len(new) - len(waiting)
        for stored in waiting:
            if stored.prediction.cohort != BASELINE:
                del new[stored.request]
            elif stored.due is not None:
                progress.labelled -= 1
        _join(storage, index, source, {request: _scorable(p) for request, p in new.items()})


def attach_labels(storage: RunStorage, arrived: NewOutcomes) -> None:
    """Give waiting predictions the labels that have just come."""
    for index, source in _sources(storage).items():
        labels = arrived.get(event_key(source.event), ())
        counts_of(storage, index).posted += len(labels)
        requests = {request for _, _, request, _ in labels if request is not None}
        if requests and storage.progress.unscored.get(index):
            waiting = storage.predictions(index, requests)
            unlabelled = {p.request: p.prediction for p in waiting if p.due is None}
            _join(storage, index, source, unlabelled)


def score_due(storage: RunStorage, now: float, limit: int) -> int:
    """Score up to `limit` predictions, the earliest requests first, and return how many."""
    if not storage.progress.labelled:
        return 0
    due = storage.due_predictions(now, limit)
    sources = _sources(storage)
    builder = BatchBuilder(storage.run.plan, keep_times=True)
    scored = defaultdict(list)
    for stored in due:
        prediction = stored.prediction
        _score(builder[prediction.cohort], sources[prediction.metric], stored)
        scored[prediction.metric].append(stored.request)
    for batch in builder.build():
        # A label's bad event counts at the share among enrolled units, so only theirs are kept.
        batch.bad_events = [event for event in batch.bad_events if event.arm != UNENROLLED]
        storage.fold(batch)
    for index, requests in scored.items():
        storage.drop_predictions(index, requests)
        storage.progress.unscored[index] -= len(requests)
    storage.progress.labelled -= len(due)
    return len(due)


def counts_of(storage: RunStorage, metric: int) -> LabelCounts:
    return storage.progress.labels.setdefault(metric, LabelCounts())


def _sources(storage: RunStorage) -> dict[int, LabelSource]:
    return {index: m.label for index, m in enumerate(storage.run.plan.metrics) if m.label}


def _join(
    storage: RunStorage, metric: int, source: LabelSource, predictions: Mapping[int, Prediction]
) -> None:
    """Store predictions with the labels that they have. A pair is due at once, and any other
    when its window ends."""
    labels = storage.outcomes.by_request(source.event, predictions) if predictions else []
    truths = {label.request: label.truth for label in reversed(labels)}  # The first one counts.
    joined = []
    for request, prediction in sorted(predictions.items()):
        due = None
        if request in truths:
            paired = storage.open_cohort(prediction.cohort).paired
            due = prediction.time if paired else prediction.time + source.window
        joined.append(StoredPrediction(request, prediction, truths.get(request), due))
    storage.put_predictions(joined)
    storage.progress.labelled += len(truths)
    counts_of(storage, metric).matched += len(labels)


def _score(builder: CohortBuilder, source: LabelSource, stored: StoredPrediction) -> None:
    """An arm gets a value where the request is in the measure's denominator. The label's class
    counts either way, since the classes show whether the measure could have failed."""
    assert stored.truth is not None
    truth = msgspec.json.decode(stored.truth)
    prediction = stored.prediction
    scores = {
        arm: score
        for arm, predicted in prediction.predicted.items()
        if (score := score_label(source, predicted, truth)) is not None
    }
    builder.add(prediction.metric, prediction.unit, prediction.time, scores)
    if (name := labelled_class(source, truth)) is not None:
        for arm in prediction.predicted:
            builder.histograms[prediction.metric][arm][name] += 1


def _scorable(prediction: Prediction) -> Prediction:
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
