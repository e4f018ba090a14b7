"""What a router sends to the controller, and what it gets back, as MessagePack.

A metric is named by its index in `plan.metrics`, a unit by its `unit_key`, and an arm by its
number. A field that is added needs a default, since routers and controllers upgrade apart.
"""

import math
from typing import Any, Literal

from msgspec import Struct

from rampgate.evidence.client_counts import CountsByVersion

SHIP_INTERVAL = 0.25
"""Seconds between batches while there is traffic."""
HEARTBEAT = 2.0
"""Seconds between batches while there is none."""
MAX_BATCH_BYTES = 32 * 2**20
CORRECTION_HEADER = "x-rampgate-clock"
"""The seconds to add to a batch's times. It is not in the batch, which may have been sealed
before its router first heard the time."""

ACTS = "acts"
"""A request was not mirrored, because it is known to write or to act."""
NAMES_STATE = "namesState"
"""A request names stored state, which the other model may not hold."""

_WIRE_NAMES = {"cohorts": "tallies", "bad_events": "strikes"}
"""The fields that go by another name on the wire."""
BIN_WIDTH = math.log(1.01)
SMALLEST_BINNED = 1e-9


def bin_of(value: float) -> int:
    """A histogram bin, 1% wide. Bins sort as their values do."""
    if abs(value) < SMALLEST_BINNED:
        return 0
    index = 1 + int(math.log(abs(value) / SMALLEST_BINNED) / BIN_WIDTH)
    return index if value > 0 else -index


def bin_value(index: int) -> float:
    """The middle of a bin."""
    return index and math.copysign(
        SMALLEST_BINNED * math.exp((abs(index) - 0.5) * BIN_WIDTH), index
    )


class Increment(Struct, array_like=True, gc=False):
    """What one unit added in one arm. A shadowed unit has one for each arm."""

    unit: int
    arm: int
    time: float
    """When the first of these requests began."""
    values: list[float]
    """For each metric in turn, how many values there were and their total: n0, y0, n1, y1 and so
    on. All zeros merely enrols the unit. Latency's value is 1 for a slow request."""
    client_errors: int = 0
    """How many of its failures had a 4xx status."""


class Endings(Struct, array_like=True):
    """How an arm's requests ended. Each is counted once, as it ends.

    A response that waits to be scored is unread at first. The batch that has its score moves it,
    with -1 here and 1 elsewhere.
    """

    succeeded: int = 0
    failed: int = 0
    abandoned: int = 0
    """By the client, before the end and with no failure seen."""
    unread: int = 0

    @property
    def total(self) -> int:
        return self.succeeded + self.failed + self.abandoned + self.unread

    def add(self, other: "Endings") -> None:
        self.succeeded += other.succeeded
        self.failed += other.failed
        self.abandoned += other.abandoned
        self.unread += other.unread


class BadEvent(Struct, array_like=True, gc=False):
    """A bad event on a rate metric, for the tripwire. A batch holds each unit's first.

    In a split it may be any unit's, enrolled or not. In shadow it is a discordant pair.
    """

    metric: int
    unit: int
    arm: int
    """Whose fault it was. An unenrolled unit's is UNENROLLED."""
    share: float
    """The chance, if both models were alike, that it would have been the candidate's."""
    time: float


class CohortBatch(Struct, rename=_WIRE_NAMES):
    """One cohort's part of a batch."""

    cohort: str
    increments: list[Increment] = []
    bad_events: list[BadEvent] = []
    unenrolled: list[float] = []
    """The values of all unenrolled units together, laid out as an increment's."""
    requests: dict[int, int] = {}
    """By arm: the requests that were sent to its backend."""
    histograms: dict[int, dict[int, dict[int | str, int]]] = {}
    """By metric, arm and bin: successful requests' milliseconds, and drift's numbers or classes."""
    unreadable: dict[int, dict[int, int]] = {}
    """By metric and arm: successful answers that gave no value."""
    endings: dict[int, Endings] = {}
    """By arm."""
    abandoned: list[BadEvent] = []
    """Each unit's first abandoned request. Their `metric` is 0, and means nothing."""
    left_out: dict[str, int] = {}
    """Requests that cannot be compared, by cause: `ACTS` or `NAMES_STATE`."""


class Prediction(Struct, array_like=True):
    """What the models said to a request whose label may come later."""

    request: str
    cohort: str
    unit: int
    time: float
    metric: int
    predicted: dict[int, Any]
    """By arm: one in a canary, both in shadow. None where the answer held no prediction."""


class Impression(Struct, array_like=True):
    """A merged list that a user was shown."""

    request: str
    cohort: str
    unit: int
    time: float
    teams: dict[str, int]
    """By item id: the arm whose ranker gave it."""


class RedactedResponse(Struct):
    """One backend's answer, redacted, as people and judges read it."""

    arm: int
    backend: str
    status: int
    """0 if no answer came."""
    milliseconds: float
    text: str
    tool_calls: list[dict[str, Any]] = []
    faults: list[str] = []
    """The names of the metrics on which it was a bad event."""


class RedactedExchange(Struct):
    """A redacted exchange, kept for people or waiting for a judge."""

    request: str
    cohort: str
    unit: int
    time: float
    path: str
    body: str
    replies: list[RedactedResponse]
    interest: Literal["disagreement", "failure", "ordinary"] = "ordinary"
    capture: bool = False
    """Whether it is offered for capture."""
    judges: list[int] = []
    """The judge metrics that drew it."""
    redaction: int = 0
    """The version of the redaction that it has had. 0, of release 0.1.0, left secrets in."""


class AttemptResult(Struct, omit_defaults=True):
    """What one response to a preflight case showed."""

    answered: bool = True
    """False if the call itself failed, which says nothing yet about the model."""
    failures: list[str] = []
    """They quote the redacted response, so only reviewers see them."""
    summary: str = ""
    """The first failure, in words that quote nothing."""
    doubts: list[str] = []
    """Rubric questions on which the judge was unsure. They fail nothing."""
    unjudged: tuple[str, RedactedResponse] | None = None
    """The request and the response, while the rubric waits for the judge."""
    redaction: int = 0
    """As a `RedactedExchange` has it."""


class PreflightCall(Struct):
    """A preflight request that the controller asks a router to make."""

    id: str
    run: str
    arm: int
    path: str
    body: bytes
    case: str = ""
    """The `Case` as JSON, against which the router checks the response."""


class RawResponse(Struct):
    """A backend's answer as it came, with its transfer coding removed."""

    status: int = 0
    """0 if no answer came."""
    content_type: str = ""
    content_encoding: str = ""
    body: bytes = b""
    milliseconds: float = 0.0
    arrivals: list[tuple[int, float]] = []
    """For each read: the body's length so far, and the milliseconds since the request began."""
    failure: str | None = None
    """Why the answer did not complete: a timeout, a refused connection or a broken stream."""
    abandoned: bool = False
    """The client left before the answer completed."""
    clipped: bool = False
    """The body was too large to keep whole."""


class Batch(Struct, rename=_WIRE_NAMES):
    boot: str
    """Names one life of one router process."""
    sequence: int
    """Rises by one a batch. A batch is sent again, unchanged, until it is acknowledged."""
    time: float
    revision: str
    """The routing in force."""
    run: str = ""
    """The id of the run that the evidence is for. Empty between runs."""
    draining: int = 0
    """Requests in flight that began under an earlier routing."""
    closing: bool = False
    """The last batch of this boot."""
    counts_endings: bool = False
    """Routers of release 0.1.0 do not, and take whatever is not seen to fail for a success."""
    cut_off: bool = False
    """The router cannot reach the API server, so it would miss a change of routing."""
    scoring_delay: float = 0.0
    """The seconds for which the oldest exchange has been waiting to be scored."""
    in_flight: dict[int, int] = {}
    """By arm: the calls of this run that are evidence, and have not ended."""
    matched: int = 0
    """Requests that the policy matched, with a unit id or without."""
    anonymous: int = 0
    """Those without."""
    lost: int = 0
    """Requests whose evidence overflowed a buffer."""
    shed: int = 0
    """Mirrored calls that were not made, because too many were in flight or the body too large."""
    problems: list[str] = []
    """What keeps the router from doing its job, such as a header that it cannot read."""
    clients: CountsByVersion = {}
    """How clients' requests have ended since the last batch, whether or not they were evidence."""
    unreachable: list[str] = []
    """The identity of the previous version, if the router cannot connect to it."""
    cohorts: list[CohortBatch] = []
    predictions: list[Prediction] = []
    impressions: list[Impression] = []
    samples: list[RedactedExchange] = []
    answers: dict[str, RawResponse] = {}
    """By call id, from routers of release 0.1.0, which check no response themselves."""
    attempts: dict[str, AttemptResult] = {}
    """By call id."""


class Receipt(Struct):
    """The batch is stored."""

    calls: list[PreflightCall] = []
    pause: float = 0.0
    """The least seconds to the next batch that has no urgent news, from a busy controller."""
    time: float | None = None
    """The controller's, by which the router corrects its own."""
    rolled_back: str = ""
    """The batch's run, if that was rolled back. So a router that missed it still obeys."""


def correct_times(batch: Batch, seconds: float) -> None:
    """Of the evidence. The batch's own time stays steady, for measuring rates."""
    rows: list[Increment | BadEvent | Prediction | Impression | RedactedExchange]
    rows = [*batch.predictions, *batch.impressions, *batch.samples]
    for cohort in batch.cohorts:
        rows += [*cohort.increments, *cohort.bad_events, *cohort.abandoned]
    for row in rows:
        row.time += seconds
