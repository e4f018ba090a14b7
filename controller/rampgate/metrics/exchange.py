"""What the kinds of metric score, and what they give back. Both cross a process boundary."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from msgspec import Struct

from rampgate.evidence.batch import AttemptResult, Prediction, RawResponse, RedactedExchange
from rampgate.responses.answer import Answer, Message, ProtocolParser
from rampgate.responses.compression import inflate
from rampgate.responses.json_documents import Unreadable, parse_json
from rampgate.responses.parse import PARSERS, ParsedResponse, parse_response
from rampgate.responses.usual import UsualAnswers
from rampgate.spec.policy import PolicySpec
from rampgate.spec.state import CANDIDATE, CONTROL, UNENROLLED

NO_VALUE = (Unreadable, RecursionError)
"""What reading a value from a user's or a model's document may raise."""


class ArmResponse(Struct, array_like=True):
    """One backend's part in an exchange."""

    arm: int
    backend: str
    raw: RawResponse
    prices: tuple[float, float] | None = None
    """Of a million input tokens, and of a million output tokens."""
    skipped: int = 0
    """How many of its version's plain answers on this path the router passed unread before it."""


class Exchange(Struct, array_like=True):
    """A request with one response in a split, or stable's and the candidate's in shadow."""

    request: str
    cohort: str
    unit: int
    time: float
    path: str
    body: bytes
    """As the client sent it, so that it does not tell the arms apart."""
    responses: list[ArmResponse]
    repeat: RawResponse | None = None
    """Stable's second response, for a noise floor."""
    thresholds: dict[int, float] = {}
    """By latency metric: the milliseconds beyond which a request is slow."""
    body_encoding: str = ""
    unit_text: bytes = b""
    """The unit's id as the client gave it, so that it can be redacted."""
    capture: bool = True
    """Whether it may be offered for capture. The scorer limits how many are."""
    run: str = ""
    """The run whose stable it is compared with. For a bake, that is the run that promoted."""
    headers: bytes = b""
    """All that the router saw or added, so that the credentials in them can be redacted."""
    case: str = ""
    """The preflight `Case` that it is an attempt at, as JSON."""


class Scores(Struct, array_like=True):
    values: dict[int, list[float | None]] = {}
    """By arm: a value for each of the plan's metrics, or None where the request gives none."""
    unreadable: list[tuple[int, int]] = []
    """Each metric and arm for which a successful answer should have given a value and did not."""
    bins: list[tuple[int, int, int | str]] = []
    """Histogram entries: metric, arm and bin."""
    predictions: list[Prediction] = []
    sample: RedactedExchange | None = None
    pending: list[int] = []
    """The arms whose response is a job that has yet to succeed or fail."""
    usual_field: str | None = None
    """On this path, an answer with a value in this field is of stable's shape."""
    attempt: AttemptResult | None = None


def succeeded(status: int, broken: bool, abandoned: bool, statuses: frozenset[int]) -> bool:
    """Whether a whole answer came. A 4xx or 5xx is none even where it is no error, or a
    candidate that turns requests away would look fast.

    `status` is 0 if no response began. `broken` is a timeout, a refused connection, a broken stream
    or an error event. `abandoned` is a client's hang-up. `statuses` are those that count as errors.
    """
    return 0 < status < 400 and not (broken or abandoned or status in statuses)


class ResponseReader:
    """One response. Its body is parsed once."""

    def __init__(
        self,
        response: ArmResponse,
        parser: ProtocolParser,
        statuses: frozenset[int],
        usual_call: bool = True,
        usual: UsualAnswers | None = None,
    ) -> None:
        """Only the answer to one of the protocol's usual calls is known to need its form.
        `usual` learns from this response, and settles what the protocol leaves open."""
        self.arm = response.arm
        self.backend = response.backend
        self.prices = response.prices
        self.raw = raw = response.raw
        self._parser = parser
        self.broken = raw.failure is not None
        self.abandoned = raw.abandoned
        self.foreign = False
        """It is of another form than the protocol's, and may be right to be."""
        self.pending = False
        """It stands for a job that has yet to end, so it is neither a success nor a failure."""
        self.unrecognised: str | None = None
        """Why it cannot be told from a failure. Its answer is still read."""
        self.unlike_stable = False
        """It is whole, and failed only by being blank or of another shape than stable's."""
        usual = usual or UsualAnswers()
        candidate = None if self.arm in (CONTROL, UNENROLLED) else self.backend
        usual.learn_skipped(response.skipped, candidate)
        if 200 <= raw.status < 300:
            self._recognise(usual_call, usual, candidate)
        whole = succeeded(raw.status, self.broken, self.abandoned, statuses)
        self.succeeded = whole and not self.pending

    def _recognise(self, usual_call: bool, usual: UsualAnswers, candidate: str | None) -> None:
        parsed = self.parsed
        self.foreign = self._parser.reports_errors and parsed.flaw == "garbled" and not usual_call
        if self.foreign:
            self.unrecognised = parsed.problem
        self.broken |= parsed.flaw is not None and not self.foreign
        # Client libraries hang up at the last event, and at an error, without waiting for more.
        if self.abandoned and (parsed.flaw == "error" or parsed.ended or usual.reaches_end(parsed)):
            self.abandoned = False
        if self.broken or self.abandoned or self.raw.clipped:
            return
        self.pending = parsed.answer is not None and parsed.answer.pending
        misshapen = None
        if parsed.answer and not self.pending and (candidate is not None or usual.knows_stable):
            misshapen = usual.shape_problem(parsed.answer, candidate)
        usual.learn(parsed, candidate)
        unusual = [each for each in parsed.anomalies if not usual.is_usual(each, candidate)]
        if misshapen and not unusual:
            self.unlike_stable = usual.knows_stable
            unusual = [misshapen]
        if not parsed.ended and usual.reaches_end(parsed) is False:
            self._fail("its stream stops before the end that stable's have")
        elif unusual and usual.knows_stable:
            self._fail(f"{unusual[0]}, unlike stable's")
        elif unusual:
            self.unrecognised = f"{unusual[0]}, and too few of stable's answers have been seen"

    def _fail(self, problem: str) -> None:
        self.broken = True
        self.pending = False
        self.parsed = replace(self.parsed, problem=problem)

    @cached_property
    def parsed(self) -> ParsedResponse:
        return parse_response(self._parser, self.raw)

    @property
    def answer(self) -> Answer:
        if self.parsed.answer is None:
            raise Unreadable(self.parsed.problem)
        return self.parsed.answer

    @property
    def answer_or_text(self) -> Answer:
        """The answer, where plain text will do for one."""
        text = None if self.foreign else self.parsed.text
        return self.answer if text is None else Answer(text, (Message(text),))


class ExchangeReader:
    """One exchange, as all of a plan's metrics share it."""

    def __init__(
        self, exchange: Exchange, plan: PolicySpec, usual_call: bool, usual: UsualAnswers
    ) -> None:
        self.raw = exchange
        self.plan = plan
        self.parser = PARSERS[plan.protocol]
        self.reader = partial(
            ResponseReader,
            parser=self.parser,
            statuses=plan.failing_statuses,
            usual_call=usual_call,
            usual=usual,
        )
        self.responses = [self.reader(response) for response in exchange.responses]

    @cached_property
    def pair(self) -> tuple[ResponseReader, ...]:
        """Stable's response and the candidate's, if both succeeded. Else it is empty."""
        by_arm = {response.arm: response for response in self.responses if response.succeeded}
        if CONTROL in by_arm and CANDIDATE in by_arm:
            return by_arm[CONTROL], by_arm[CANDIDATE]
        return ()

    @cached_property
    def request(self) -> Any:
        """The request's body, parsed. Raises Unreadable if it is not JSON."""
        return parse_json(inflate(self.raw.body, self.raw.body_encoding))
