"""Who is told, and in what words."""

import html
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rampgate.errors import UserError
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.notify import pagerduty, slack
from rampgate.notify.extension import NotifyExtension
from rampgate.notify.notification import Notification
from rampgate.spec.config import Config, PagerDutyConfig, SlackConfig
from rampgate.spec.load import parse
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import HistoryEntry
from rampgate.spec.status import MetricStatus, Status

SECRET = {"env": "PATH"}
CHAT = {"slack": {"url": SECRET}}
NOTIFIERS = {
    "everyone": CHAT | {"namespaces": ["*"], "default": True},
    "search": CHAT | {"namespaces": ["search-*"]},
    "quiet": CHAT | {"namespaces": ["search-*"], "send": "alerts"},
    "payments": CHAT | {"namespaces": ["payments"], "default": True},
}
KEY = Key("search-prod", "ranker")
REFUSALS = MetricStatus(
    name="refusals", role="guardrail", verdict="breached", difference=0.05, margin=0.02,
    control={"units": 200, "value": 0.05}, candidate={"units": 212, "value": 0.1},
    interval=(0.021, 0.079),
)  # fmt: skip


def entry(**fields):
    usual = {"id": "a-1", "time": 0, "run": 1, "kind": "transition", "phase": "RolledBack"}
    return HistoryEntry(**usual | {"reason": "Why", "message": "Because.", "alert": True} | fields)


def message(**fields):
    return Notification(
        namespace="a", rollout="b", incident="i", entry=entry(**fields), metrics=(REFUSALS,)
    )


def rollout(notify):
    return RolloutSpec(policy="p", stable={"name": "v1", "url": "http://v1"}, notify=notify)


@pytest.fixture
def notifying():
    return NotifyExtension(parse(Config, {"notifiers": NOTIFIERS}).notifiers, store=None)


@pytest.mark.parametrize(
    ("notify", "line", "told"),
    [
        (None, {}, ["everyone"]),
        ([], {}, []),
        (["search", "quiet"], {}, ["search", "quiet"]),
        (["search", "quiet"], {"alert": False}, ["search"]),
        (["payments"], {}, ["everyone"]),
        (None, {"kind": "command", "alert": False}, []),
        (None, {"kind": "hold", "alert": False, "reason": "AwaitingEvidence"}, []),
        (None, {"kind": "hold", "alert": False, "reason": "AwaitingApproval"}, ["everyone"]),
    ],
)
def test_who_is_told(notifying, notify, line, told):
    snapshot = Snapshot(KEY, Status(), rollout=rollout(notify))
    assert [n.notifier for n in notifying.notices(snapshot, Status(), entry(**line))] == told


def test_another_teams_notifier_is_refused_as_an_unknown_one_is(notifying):
    theirs, unknown = (notifying.refusal(KEY, rollout([n]), None) for n in ("payments", "nobody"))
    assert theirs.replace("payments", "nobody") == unknown
    assert "spec.notify[0]" in unknown and "choose from everyone, search, quiet," in unknown
    assert notifying.refusal(KEY, rollout(["search"]), None) is None


@pytest.mark.parametrize(
    ("notifier", "saying"),
    [
        (CHAT, "namespaces: is needed"),
        ({"namespaces": ["a"]}, "needs one of slack, pagerDuty, webhook"),
        (CHAT | {"namespaces": ["a"], "timeout": "2m"}, "at most 30s"),
        ({"slack": {"url": "https://hooks.test/T0/secret"}, "namespaces": ["a"]}, "slack.url"),
    ],
)
def test_a_mistake_in_the_configuration_is_named(notifier, saying):
    with pytest.raises(UserError, match=saying) as raised:
        parse(Config, {"notifiers": {"chat": notifier}})
    assert "T0/secret" not in str(raised.value)


@given(st.lists(st.sampled_from(["<!channel>", "&", "*b*", "\x1b[2J", "é", "x" * 997]), min_size=1))
def test_no_text_is_markup_or_too_long(pieces):
    said = message(message="".join(pieces))
    body = json.loads(slack.post(SlackConfig(url=SECRET), said, 0).body)
    section = body["blocks"][1]["text"]
    assert (section["type"], body["mrkdwn"]) == ("plain_text", False)
    for text in (section["text"], body["text"]):
        assert len(text) <= 3000 and not set(text) & set("<>\x1b")
    assert said.text.startswith(html.unescape(section["text"]).removesuffix("…"))
    summary = json.loads(pagerduty.post(PagerDutyConfig(routing_key=SECRET), said, 0).body)[
        "payload"
    ]["summary"]
    assert len(summary.encode()) <= 1024 and "\x1b" not in summary


def test_a_rollback_has_its_numbers():
    posts = (
        slack.post(SlackConfig(url=SECRET), message(), 0),
        pagerduty.post(PagerDutyConfig(routing_key=SECRET), message(), 0),
    )
    for post in posts:
        for figure in ("stable 5.0%", "candidate 10.0%", "+2.1 to +7.9 pp", "margin 2 pp", "212"):
            assert figure in post.body.decode()
