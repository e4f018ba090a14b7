"""Counts an exchange that has ended, in two steps.

Its ending, its status and its time count at once. What only its body can tell counts once the
scorer has read that. Under load the scorer reads a sample. Where a sampled value joins values that
every request gave, as on `errors`, it has the weight of all the requests that it stands for.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rampgate.evidence.batch import bin_of
from rampgate.metrics.exchange import Scores
from rampgate.metrics.latency import slow_value
from rampgate.router.calls import BackendCall
from rampgate.router.endings import ABANDONED, FAILED, SUCCEEDED, UNREAD, CallEnding
from rampgate.router.recorder import ExchangeKey, RunRecorder
from rampgate.router.sources import credentials_read
from rampgate.spec.state import CANDIDATE


def headers_seen(calls: Iterable[BackendCall]) -> bytes:
    """For the scorer, which blanks the credentials in them. A backend's own may go under any name,
    so each is given as an Authorization header."""
    blocks = [b"\r\nauthorization: " + value for value in credentials_read]
    for call in calls:
        request = call.request
        blocks += (request.headers, request.trailers, b"\r\nauthorization: ", request.preview)
        if call.response:
            blocks.append(call.response.headers)
    return b"".join(blocks)


@dataclass(slots=True)
class EndedExchange:
    """It may wait for the scorer, so it holds no body. Its mappings are by arm."""

    recorder: RunRecorder
    key: ExchangeKey
    endings: dict[int, CallEnding]
    milliseconds: dict[int, float]
    hung_up: frozenset[int]
    """The arms whose call the client cut short."""
    counted: frozenset[int]
    """The metrics that have their values already."""
    trip_listener: Callable[[CallEnding], None] | None
    weight: int = 0
    """How many exchanges it stands for in the scorer's sample. 0 if it is not in the sample."""

    @property
    def in_body(self) -> bool:
        return any(ended.in_body for ended in self.endings.values())

    def tell_trip(self, ended: CallEnding) -> None:
        """Only the first word counts."""
        if self.trip_listener:
            self.trip_listener(ended)
            self.trip_listener = None

    def count_at_once(self) -> None:
        recorder, endings = self.recorder, self.endings
        recorder.add_endings(self.key, endings)
        if not self.in_body:
            recorder.add_errors(self.key, endings)
        # A client that left at what may be the last event has a time only if that was the end.
        if not any(endings[arm].in_body for arm in self.hung_up):
            self._add_times(endings, 1)

    def _add_times(self, endings: dict[int, CallEnding], weight: int) -> None:
        recorder = self.recorder
        whole = {arm: ended == SUCCEEDED or ended.in_body for arm, ended in endings.items()}
        for index in recorder.latencies:
            threshold = recorder.thresholds.get(index)
            values = {}
            for arm, milliseconds in self.milliseconds.items():
                values[arm] = slow_value(milliseconds, threshold, whole[arm])
                if whole[arm]:
                    histogram = recorder.cohort(self.key.cohort).histograms[index][arm]
                    histogram[bin_of(milliseconds)] += weight
            if index not in self.counted:
                recorder.add_values(self.key, index, values, weight)

    def count_scored(self, scores: Scores | None, size: int) -> None:
        """With no scores, the scorer hung on this exchange or died of it."""
        recorder = self.recorder
        read = {arm: self._read(arm, scores) for arm, was in self.endings.items() if was.in_body}
        for arm, ended in read.items():
            if arm >= CANDIDATE and self.trip_listener:
                recorder.reads_candidate = ended in (FAILED, ABANDONED)
            self.tell_trip(ended)
        if self.weight:
            endings = self.endings | read
            if read:
                recorder.add_endings(self.key, read, were_unread=True)
                recorder.add_errors(self.key, endings, self.weight)
            if self.hung_up & read.keys():
                self._add_times(endings, self.weight)
            self._add_body_metrics(scores)
        recorder.add_sample(scores, size)

    def _read(self, arm: int, scores: Scores | None) -> CallEnding:
        """A body shows its failure as a 1 on any errors metric."""
        if scores is None:
            return UNREAD
        index = next(iter(self.recorder.errors), None)
        value = scores.values[arm][index] if index is not None else 0.0
        if value is None:
            return ABANDONED if arm in self.hung_up else UNREAD
        return FAILED if value else SUCCEEDED

    def _add_body_metrics(self, scores: Scores | None) -> None:
        recorder = self.recorder
        cohort = recorder.cohort(self.key.cohort)
        if scores is None:
            for arm, ended in self.endings.items():
                if ended == SUCCEEDED or ended.in_body:
                    for index in recorder.body_metrics:
                        cohort.unreadable[index][arm] += 1
            return
        # The scorer takes an answer of another kind than stable's for a success.
        foreign = {arm for arm, ended in self.endings.items() if ended == FAILED}
        for index in recorder.body_metrics:
            # Every call that is slow to its first token is counted while it waits.
            weight = self.weight if recorder.plan.metrics[index].latency else 1
            if index not in self.counted:
                values = {arm: row[index] for arm, row in scores.values.items()}
                recorder.add_values(self.key, index, values, weight)
            for metric, arm, name in scores.bins:
                if metric == index and arm not in foreign:
                    cohort.histograms[index][arm][name] += weight
        for index, arm in scores.unreadable:
            if index in recorder.body_metrics and arm not in foreign:
                cohort.unreadable[index][arm] += 1
        recorder.queue.open[recorder.run_id].batch.predictions += scores.predictions
