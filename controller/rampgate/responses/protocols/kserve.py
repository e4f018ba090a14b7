"""Protocol `kserve`: KServe V1 and V2, TensorFlow Serving and MLflow."""

from typing import Any

from rampgate.responses.answer import Answer, ProtocolParser
from rampgate.responses.json_documents import leaves
from rampgate.responses.protocols.plain import assemble

_PREDICTION_FIELDS = ("predictions", "outputs", "results", "result", "text_output")


def interpret(document: Any) -> Answer:
    if not isinstance(document, dict):
        return Answer(document, prediction=document)
    if _holds_tensors(document.get("outputs")):
        return Answer(document, prediction=_tensors(document["outputs"]))
    # MLflow leaves a language model's answer unwrapped.
    found = next((document[field] for field in _PREDICTION_FIELDS if field in document), document)
    return Answer(document, prediction=found)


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
    assemble,
    interpret,
    "/invocations",
)  # fmt: skip
