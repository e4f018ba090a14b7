"""`tokens` and `cost`: from the usage that an answer states."""

from rampgate.metrics.base import MetricKind
from rampgate.metrics.exchange import ExchangeReader, ResponseReader
from rampgate.responses.answer import Usage
from rampgate.responses.json_documents import Unreadable
from rampgate.spec.sources import CostSource, TokensSource


class TokensMetric(MetricKind[TokensSource]):
    def value(self, response: ResponseReader, exchange: ExchangeReader) -> float | None:
        if not response.succeeded:
            return None
        usage = _usage(response, needs_input=self.source.of != "output")
        counts = {"input": usage.input, "output": usage.output, "total": sum(usage)}
        return float(counts[self.source.of])


class CostMetric(MetricKind[CostSource]):
    def value(self, response: ResponseReader, exchange: ExchangeReader) -> float | None:
        if not response.succeeded:
            return None
        if response.prices is None:
            raise Unreadable("its backend has no prices")
        return _usage(response, needs_input=True).cost(*response.prices)


def _usage(response: ResponseReader, needs_input: bool) -> Usage:
    usage = response.answer.usage
    if usage is None or (needs_input and not usage.input):
        raise Unreadable("it reports no usage")
    return usage
