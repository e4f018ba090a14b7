"""What the scorer is given and what it gives back. Both cross a process boundary."""

from functools import cached_property

from msgspec import Struct

from rampgate.evidence.batch import Prediction, RawResponse, RedactedExchange
from rampgate.metrics import errors
from rampgate.responses.answer import Answer, Message, ProtocolParser
from rampgate.responses.json_documents import Unreadable
from rampgate.responses.parse import ParsedResponse, parse_response
from rampgate.spec.sources import ErrorsSource, LatencySource


class ArmResponse(Struct, array_like=True):
    """One backend's part in a request."""

    arm: int
    backend: str
    exchange: RawResponse
    prices: tuple[float, float] | None = None
    """Of a million input tokens, and of a million output tokens."""


class Exchange(Struct, array_like=True):
    """One request and its answers: one in a split, stable's and the candidate's in shadow."""

    request: str
    cohort: str
    unit: int
    time: float
    path: str
    body: bytes
    """As the client sent it, so that it does not tell the arms apart."""
    sides: list[ArmResponse]
    repeat: RawResponse | None = None
    """Stable's second answer, for a noise floor."""
    thresholds: dict[int, float] = {}
    """By latency metric: the milliseconds beyond which a request is slow."""
    body_encoding: str = ""
    unit_text: bytes = b""
    """The unit's id as the client gave it, so that it can be blanked from a sample."""
    capture: bool = True
    """Whether it may be offered for capture. The scorer limits how many are."""


class Scores(Struct, array_like=True):
    values: dict[int, list[float | None]] = {}
    """By arm: a value for each of the plan's metrics, or None where the request gives none."""
    unreadable: list[tuple[int, int]] = []
    """Each metric and arm for which a successful answer should have given a value and did not."""
    bins: list[tuple[int, int, int | str]] = []
    """Histogram entries: metric, arm and bin."""
    predictions: list[Prediction] = []
    sample: RedactedExchange | None = None


class ResponseReader:
    """One side of a scene. Its body is read once, and only if something needs it."""

    def __init__(
        self,
        side: ArmResponse,
        dialect: ProtocolParser,
        statuses: frozenset[int],
        usual_call: bool = True,
    ) -> None:
        """Only the answer to one of the protocol's usual calls is known to need its form."""
        self.side, self._dialect = side, dialect
        exchange = side.exchange
        self.broken, self.abandoned = exchange.failure is not None, exchange.abandoned
        self._foreign = False
        if dialect.reports_errors and 200 <= exchange.status < 300:
            flaw = self.reading.flaw
            self._foreign = flaw == "garbled" and not usual_call
            self.broken |= flaw is not None and not self._foreign
            # Client libraries hang up at the last event, and at an error, without waiting for more.
            self.abandoned &= flaw != "error" and self.reading.problem is not None
        self.succeeded = errors.succeeded(exchange.status, self.broken, self.abandoned, statuses)

    @cached_property
    def reading(self) -> ParsedResponse:
        return parse_response(self._dialect, self.side.exchange)

    @property
    def answer(self) -> Answer:
        if self.reading.answer is None:
            raise Unreadable(self.reading.problem)
        return self.reading.answer

    @property
    def said(self) -> Answer:
        """The answer, where plain text will do for one."""
        text = None if self._foreign else self.reading.text
        return self.answer if text is None else Answer(text, (Message(text),))

    def error(self, source: ErrorsSource) -> float | None:
        if self._foreign and self.succeeded:
            raise Unreadable(self.reading.problem)
        status = self.side.exchange.status
        return errors.error_value(status, self.broken, self.abandoned, source.codes)

    def timing(self, source: LatencySource) -> tuple[float, bool]:
        """The milliseconds, and whether what they time did come about."""
        exchange = self.side.exchange
        first = self.reading.first_token if source.of == "firstToken" else None
        if first is None:
            return exchange.milliseconds, self.succeeded
        return first, self.succeeded or (self.abandoned and exchange.status < 400)
