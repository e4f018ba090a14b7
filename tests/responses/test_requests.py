"""Matching, rewriting and merging: what the router asks for on its own path."""

import gzip
import json
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rampgate.responses.interleave import merge_rankings, team_draft
from rampgate.responses.json_documents import Unreadable
from rampgate.responses.matching import RequestMatcher
from rampgate.responses.rewrite import UsageFilter, rewrite
from rampgate.spec.backend import Backend
from rampgate.spec.policy import Match
from rampgate.spec.stages import InterleaveStage
from tests.support.exchanges import delta, sse, whole

USER, OLD = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Old"}
NEW, SOURCES = OLD | {"content": "New"}, OLD | {"content": "[1] A source"}


def rewritten(request, path="/v1/chat/completions", protocol="openai", **fields):
    backend = Backend(name="b", url="http://b", **fields)
    body, hides = rewrite(json.dumps(request).encode(), backend, protocol, path.encode())
    return json.loads(body), hides


@pytest.mark.parametrize(
    ("protocol", "paths", "taken", "left"),
    [
        ("json", (), ["/", "/any/thing"], []),
        (
            "openai",
            (),
            ["/v1/chat/completions", "/openai/deployments/x/embeddings?v=1", "/responses/"],
            ["/v1/models", "/v1/responses/r1/cancel", "/v1/files?x=/completions"],
        ),
        ("anthropic", (), ["/v1/messages?beta=true"], ["/v1/messages/count_tokens"]),
        (
            "kserve",
            (),
            ["/v1/models/m:predict", "/v2/models/m/versions/2/infer", "/invocations"],
            ["/v1/models/m:explain", "/v2/repository/models/m/load"],
        ),
        ("openai", ("/a.b", "/u/*/rank/*"), ["/a.b", "/u/1/2/rank/x"], ["/aXb", "/a.b/c", "/u/1"]),
        ("json", ("/" + "*a" * 20 + "*b",), ["/" + "a" * 20 + "b"], ["/" + "a" * 8000]),
    ],
)
def test_only_inference_calls_take_part(protocol, paths, taken, left):
    matcher = RequestMatcher(Match(paths=paths), protocol)
    assert [path for path in taken + left if matcher.matches(b"POST", path.encode())] == taken
    assert not matcher.matches(b"GET", taken[0].encode())


def test_a_merge_patch_sets_merges_and_removes():
    request = {"model": "a", "seed": 2**70, "n": 1, "options": {"x": 1, "y": "\ud83d"}}
    body, _ = rewritten(request, body={"model": "b", "n": None, "options": {"x": 2}})
    assert body == {"model": "b", "seed": 2**70, "options": {"x": 2, "y": "\ud83d"}}


def test_fields_are_removed_before_the_patch_applies():
    request = {"max_tokens": 5, "text": {"format": 1, "x": 2}, "options": {"old": 1}, "n": 1}
    remove = ["max_tokens", "$.text.format", "options", "absent.deeper", "n.deeper"]
    body, _ = rewritten(request, remove=remove, body={"options": {"new": 2}})
    assert body == {"text": {"x": 2}, "n": 1, "options": {"new": 2}}


def test_what_a_patch_does_not_touch_passes_byte_for_byte():
    backend = Backend(name="b", url="http://b", body={"a": 1})
    assert (
        rewrite(b'{"x": [1.10, 1e400]}', backend, "json", b"/").body == b'{"x":[1.10, 1e400],"a":1}'
    )
    assert rewrite(b'{"x": [NaN]}', backend, "json", b"/").body == b'{"x":[NaN],"a":1}'


@pytest.mark.parametrize(
    ("url", "path", "before", "after"),
    [
        ("http://b", b"/v1/responses", {}, {"store": False}),
        ("http://b", b"/v1/chat/completions", {"store": True}, {"store": False}),
        ("http://b", b"/v1/chat/completions", {}, {}),
        ("https://api.openai.com", b"/v1/chat/completions", {}, {"store": False}),
        ("http://b", b"/rank", {"store": "Leeds"}, {"store": "Leeds"}),
    ],
)
def test_a_shadow_call_stores_nothing(url, path, before, after):
    backend = Backend(name="b", url=url)
    body = rewrite(json.dumps(before).encode(), backend, "openai", path, shadow=True).body
    assert json.loads(body) == after


def test_only_a_json_object_can_be_rewritten():
    backend = Backend(name="b", url="http://b", body={"a": 1})
    assert rewrite(gzip.compress(b"{}"), backend, "json", b"/", "gzip").body == b'{"a":1}'
    for body in (b"[]", b"a=1", b'{"a":' * 100_000):
        with pytest.raises(Unreadable):
            rewrite(body, backend, "json", b"/")


@pytest.mark.parametrize(
    ("path", "before", "after"),
    [
        ("/chat/completions", {"messages": [USER]}, {"messages": [NEW, USER]}),
        ("/chat/completions", {"messages": [OLD, SOURCES]}, {"messages": [NEW, SOURCES]}),
        ("/responses", {"input": "Hi"}, {"input": "Hi", "instructions": "New"}),
        ("/responses", {"input": [OLD, USER]}, {"input": [NEW, USER]}),
        ("/embeddings", {"input": ["Hi"]}, {"input": ["Hi"]}),
        ("/messages", {"system": "Old"}, {"system": "New"}),
        (
            "/messages",
            {"system": [{"text": "Old", "cache_control": {}}, {"text": "Sources"}]},
            {"system": [{"text": "New", "cache_control": {}}, {"text": "Sources"}]},
        ),
    ],
)
def test_the_system_prompt_is_replaced_and_sources_stay(path, before, after):
    protocol = "anthropic" if path == "/messages" else "openai"
    assert rewritten(before, path, protocol, system_prompt="New") == (after, False)


def test_usage_is_asked_for_in_streams_and_hidden_unless_the_client_asked():
    asking = {"stream": True, "stream_options": {"include_usage": True}}
    assert rewritten({"stream": True}, include_usage=True) == (asking, True)
    assert rewritten(asking, include_usage=True) == (asking, False)
    assert rewritten({}, include_usage=True) == ({}, False)
    assert rewritten({"stream": True}, "/responses", include_usage=True) == (
        {"stream": True},
        False,
    )


@given(st.integers(1, 300), st.sampled_from([b"\n", b"\r\n"]))
def test_the_usage_chunk_is_hidden_however_the_stream_is_cut(size, end):
    kept = [{"choices": [], "filters": []}, delta(content='"choices": []'), delta("stop")]
    body = sse(*kept, {"choices": [], "usage": {"total_tokens": 3}}, "[DONE]").replace(b"\n", end)
    hider = UsageFilter()
    passed = b"".join(hider.feed(body[at : at + size]) for at in range(0, len(body), size))
    assert passed == sse(*kept, "[DONE]").replace(b"\n", end)


RANKING = st.lists(st.sampled_from("abcdefghij"), unique=True)


@given(RANKING, RANKING, st.integers(0, 99))
def test_a_draft_is_fair_and_as_long_as_stables_list(stable, candidate, seed):
    draft = team_draft(stable, candidate, random.Random(seed))
    assert len(dict(draft)) == len(draft) == len(stable)
    picks, shown = Counter(), []
    for item, arm in draft:
        if arm is not None:
            assert item == next(i for i in (stable, candidate)[arm] if i not in shown)
        picks[arm] += 1
        shown.append(item)
        assert abs(picks[0] - picks[1]) <= 1


def test_every_place_in_a_merged_list_is_each_rankers_equally_often():
    drafts = [team_draft("abcdef", "cbxfay", random.Random(seed)) for seed in range(2000)]
    for place in zip(*drafts, strict=True):
        arms = Counter(arm for _, arm in place)
        assert abs(arms[0] - arms[1]) < 150


def test_a_merged_answer_is_stables_with_both_rankers_items():
    stage = InterleaveStage(percent=10, json_path="$.hits", item="$.id")
    stable = whole({"took": 3, "hits": [{"id": n, "by": "old"} for n in (1, 2, 3)]})
    candidate = whole({"hits": [{"id": str(n), "by": "new"} for n in (1, 9, 2)]})
    merged = merge_rankings(stage, stable, candidate, "r1")
    assert merged.teams == {"2": 0, "9": 1}
    answer = json.loads(merged.body)
    assert (answer["took"], answer["hits"][0]) == (3, {"id": 1, "by": "old"})
    assert {"id": "9", "by": "new"} in answer["hits"]
    for broken in (whole({"hits": [{}]}), whole({}), whole(b"?"), whole({"hits": []}, 500)):
        assert merge_rankings(stage, stable, broken, "r1") is None
