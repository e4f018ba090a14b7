"""Scores one request's answers on every metric of a plan."""

from collections import defaultdict
from functools import cached_property
from hashlib import blake2b
from typing import Any, Literal

from rampgate.evidence.batch import Prediction, RedactedExchange, bin_of
from rampgate.metrics import disagreement, usage
from rampgate.metrics.exchange import ArmResponse, Exchange, ResponseReader, Scores
from rampgate.metrics.latency import slow_value
from rampgate.responses.compression import inflate
from rampgate.responses.json_documents import Unreadable, parse_json
from rampgate.responses.matching import RequestMatcher
from rampgate.responses.parse import PARSERS
from rampgate.scoring.captures import TokenBucket, redacted_exchange, shown_path
from rampgate.spec.metrics import Metric
from rampgate.spec.policy import Match, PolicySpec
from rampgate.spec.sources import DisagreementSource, DriftSource, LabelSource, LatencySource
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED

MOST_CLASSES = 1000
"""How many classes a drift metric tells apart."""

Interest = Literal["disagreement", "failure", "ordinary"]
_NO_VALUE = (Unreadable, RecursionError)
_MISSING = object()


class Scorer:
    def __init__(self, plan: PolicySpec) -> None:
        self.plan = plan
        self.dialect = PARSERS[plan.protocol]
        self.usual_calls = RequestMatcher(Match(), plan.protocol)
        self.reads_bodies = self.dialect.reports_errors or any(map(_needs_body, plan.metrics))
        """If not, the rules in `outcome` give the same values as `score`."""
        self.repeats = any(m.disagreement and m.disagreement.noise_floor for m in plan.metrics)
        """Whether a shadow pair needs a second answer from stable."""
        self.classes: dict[int, set[int | str]] = defaultdict(set)
        self._offers = {True: TokenBucket(5, 100), False: TokenBucket(1, 20)}
        self._wanted = {True: TokenBucket(5, 100), False: TokenBucket(1, 20)}

    def wants_sample(self, now: float, failed: bool) -> bool:
        """Whether to score an exchange only so that it may be captured."""
        return bool(self.plan.capture.samples) and self._wanted[failed].admits(now)

    def score(self, scene: Exchange) -> Scores:
        sheet = _Sheet(self, scene)
        for index, metric in enumerate(self.plan.metrics):
            sheet.fill(index, metric)
        if all(take.side.arm != UNENROLLED and not take.abandoned for take in sheet.takes):
            sheet.scores.sample = self._sample(sheet)
        return sheet.scores

    def _sample(self, sheet: "_Sheet") -> RedactedExchange | None:
        scene, interest = sheet.scene, sheet.interest()
        capture = bool(scene.capture and self.plan.capture.samples)
        capture = capture and self._offers[interest != "ordinary"].admits(scene.time)
        judges = [
            index
            for index, metric in enumerate(self.plan.metrics)
            if metric.judge and _draw(scene.request) < metric.judge.sample / 100
        ]
        judges = judges if any(take.succeeded for take in sheet.takes) else []
        if not (capture or judges):
            return None
        unit = scene.unit_text.decode(errors="replace")
        body, replies = redacted_exchange(
            self.plan, self.dialect, sheet.shown_request, sheet.takes, unit
        )
        for reply in replies:
            reply.faults = sheet.faults(reply.arm)
        path = shown_path(scene.path, unit)
        return RedactedExchange(
            scene.request, scene.cohort, scene.unit, scene.time, path, body, replies,
            interest, capture, judges,
        )  # fmt: skip


class _Sheet:
    """The scores of one scene, as they are filled in."""

    def __init__(self, scorer: Scorer, scene: Exchange) -> None:
        self._scorer, self.scene = scorer, scene
        self.takes = [self._take(side) for side in scene.sides]
        self.scores = Scores({side.arm: [None] * len(scorer.plan.metrics) for side in scene.sides})
        by_arm = {take.side.arm: take for take in self.takes if take.succeeded}
        both = CONTROL in by_arm and CANDIDATE in by_arm
        self._pair = (by_arm[CONTROL], by_arm[CANDIDATE]) if both else ()

    def fill(self, index: int, metric: Metric) -> None:
        if metric.label:
            self._label(index, metric.label)
        elif metric.disagreement:
            self._disagreement(index, metric.disagreement)
        elif metric.drift:
            self._drift(index, metric.drift)
        else:
            for take in self.takes:
                self.scores.values[take.side.arm][index] = self._value(index, metric, take)

    def faults(self, arm: int) -> list[str]:
        values = zip(self._scorer.plan.metrics, self.scores.values[arm], strict=True)
        return [
            m.name for m, value in values if value is not None and m.is_rate and m.is_bad(value)
        ]

    def interest(self) -> Interest:
        faults = [self.faults(take.side.arm) for take in self.takes]
        if not all(take.succeeded for take in self.takes) or self.scores.unreadable:
            return "failure"
        if any(found != faults[0] for found in faults):
            return "disagreement"
        return "failure" if any(faults) else "ordinary"

    @property
    def shown_request(self) -> Any:
        try:
            return self._request
        except Unreadable:
            return (
                "[a body that is not JSON]"
                if self.scene.body_encoding
                else (self.scene.body.decode(errors="replace"))
            )

    @cached_property
    def _request(self) -> Any:
        return parse_json(inflate(self.scene.body, self.scene.body_encoding))

    def _take(self, side: ArmResponse) -> ResponseReader:
        scorer = self._scorer
        usual = scorer.usual_calls.matches(b"POST", self.scene.path.encode(errors="replace"))
        return ResponseReader(side, scorer.dialect, scorer.plan.failing_statuses, usual)

    def _unreadable(self, index: int, take: ResponseReader) -> None:
        self.scores.unreadable.append((index, take.side.arm))

    def _value(self, index: int, metric: Metric, take: ResponseReader) -> float | None:
        if metric.latency:
            return self._latency(index, metric.latency, take)
        try:
            if metric.errors:
                return take.error(metric.errors)
            if metric.kind not in usage.MEASURED or not take.succeeded:
                return None
            return usage.value_of(metric, take, lambda: self._request)
        except _NO_VALUE:
            self._unreadable(index, take)
            return None

    def _latency(self, index: int, source: LatencySource, take: ResponseReader) -> float | None:
        milliseconds, came = take.timing(source)
        if came:
            self.scores.bins.append((index, take.side.arm, bin_of(milliseconds)))
        return slow_value(milliseconds, self.scene.thresholds.get(index), came)

    def _label(self, index: int, source: LabelSource) -> None:
        predicted: dict[int, Any] = {}
        for take in self.takes:
            if take.succeeded and take.side.arm != UNENROLLED:
                try:
                    predicted[take.side.arm] = usage.predicted_by(source, take)
                except _NO_VALUE:
                    predicted[take.side.arm] = None
                    self._unreadable(index, take)
        if len(predicted) == len(self.takes):  # In shadow, both are scored on the same requests.
            scene = self.scene
            self.scores.predictions.append(
                Prediction(scene.request, scene.cohort, scene.unit, scene.time, index, predicted)
            )

    def _disagreement(self, index: int, source: DisagreementSource) -> None:
        """An answer that holds no prediction disagrees with one that does."""
        if not self._pair:
            return
        takes = list(self._pair)
        if source.noise_floor:
            again = self.scene.repeat and self._take(ArmResponse(CONTROL, "", self.scene.repeat))
            if not (again and again.succeeded):
                return
            takes.append(again)
        stable, *others = [self._compared(source, take) for take in takes]
        if stable is _MISSING or any(take.side.exchange.clipped for take in takes):
            self._unreadable(index, takes[0])
            self._unreadable(index, takes[1])
            return
        try:
            differs = [float(not disagreement.agree(stable, o, source.tolerance)) for o in others]
        except RecursionError:
            self._unreadable(index, takes[1])
            return
        self.scores.values[CANDIDATE][index] = differs[0]
        self.scores.values[CONTROL][index] = differs[1] if source.noise_floor else 0.0

    def _compared(self, source: DisagreementSource, take: ResponseReader) -> Any:
        try:
            return disagreement.compared(source, self._scorer.dialect, take.said)
        except _NO_VALUE:
            return _MISSING

    def _drift(self, index: int, source: DriftSource) -> None:
        """The histograms carry the measure. The values only count the pairs."""
        bins: dict[int, list[int | str]] = {}
        for take in self._pair:
            try:
                bins[take.side.arm] = self._bins(index, source, take)
            except _NO_VALUE:
                self._unreadable(index, take)
        if len(bins) == 2:
            for arm, names in bins.items():
                self.scores.values[arm][index] = 0.0
                self.scores.bins += [(index, arm, name) for name in names]

    def _bins(self, index: int, source: DriftSource, take: ResponseReader) -> list[int | str]:
        bins = disagreement.drift_bins(source, take.answer)
        if source.of == "classes":
            known = self._scorer.classes[index]
            if len(known) + len(set(bins) - known) > MOST_CLASSES:
                raise Unreadable(f"its predictions fall in more than {MOST_CLASSES} classes")
            known.update(bins)
        return bins


def _needs_body(metric: Metric) -> bool:
    if metric.latency:
        return metric.latency.of == "firstToken"
    return metric.kind not in ("errors", "outcome", "prometheus")


def _draw(request: str) -> float:
    """By the request alone, so that the arms are drawn alike."""
    return int.from_bytes(blake2b(request.encode(), digest_size=6).digest()) / 2**48
