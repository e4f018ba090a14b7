"""What notifiers are told during a bake, with the decisions made by the real lifecycle."""

import json

import pytest

from rampgate.notify import pagerduty, slack
from rampgate.notify.notification import notification_of
from rampgate.spec.config import PagerDutyConfig, SlackConfig
from rampgate.spec.resources import Key
from tests.support.bakes import baked, unattended
from tests.support.lifecycle import backend

SECRET = {"env": "PATH"}


def told(managed, entry=None):
    return notification_of(Key("a", "b"), managed.status, entry or managed.history[-1], None)


def paged(notification):
    return json.loads(pagerduty.post(PagerDutyConfig(routing_key=SECRET), notification, 0).body)


def chat(notification):
    return json.dumps(json.loads(slack.post(SlackConfig(url=SECRET), notification, 0).body))


def test_a_promotion_says_how_long_it_bakes():
    assert "It bakes for about 30" in chat(told(baked()))


@pytest.mark.parametrize(
    ("begin", "title", "serving"),
    [
        (lambda: baked(1), "Failing after its promotion", "v1"),
        (lambda: baked(1, 1), "Both versions are failing", "v2"),
        (unattended, "Failing after its promotion", "v2"),
    ],
)
def test_an_alert_says_who_serves_and_has_none_of_the_runs_good_numbers(begin, title, serving):
    alert = told(begin())
    assert title in chat(alert) and f"{serving} serves" in chat(alert)
    assert (paged(alert)["event_action"], alert.numbers) == ("trigger", {})


@pytest.mark.parametrize("begin", [lambda: baked(1, 1), unattended])
@pytest.mark.parametrize(
    "end", [lambda managed: managed.look(1800), lambda m: m.edit(candidate=backend("v3"))]
)
def test_the_incident_closes_when_the_bake_ends(begin, end):
    managed = begin()
    opened, lines = paged(told(managed)), len(managed.history)
    end(managed)
    closed = paged(told(managed, managed.history[lines]))
    assert (closed["event_action"], closed["dedup_key"]) == ("resolve", opened["dedup_key"])
