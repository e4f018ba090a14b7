"""An answer that shares nothing with stable's is a failure, and one that shares a little is not."""

import random
import tracemalloc
from collections import Counter

import pytest

from rampgate.scoring.scorer import Scorer
from tests.scoring.test_recognition import Canary, job
from tests.support.exchanges import chat, chat_stream, plan_of, scene_of, streamed, whole
from tests.support.shapes import DEAD, RARE, SOUND


@pytest.mark.parametrize(("protocol", "usual", "dead"), DEAD)
def test_an_answer_that_shares_nothing_with_stables_is_a_failure(protocol, usual, dead):
    canary = Canary(protocol).after(whole(usual))
    assert {canary.error(whole(dead)) for _ in range(50)} == {1}


@pytest.mark.parametrize(("protocol", "usual", "dead"), DEAD)
def test_stables_rare_answer_excuses_no_candidate_that_always_gives_it(protocol, usual, dead):
    canary = Canary(protocol).after(whole(dead), *[whole(usual)] * 11)
    assert {canary.error(whole(dead)) for _ in range(25)} >= {1}
    assert canary.error(whole(dead)) == 1


@pytest.mark.parametrize(("usual", "changed"), SOUND)
def test_some_fields_may_come_go_or_be_renamed(usual, changed):
    canary = Canary().after(whole(usual))
    assert {canary.error(whole(changed)) for _ in range(50)} == {0}


def failures(answer, protocol="json", candidate_share=0.5, requests=4000):
    """By arm, the share of requests that fail."""
    chance, canary, failed, sent = random.Random(1), Canary(protocol), Counter(), Counter()
    for _ in range(requests):
        arm = int(chance.random() < candidate_share)
        sent[arm] += 1
        failed[arm] += canary.error(answer(chance, arm), arm) == 1
    return [failed[arm] / sent[arm] for arm in (0, 1)]


@pytest.mark.parametrize("rare", RARE)
@pytest.mark.parametrize(("rate", "share"), [(0.005, 0.5), (0.03, 0.1), (0.05, 0.9), (0.6, 0.5)])
def test_what_stable_gives_as_often_is_a_success_in_both_arms(rare, rate, share):
    def answer(chance, arm):
        return whole(rare if chance.random() < rate else {"score": 1})

    assert max(failures(answer, candidate_share=share)) < 0.003


def test_stable_is_charged_for_a_shape_that_is_new_as_a_candidate_is():
    canary = Canary().after(whole({"score": 1}))
    assert [canary.error(whole([]), arm) for arm in (1, 0, 1, 0)] == [1, 1, 0, 0]


def test_several_shapes_are_all_usual():
    def answer(chance, arm):
        shape = chance.choice([{"label": "a"}, {"boxes": [1]}, {"text": "a"}, [1], 7])
        return whole(shape | {"new": 1} if arm and isinstance(shape, dict) else shape)

    assert failures(answer) == [0, 0]


@pytest.mark.parametrize("items", [40, 100_000])
def test_a_map_by_item_id_may_hold_other_items_but_not_a_message(items):
    def answer(chance, arm):
        return whole({f"sku{arm}-{chance.randrange(items)}": 0.5 for _ in range(3)})

    def dead(chance, arm):
        return whole({"message": "Internal Server Error"}) if arm else answer(chance, arm)

    assert failures(answer) == [0, 0]
    assert failures(dead) == [0, pytest.approx(1, abs=0.02)]


def test_keys_that_vary_take_bounded_memory():
    canary = Canary()

    def flood(numbers):
        for n in numbers:
            canary.error(whole({f"{n}-{k}" * 20: 1 for k in range(40)}), arm=n % 2)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    before, after = flood(range(200)), flood(range(200, 600))
    tracemalloc.stop()
    assert after - before < 300_000


def test_a_stream_of_other_events_is_a_failure():
    canary = Canary().after(streamed({"token": "a"}, "[DONE]"))
    assert canary.error(streamed({"message": "Internal Server Error"}, "[DONE]")) == 1
    assert canary.error(streamed({"token": "b", "n": 1}, "[DONE]")) == 0


def test_a_run_is_not_judged_by_the_last_ones_answers():
    canary = Canary().after(whole({"old": 1}), run="1").after(whole({"new": 1}), run="2")
    assert [canary.error(whole({name: 1}), run="2") for name in ("old", "new")] == [1, 0]


def said(*blocks):
    return whole({"content": blocks, "stop_reason": "end_turn"})


@pytest.mark.parametrize(
    ("protocol", "usual", "blank"),
    [
        ("openai", chat("Hi"), chat("")),
        ("openai", chat("Hi"), chat(" \n", "length")),
        ("openai", chat("Hi"), chat_stream()),
        ("openai", chat("Hi"), job("completed", text="")),
        ("anthropic", said({"type": "text", "text": "Hi"}), said()),
    ],
)
def test_a_language_models_blank_answer_is_a_failure_unless_stable_gives_it(protocol, usual, blank):
    assert Canary(protocol).after(usual).error(blank) == 1
    assert Canary(protocol).after(blank, *[usual] * 30).error(blank) == 0


@pytest.mark.parametrize(
    "raw", [chat(tools={"find": {}}), chat(refusal="No."), chat("", "content_filter")]
)
def test_a_tool_call_or_a_refusal_is_not_blank(raw):
    assert Canary("openai").after(chat("Hi")).error(raw) == 0


def test_a_blank_answer_that_fails_still_shows_its_faults():
    scorer = Scorer(plan_of({"check": {"empty": {}}}, {"check": {"refusal": {}}}))
    for _ in range(30):
        scores = scorer.score(scene_of(chat("Hi"), chat("")))
    assert scores.values == {0: [0, 0, 0], 1: [1, None, 1]}
