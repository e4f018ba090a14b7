"""Protocol `json`: any service. The whole answer is the prediction."""

from collections.abc import Iterable
from typing import Any

from rampgate.responses.answer import Answer, ProtocolParser
from rampgate.responses.json_documents import embedded
from rampgate.responses.sse import AssembledStream, ServerEvent


def assemble(events: Iterable[ServerEvent], stream: AssembledStream) -> None:
    """A stream is the list of its events."""
    stream.document = []
    stream.finished = True
    for event in events:
        stream.saw_token(event)
        stream.document.append(embedded(event.data.decode(errors="replace")))


def interpret(document: Any) -> Answer:
    return Answer(document, prediction=document)


PARSER = ProtocolParser(("*",), assemble, interpret)
