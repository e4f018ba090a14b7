"""What scoring one request costs, beside the official client reading the same answer.

python -m benchmarks.scoring
"""

import json
import time

import httpx2
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from rampgate.scoring.scorer import Scorer
from tests.support.exchanges import completion, delta, plan_of, scene_of, streamed, whole

HEAD = {"id": "chatcmpl-" + "x" * 29, "created": 1, "model": "m", "system_fingerprint": "fp_0123"}
WORDS = ["Your ", "order ", "left ", "the ", "depot ", "today, ", "and ", "comes ", "soon. "]
CHECKS = [{"check": {name: {}}} for name in ("refusal", "empty", "truncated")]


def microseconds(work):
    """The least CPU time of five rounds."""
    rounds = []
    for _ in range(5):
        began, count = time.process_time(), 0
        while (spent := time.process_time() - began) < 0.1:
            work()
            count += 1
        rounds.append(spent / count * 1e6)
    return min(rounds)


def stream_of(tokens):
    deltas = [delta(content=WORDS[n % len(WORDS)]) for n in range(tokens)] + [delta("stop")]
    chunks = [HEAD | {"object": "chat.completion.chunk"} | chunk for chunk in deltas]
    return streamed(*chunks, "[DONE]")


def official_client(exchange):
    """Reads and puts together a stream, with no network."""
    headers = {"content-type": exchange.content_type}
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, content=exchange.body, headers=headers)
    )
    client = openai.OpenAI(api_key="unused", http_client=httpx2.Client(transport=transport))

    def read():
        state = ChatCompletionStreamState()
        for chunk in client.chat.completions.create(model="m", messages=[], stream=True):
            state.handle_chunk(chunk)

    return read


def report(name, plan, *responses, peer=None):
    scorer = Scorer(plan)
    exchange = scene_of(*responses)
    ours = microseconds(lambda: scorer.score(exchange))
    beside = f"{ours / microseconds(peer):.3f}x the openai client" if peer else ""
    print(f"{name:<58}{ours:>9,.0f} µs  {beside}")


def main():
    chat = plan_of({"latency": {"of": "firstToken"}}, *CHECKS)
    answer = whole(HEAD | completion("".join(WORDS) * 16))
    report("1 KB chat answer: errors, first token, three checks", chat, answer)
    judged = plan_of(*CHECKS, {"judge": {"question": "Is it true?", "sample": 100}})
    report("A 1 KB shadow pair, redacted for a judge", judged, answer, answer)
    for tokens in (100, 2000):
        stream = stream_of(tokens)
        report(f"The same, streamed in {tokens} events", chat, stream, peer=official_client(stream))
    compare = plan_of(
        {"disagreement": {"tolerance": 0.01}}, {"drift": {"of": "numbers"}}, protocol="kserve"
    )
    for size in (1, 10_000):
        pair = [
            json.dumps({"predictions": [n / size + gap for n in range(size)]}) for gap in (0, 0.001)
        ]
        report(
            f"Shadow pair of {size} predictions: disagreement, drift",
            compare,
            *(whole(p.encode()) for p in pair),
        )


if __name__ == "__main__":
    main()
