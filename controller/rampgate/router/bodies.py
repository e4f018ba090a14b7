"""A request's body, where the router itself must parse it."""

from rampgate.responses.compression import inflate
from rampgate.router import limits
from rampgate.router.http1.parse import HttpError, Request, field


def json_text(request: Request) -> bytes:
    """The body without its content coding. Raises Unreadable, or Refusal for one that would hold
    up every other request: parsing costs by the value, and a small upload can inflate to millions.
    """
    text, most = (
        inflate(request.body, field(request.fields, "content-encoding")),
        limits.JSON_VALUES,
    )
    if len(text) > most and sum(map(text.count, (b",", b"[", b"{"))) > most:
        raise HttpError(413, f"a body that is rewritten may hold at most {most:,} JSON values")
    return text
