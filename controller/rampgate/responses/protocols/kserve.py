"""Protocol `kserve`: KServe V1 and V2, TensorFlow Serving and MLflow."""

from dataclasses import replace
from typing import Any

from rampgate.responses.answer import Answer, ProtocolParser
from rampgate.responses.json_documents import is_blank, leaves
from rampgate.responses.protocols import plain
from rampgate.responses.shapes import BLANK

_PREDICTION_FIELDS = ("predictions", "outputs", "results", "result", "text_output")


def interpret(document: Any) -> Answer:
    """These servers fail as any JSON service does, or pass on a model's failure as its output."""
    prediction = _prediction(document)
    answer = plain.interpret(document)
    anomalies = answer.anomalies
    if is_blank(prediction):
        answer = replace(answer, shape=BLANK)
    elif prediction is not document and plain.holds_error(prediction):
        anomalies += ("its prediction is an error",)
    return replace(answer, prediction=prediction, anomalies=anomalies)


def _prediction(document: Any) -> Any:
    if isinstance(document, list) and document and all(map(_holds_text, document)):
        return "".join(event["text_output"] for event in document)  # Triton's stream.
    if not isinstance(document, dict):
        return document
    if _holds_tensors(document.get("outputs")):
        return _tensors(document["outputs"])
    # MLflow leaves a language model's answer unwrapped.
    return next((document[field] for field in _PREDICTION_FIELDS if field in document), document)


def _holds_text(event: Any) -> bool:
    return isinstance(event, dict) and isinstance(event.get("text_output"), str)


def _holds_tensors(outputs: Any) -> bool:
    return isinstance(outputs, list) and all(
        isinstance(output, dict) and "name" in output and "data" in output for output in outputs
    )


def _tensors(outputs: Any) -> Any:
    """V2 outputs come in any order, and their data flat or nested."""
    named = {output["name"]: list(leaves(output["data"])) for output in outputs}
    return next(iter(named.values()), None) if len(named) < 2 else named


PARSER = ProtocolParser(
    ("*:predict", "*:classify", "*:regress", "*/infer", "*/invocations", "*/generate",
     "*/generate_stream"),
    plain.assemble,
    interpret,
    "/invocations",
)  # fmt: skip
