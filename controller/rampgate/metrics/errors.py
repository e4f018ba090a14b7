"""`errors`: the share of requests that fail."""

from rampgate.evidence.cohort_sums import MetricSums
from rampgate.facts.blockers import ClientsLeaving
from rampgate.facts.results import Blocker, MetricResult
from rampgate.metrics.base import UNREAD_TOLERANCE, MetricKind, unread_noise
from rampgate.metrics.exchange import ExchangeReader, ResponseReader
from rampgate.responses.json_documents import Unreadable
from rampgate.spec.sources import ErrorsSource
from rampgate.spec.state import CONTROL


def error_value(
    status: int, broken: bool, abandoned: bool, statuses: frozenset[int]
) -> float | None:
    """1 for a failed request. None if the client left before anything was known. It needs no body,
    so a router calls it directly. The arguments are those of `succeeded`."""
    if status in statuses:
        return 1.0
    if abandoned:
        return 0.0 if status else None
    return 1.0 if broken or not status else 0.0


class ErrorsMetric(MetricKind[ErrorsSource]):
    reads_body = False
    compares_with_earlier = True

    def value(self, response: ResponseReader, exchange: ExchangeReader) -> float | None:
        if response.foreign and response.succeeded:
            raise Unreadable(response.parsed.problem)
        status = response.raw.status
        return error_value(status, response.broken, response.abandoned, self.source.codes)

    def count_unread(self, result: MetricResult, answers: MetricSums) -> Blocker | None:
        """Here they are hang-ups, which are no errors. But where clients give up before the
        backend's timeout, a candidate that hangs would show no errors at all."""
        if not answers.unreadable:
            return None
        candidate = answers.unread_share(result.arm)
        control = answers.unread_share(CONTROL)
        result.unread = max(candidate, control)
        tolerated = max(UNREAD_TOLERANCE, result.limit.amount if result.limit else 0)
        if candidate - control <= tolerated + unread_noise(answers, result.arm):
            return None
        return ClientsLeaving(result, candidate, control, answers.answered(result.arm))
