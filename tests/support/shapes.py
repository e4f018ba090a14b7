"""Answers of stable's, each with a dead or a sound candidate's."""

DECISION = {"decision": "yes", "approved": True, "score": 0.9}
WRAPPED = {"code": 0, "msg": "ok", "data": {"score": 0.9}}
TRACED = {"request_id": "r", "model": "m", "latency_ms": 3, "score": 0.9}
ROWS = [{"label": "cat", "score": 0.9}]

_DEAD_JSON = [
    (DECISION, {"message": "Internal Server Error"}),
    (DECISION, {"message": "Traceback " * 600}),
    (DECISION, {"statusCode": 500, "body": "model failed to load"}),
    (DECISION, {"code": 500, "msg": "internal error", "data": None}),
    (DECISION, {"result": {"error": "CUDA out of memory"}}),
    (DECISION, {"status": "queued"}),
    (DECISION, {"input": DECISION}),
    (DECISION, dict.fromkeys(DECISION)),
    (DECISION, "Internal Server Error"),
    (DECISION, [DECISION]),
    (DECISION, {}),
    (DECISION, []),
    (DECISION, None),
    (WRAPPED, {"code": 500, "data": None}),
    (WRAPPED, {"code": 10013, "msg": "busy", "data": {}}),
    (WRAPPED, {"code": 0, "msg": "ok", "data": {"score": None}}),
    (WRAPPED, {"code": 503, "msg": "busy", "data": {"score": 0}}),
    (WRAPPED, {"code": 0, "data": {"took": 3, "error": "CUDA out of memory"}}),
    (TRACED, TRACED | {"score": None}),
    ({"text": "Hi"}, {"text": " "}),
    (ROWS, [{"label": None, "score": None}]),
    (ROWS, ["Internal Server Error"]),
    ([0.1, 0.9], [None, None]),
]
DEAD = [("json", *pair) for pair in _DEAD_JSON] + [
    ("kserve", {"predictions": [1]}, {"predictions": [None]}),
    ("kserve", {"predictions": [1]}, {"message": "Internal Server Error"}),
    (
        "kserve",
        {"outputs": [{"name": "p", "shape": [1], "data": [1]}]},
        {"outputs": [{"name": "p", "shape": [1], "data": [" "]}]},
    ),
]
SOUND = [
    (DECISION, DECISION | {"why": ["age"]}),
    (DECISION, {"score": 0}),
    (DECISION, {"verdict": "no", "approved": False, "probability": 0.1}),
    (DECISION, DECISION | {"decision": None}),
    (WRAPPED, {"code": 200, "data": {"probability": 0.9}}),
    (TRACED, {"score": 0.1}),
    ({"status": "ok"}, {"status": "ok", "queue": 3}),
    ({"message": "Hi", "tokens": 1}, {"message": "Hello"}),
    (ROWS, [{"name": "cat", "score": 0.9}]),
    ([0.1, 0.9], [[0, 1]]),
]
RARE = [[], {}, None, {"score": None}, {"abstained": True}]
