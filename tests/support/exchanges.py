"""Plans, answers and scenes, in few words."""

import json

from rampgate.evidence.batch import RawResponse
from rampgate.metrics.exchange import ArmResponse, Exchange
from rampgate.scoring.scorer import Scorer
from rampgate.spec.policy import PolicySpec

QUESTION = {"model": "m", "messages": [{"role": "user", "content": "Where is my order?"}]}


def plan_of(*sources, protocol="openai", **fields):
    """A guardrail for each source, named m0, m1 and so on, then `errors`."""
    guardrails = [{"name": f"m{i}", "margin": 0.1} | source for i, source in enumerate(sources)]
    stages = [{"shadow": {}}, {"canary": {"percent": 50}}]
    usual = {"unit": {"header": "x-user"}, "protocol": protocol, "stages": stages}
    spec = PolicySpec.model_validate(usual | {"guardrails": guardrails} | fields)
    return spec.with_implied_guardrail()


def whole(document, status=200, **fields):
    body = document if isinstance(document, bytes) else json.dumps(document).encode()
    return RawResponse(status, "application/json", body=body, **{"milliseconds": 100.0} | fields)


def sse(*events):
    lines = (event if isinstance(event, str) else json.dumps(event) for event in events)
    return "".join(f"data: {line}\n\n" for line in lines).encode()


def streamed(*events, **fields):
    """An event arrives every 10 ms."""
    arrivals = [(len(sse(*events[: n + 1])), 10.0 * (n + 1)) for n in range(len(events))]
    usual = {"milliseconds": 10.0 * len(events), "arrivals": arrivals}
    return RawResponse(200, "text/event-stream", body=sse(*events), **usual | fields)


def completion(text=None, finish="stop", usage=None, tools=None, **message):
    calls = [
        {"id": f"call_{name}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for name, arguments in (tools or {}).items()
    ]
    message |= {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})
    return {"choices": [{"index": 0, "message": message, "finish_reason": finish}], "usage": usage}


def chat(*arguments, **fields):
    return whole(completion(*arguments, **fields))


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def chat_stream(*pieces, **fields):
    deltas = [delta(content=piece) for piece in pieces]
    return streamed(delta(role="assistant"), *deltas, delta("stop"), "[DONE]", **fields)


def scene_of(*exchanges, body=QUESTION, request="r1", time=1000.0, prices=None, **fields):
    """One exchange is the candidate's. Two are a shadow pair, stable's first."""
    arms = range(2 - len(exchanges), 2)
    responses = [
        ArmResponse(arm, f"v{arm + 1}", e, prices) for arm, e in zip(arms, exchanges, strict=True)
    ]
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    usual = {"path": "/v1/chat/completions", "cohort": "stage-0" if responses[1:] else "canary"}
    return Exchange(request, unit=7, time=time, body=body, responses=responses, **usual | fields)


def score(source, *exchanges, protocol="openai", **fields):
    return Scorer(plan_of(source, protocol=protocol)).score(scene_of(*exchanges, **fields))


def value(source, *exchanges, **fields):
    """The candidate's value, or "unreadable"."""
    scores = score(source, *exchanges, **fields)
    return "unreadable" if (0, 1) in scores.unreadable else scores.values[1][0]
