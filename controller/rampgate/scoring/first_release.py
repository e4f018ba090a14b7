"""Redacts what routers of release 0.1.0 send, and what that release stored.

The headers of those exchanges are gone, so whatever could be a credential is blanked.
"""

from msgspec.structs import replace

from rampgate.evidence.batch import AttemptResult, Batch, RedactedExchange, RedactedResponse
from rampgate.metrics.exchange import NO_VALUE
from rampgate.metrics.label import class_digest, kept_prediction
from rampgate.responses import redaction
from rampgate.responses.redaction import WITHHELD, Redactor
from rampgate.responses.secret_names import BLANK
from rampgate.spec.policy import PolicySpec


def redact_batch(batch: Batch, plan: PolicySpec) -> None:
    """In place. The batch has been checked against the plan."""
    if batch.counts_endings:
        return
    batch.samples = [redacted_sample(sample) for sample in batch.samples]
    for each in batch.predictions:
        source = plan.metrics[each.metric].chosen
        each.predicted = {
            arm: kept_prediction(source, value, plan) for arm, value in each.predicted.items()
        }
    drifts = [index for index, metric in enumerate(plan.metrics) if metric.drift]
    for by_arm in (part.histograms.get(index, {}) for part in batch.cohorts for index in drifts):
        for arm, bins in by_arm.items():
            by_arm[arm] = {}
            for name, count in bins.items():
                kept = class_digest(name) if isinstance(name, str) else name
                by_arm[arm][kept] = by_arm[arm].get(kept, 0) + count


def redacted_sample(sample: RedactedExchange) -> RedactedExchange:
    """The release had applied `capture.redact` to it."""
    if sample.redaction:
        return sample
    redactor = Redactor(credentials_unknown=True)
    body, replies = _redacted(redactor, sample.body, sample.replies)
    parts = redactor.text(sample.path).split("/")
    path = "/".join("-" if BLANK in part else part for part in parts)
    return replace(sample, path=path, body=body, replies=replies, redaction=redaction.VERSION)


def redacted_reason(reason: str, sample: RedactedExchange) -> str:
    """A judge's, which may quote the sample as the release sent it."""
    redactor = Redactor(credentials_unknown=True)
    _redacted(redactor, sample.body, sample.replies)
    return redactor.text(reason)


def redacted_attempt(result: AttemptResult, plan: PolicySpec) -> AttemptResult:
    """An excerpt cannot show which of its words came from a field in `capture.redact`."""
    if result.redaction:
        return result
    redactor = Redactor(credentials_unknown=True)
    unjudged = result.unjudged
    if unjudged:
        body, (response,) = _redacted(redactor, unjudged[0], [unjudged[1]])
        unjudged = body, response
    summary = "fails the case" if result.answered else "gives no answer"

    def shown(texts: list[str], instead: str) -> list[str]:
        return [instead if plan.capture.redact else redactor.text(text) for text in texts]

    return replace(
        result,
        failures=shown(result.failures, summary),
        summary=summary if result.failures else "",
        doubts=shown(result.doubts, "the judge is unsure of its rubric"),
        unjudged=unjudged,
        redaction=redaction.VERSION,
    )


def _redacted(
    redactor: Redactor, body: str, responses: list[RedactedResponse]
) -> tuple[str, list[RedactedResponse]]:
    try:
        request = redactor.blank(body)
        said = [(redactor.blank(each.text), redactor.blank(each.tool_calls)) for each in responses]
        return redactor.scrub(request), [
            replace(response, text=redactor.scrub(text), tool_calls=redactor.scrub(calls))
            for response, (text, calls) in zip(responses, said, strict=True)
        ]
    except NO_VALUE:
        return WITHHELD, [replace(each, text=WITHHELD, tool_calls=[]) for each in responses]
