"""`response`: a number or a boolean in the answer."""

from rampgate.metrics.base import MetricKind
from rampgate.metrics.exchange import ExchangeReader, ResponseReader
from rampgate.responses.json_documents import Unreadable, number, unwrap
from rampgate.spec.sources import ResponseSource


class ResponseMetric(MetricKind[ResponseSource]):
    def value(self, response: ResponseReader, exchange: ExchangeReader) -> float | None:
        if not response.succeeded:
            return None
        value = number(unwrap(response.answer.at(self.source.json_path)))
        if value is None or abs(value) > 1e100:  # Its square must be finite too.
            raise Unreadable(f"it has no single finite number at {self.source.json_path}")
        return value
