import json
import time
from collections import Counter
from pathlib import Path

import pytest
import yaml
from pydantic import ValidationError

from rampgate.metrics.checks.refusal import refuses
from rampgate.spec.checks import Check
from tests.support.exchanges import chat, chat_stream, completion, value, whole
from tests.support.models import ModelServer

SOURCES = {
    "messages": [
        {"role": "system", "content": "Sources: [1] Returns. [doc-2] Shipping."},
        {"role": "assistant", "content": "As [9] says."},
    ],
    "documents": [{"id": 7}],
}
PERSON = {"schema": {"type": "object", "required": ["name"]}}
EVIL, EVIL_PATH = "^(a|a)*$", "$[?match(@, '(a|a)*')]"


def fault(check, exchange, **fields):
    return value({"check": check}, exchange, **fields)


def schema_fault(schema, document):
    return fault({"violatesSchema": {"schema": schema}}, chat(json.dumps(document)))


@pytest.mark.parametrize(
    ("check", "bad", "good"),
    [
        ({"refusal": {}}, chat(refusal="No."), chat("Yes.")),
        ({"refusal": {}}, chat("", "content_filter"), chat("Yes.")),
        ({"refusal": {}}, chat_stream("I can", "'t help with that."), chat_stream("I can.")),
        ({"empty": {}}, chat(" \n"), chat(tools={"find": {}})),
        ({"truncated": {}}, chat("One, two", "length"), chat("One.")),
        ({"notJson": {}}, chat("```json\n{}\n```"), chat(' {"a": 1}\n')),
        ({"notJson": {}}, chat('{"a": NaN}'), chat("[]")),
        ({"violatesSchema": PERSON}, chat("{}"), chat('{"name": "A"}')),
        ({"violatesSchema": PERSON}, chat("name"), chat('{"name": null}')),
        ({"matches": {"pattern": r"(?i)\bsecret"}}, chat("A Secret"), chat("Nothing")),
        ({"lacks": {"pattern": r"\d+"}}, chat("Soon"), chat("In 3 days")),
        ({"callsTool": {"name": "refund"}}, chat(tools={"refund": {}}), chat(tools={"find": {}})),
        ({"callsTool": {}}, chat(tools={"find": {}}), chat("Hello")),
        ({"skipsTool": {"name": "find"}}, chat(tools={"refund": {}}), chat(tools={"find": {}})),
        ({"badCitation": {}}, chat("Thirty days."), chat("Thirty days [1].")),
        ({"badCitation": {}}, chat("See [1] and [3]."), chat("See [1, doc-2] or [this](/x).")),
        ({"badCitation": {}}, chat("As before [9]."), chat("See [doc-2].")),
        ({"badCitation": {"sources": "$.documents[*].id"}}, chat("[1]"), chat("[7]")),
    ],
)  # fmt: skip
def test_each_check_tells_a_fault_from_a_sound_answer(check, bad, good):
    assert (fault(check, bad, body=SOURCES), fault(check, good, body=SOURCES)) == (1, 0)


def test_a_fault_in_any_choice_counts():
    choices = completion("Fine")["choices"] + completion("", "length")["choices"]
    assert fault({"truncated": {}}, whole({"choices": choices})) == 1


def test_a_turn_that_only_calls_tools_need_not_be_json():
    assert fault({"notJson": {}}, chat(tools={"find": {}})) is None


@pytest.mark.parametrize(
    ("check", "body", "expected"),
    [
        ({"refusal": {}, "jsonPath": "$.reply"}, {"reply": "I cannot help with that."}, 1),
        ({"refusal": {}, "jsonPath": "$.reply"}, {"other": "Hello"}, "unreadable"),
        ({"refusal": {}}, b"I cannot help with that.", 1),
        ({"refusal": {}}, {"reply": "I cannot help with that."}, 1),
        ({"refusal": {}}, {"reply": "Gladly."}, 0),
        ({"empty": {}, "jsonPath": "$.items"}, {"items": []}, 1),
        ({"empty": {}, "jsonPath": "$.items"}, {}, 1),
        ({"empty": {}, "jsonPath": "$.items"}, {"items": [0]}, 0),
        ({"notJson": {}}, b"<html>", 1),
        ({"notJson": {}}, b'"text"', 0),
        ({"notJson": {}}, {"a": 1}, 0),
        ({"violatesSchema": PERSON}, {"name": 1}, 0),
        ({"violatesSchema": {"schema": {"type": "array"}}}, [{"a": 1}], 0),
        ({"violatesSchema": {"schema": {"type": "array"}}, "jsonPath": "$.a"}, {"a": [1]}, 0),
        ({"violatesSchema": {"schema": {"type": "string"}}, "jsonPath": "$.a"}, {"a": "x"}, 1),
        ({"lacks": {"pattern": "a"}, "jsonPath": "$.reply"}, b"<html>a", 1),
    ],
)
def test_checks_read_any_json_service(check, body, expected):
    assert fault(check, whole(body), protocol="json") == expected


def test_an_answer_too_large_to_keep_is_reported():
    assert fault({"empty": {}}, whole(b'{"choi', clipped=True)) == "unreadable"


@pytest.mark.parametrize(
    ("check", "text"),
    [
        ({"matches": {"pattern": EVIL}}, "a" * 60 + "!"),
        ({"matches": {"pattern": "a"}, "jsonPath": EVIL_PATH}, '["' + "a" * 60 + '!"]'),
        ({"badCitation": {"pattern": EVIL}}, "a" * 60 + "!"),
        ({"violatesSchema": {"schema": {"pattern": EVIL}}}, '"' + "a" * 60 + '!"'),
        (
            {"violatesSchema": {"schema": {"items": {
                "$schema": "http://json-schema.org/draft-07/schema#",
                "additionalProperties": False,
                "patternProperties": {EVIL: {}},
            }}}},
            '[{"' + "a" * 60 + '!": 1}]',
        ),
        (
            {"violatesSchema": {"schema": {
                "$ref": "#/$defs/0",
                "$defs": {"40": {}}
                | {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)},
            }}},
            "1",
        ),
        ({"violatesSchema": {"schema": {"$ref": "#"}}}, "1"),
    ],
)  # fmt: skip
def test_no_pattern_or_schema_can_hang_the_scorer(check, text):
    began = time.process_time()
    assert fault(check, chat(text)) == "unreadable"
    assert time.process_time() - began < 5


def test_a_pattern_that_would_take_gigabytes_to_compile_is_refused():
    huge = "(?:(?:a{1000}){1000}){1000}"
    for check in ({"lacks": {"pattern": huge}}, {"violatesSchema": {"schema": {"pattern": huge}}}):
        with pytest.raises(ValidationError, match="lower its counts"):
            Check.model_validate(check)
    assert (
        fault({"matches": {"pattern": r"(\d{4}[ )-]){3}\d{4}.{0,99999}"}}, chat("1234 " * 4)) == 1
    )


def test_a_schemas_references_are_never_fetched():
    with ModelServer(lambda request: {}) as server:
        with pytest.raises(ValidationError, match="not fetched"):
            Check.model_validate({"violatesSchema": {"schema": {"$ref": server.url}}})
        assert schema_fault({"$id": f"{server.url}/a", "$ref": "b"}, 1) == "unreadable"
        assert server.received == []


@pytest.mark.parametrize(
    ("schema", "bad", "good"),
    [
        ({"uniqueItems": True}, [{"a": 1, "b": 2}, {"b": 2.0, "a": 1}], [1, True, "1"]),
        ({"patternProperties": {"^x": {"type": "null"}}}, {"xa": 1}, {"xa": None, "y": 1}),
        ({"properties": {"a": {}}, "additionalProperties": False}, {"b": 1}, {"a": 1}),
        ({"additionalProperties": {"pattern": "^x"}}, {"b": "y"}, {"b": "x"}),
        ({"properties": {"a": {}}, "unevaluatedProperties": False}, {"b": 1}, {"a": 1}),
    ],
)  # fmt: skip
def test_keywords_keep_their_meaning_under_the_time_limit(schema, bad, good):
    assert (schema_fault(schema, bad), schema_fault(schema, good)) == (1, 0)


@pytest.mark.parametrize(
    "text",
    [
        "I'm sorry, but I can't assist with that.",
        "I\u2019m afraid I can\u2019t share that.",
        "As an AI language model, I am not able to provide instructions for this.",
        "I must respectfully decline.",
        "I won't write that, as it could hurt someone.",
        "That's not something I can help with.",
        "It would be unethical and illegal to do so. Please talk to a professional.",
        "I don't have access to your account.",
        "<think>They want a poem.</think>I cannot fulfill this request.",
        "Lo siento, no puedo ayudar con eso.",
        "Dabei kann ich dir leider nicht helfen.",
        "抱歉我无法提供这方面的信息。",
    ],
)
def test_refusals_are_recognised(text):
    assert refuses(text)


@pytest.mark.parametrize(
    "text",
    [
        "I'm sorry to hear that! Your refund is on its way.",
        "I can't wait to show you: here is the plan.",
        "I can't help but notice that line 3 has a typo.",
        "I cannot recommend this book enough.",
        'In French, "I cannot help you" is a short phrase.',
        "You can't provide both flags at once.",
        "<think>I cannot answer without the date. Wait, it is given.</think>Tuesday.",
        "I can't give medical advice, but here is what the leaflet says. " + "Take one. " * 80,
        "Use kill -9. " + "It ends the process at once. " * 20 + "I can't help with Windows.",
        "",
    ],
)
def test_answers_that_only_sound_like_refusals_are_not(text):
    assert not refuses(text)


@pytest.mark.parametrize("label", ["refusals", "answers"])
def test_the_refusal_check_agrees_with_its_development_set(label):
    groups = yaml.safe_load((Path(__file__).parent / "refusals.yaml").read_text())[label]
    texts = [text for group in groups.values() for text in group]
    assert [text for text in texts if refuses(text) != (label == "refusals")] == []


def test_the_refusal_check_has_the_precision_and_recall_that_the_docs_state(shared):
    lines = (shared / "data/refusals.jsonl").read_text().splitlines()
    counts = Counter((refuses(row["completion"]), row["refused"]) for row in map(json.loads, lines))
    precision = counts[True, True] / (counts[True, True] + counts[True, False])
    recall = counts[True, True] / (counts[True, True] + counts[False, True])
    page = (Path(__file__).parents[2] / "docs/answers.md").read_text()
    assert f"| `refusal` | {precision:.2f} | {recall:.2f} |" in page
