"""A stand-in for a paid judge."""

import json
import math

from tests.support.exchanges import completion
from tests.support.models import ModelServer


def shown_to(request):
    """The exchange that a call to the judge holds."""
    return json.loads(request.json["messages"][-1]["content"].partition("\n")[0])


def leaning(chance, usage=None):
    """An answer whose logprobs give yes this chance."""
    options = {"Yes": chance, "No": 1 - chance}
    word = max(options, key=options.get)
    top = [{"token": token, "logprob": math.log(p)} for token, p in options.items()]
    answer = completion(f"{word}. Because.", usage=usage)
    answer["choices"][0]["logprobs"] = {"content": [{"token": word, "top_logprobs": top}]}
    return answer


def judge_server():
    """Says no to flattery, is unsure of a perhaps, and says yes to the rest."""

    def answer(request):
        text = shown_to(request)["answer"]
        return leaning(0.02 if "brilliant" in text else 0.5 if "Perhaps" in text else 0.98)

    return ModelServer(answer)
