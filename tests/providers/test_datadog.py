"""What looks are told of a Datadog metric, from a stand-in on loopback and a made-up clock."""

import asyncio
import random
import re
from pathlib import Path

import pytest
import yaml

from rampgate.errors import UserError
from rampgate.evidence.look_context import Evidence
from rampgate.providers import datadog
from rampgate.providers.base import LARGEST_REPLY
from rampgate.providers.poller import ProviderPoller
from rampgate.spec.compatibility import mismatches
from rampgate.spec.config import Config
from rampgate.spec.load import parse
from rampgate.spec.policy import PolicySpec
from rampgate.spec.providers import DatadogSource
from rampgate.spec.resources import Key
from rampgate.spec.rollout import RolloutSpec
from rampgate.store.store import Store
from tests.support.datadog import KEYS, DatadogStandIn
from tests.support.decisions import decided
from tests.support.models import Reply
from tests.support.provider_runs import new_run, run_of

KEY = Key("shop", "bot")
START = 1_800_000_000.0
DELAY = 60
EVENTS = "sum:requests{service:{{service}},code:5*}.as_count()"
TOTAL = "sum:requests{service:{{service}}}.as_count()"
LOAD = "max:load{service:{{service}}}"
ROLLOUT = {
    "policy": "p",
    "stable": {"name": "v1", "service": {"name": "v1"}},
    "candidate": {"name": "V1", "service": {"name": "v2"}},
}


def counters(events=EVENTS, total=TOTAL):
    source = {"events": events, "total": total}
    return {"name": "errors", "datadog": source, "better": "lower", "margin": "5pp"}


def threshold(query=LOAD):
    return {"name": "load", "datadog": {"query": query, "max": 1}}


class PolledRun:
    """A run at 50%, whose stable version has served, and failed once, before."""

    def __init__(self, store):
        self.now = START
        self.store = store
        self.server = DatadogStandIn(lambda: self.now)
        self.pollers = []
        self.poller = self.controller()
        self.server.submit("requests", 1, START - 86_400, service="other", code=503)
        self.server.submit("requests", 900, START - 100, service="bot-v1", code=200)

    def controller(self, **settings):
        config = parse(Config, {"datadog": {"default": self.server.settings(**settings)}})
        self.pollers.append(ProviderPoller(config, self.store, lambda: self.now))
        return self.pollers[-1]

    def begin(self, metric=None, run=None):
        self.run = run or run_of(metric or counters(), START)
        self.store.runs.open(KEY, 1, self.run)

    def serve(self, control, candidate, at=None):
        """Each is (good, failed). Unless they come late, ten seconds pass."""
        for service, counts in {"bot-v1": control, "bot-v2": candidate}.items():
            for code, count in zip((200, 500), counts, strict=True):
                if count:
                    self.server.submit("requests", count, at, service=service, code=code)
        if at is None:
            self.now += 10

    async def evidence(self, poller=None):
        poller = poller or self.poller
        await poller.poll(KEY, self.run, 0, self.now)
        return await poller.gather(KEY, self.run, Evidence(), self.now)

    async def counts(self, poller=None):
        found = (await self.evidence(poller)).counters["errors"]
        return [(each.control, each.candidate) for each in found.strata]

    async def look(self, wait=DELAY):
        self.now += wait
        return decided(self.run, await self.evidence(), self.now)

    async def hold(self, cause, wait=DELAY):
        seen = await self.look(wait)
        assert (seen.decision, cause in seen.message) == ("hold", True), seen.message
        assert not any(key in seen.message for key in KEYS.values())


@pytest.fixture
async def polled(tmp_path, monkeypatch):
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)
    polled = PolledRun(Store(f"sqlite:///{tmp_path}/db"))
    with polled.server:
        yield polled
        for poller in polled.pollers:
            await poller.close()
    polled.store.close()


@pytest.mark.parametrize(("failed", "decision"), [(0, "promote"), (200, "rollback")])
async def test_counts_decide_and_history_is_left_out(polled, failed, decision):
    polled.begin()
    polled.serve((500, 0), (500, failed))
    assert (await polled.look()).decision == decision
    assert await polled.counts() == [((0, 500), (failed, 500 + failed))]


async def test_a_bucket_counts_only_once_it_is_whole_and_as_old_as_the_delay(polled):
    polled.begin()
    polled.serve((5, 1), (5, 1))
    polled.now += DELAY - 1
    assert await polled.counts() == [((0, 0), (0, 0))]
    polled.now += 1
    assert await polled.counts() == [((1, 6), (1, 6))]


@pytest.mark.parametrize("seed", range(3))
async def test_each_event_counts_once_with_late_points_restarts_and_two_leaders(polled, seed):
    chance = random.Random(seed)
    expected = [[0, 0], [0, 0]]
    polled.begin()
    for _ in range(120):
        arms = [(chance.randint(1, 30), chance.choice([0, 0, 2])) for _ in expected]
        late = polled.now > START + 500 and chance.random() < 0.2
        polled.serve(*arms, at=polled.now - chance.uniform(0, 500) if late else None)
        for counts, (good, failed) in zip(expected, arms, strict=True):
            counts[:] = counts[0] + failed, counts[1] + good + failed
        if chance.random() < 0.03:
            polled.poller = polled.controller()
        if chance.random() < 0.15:
            await asyncio.gather(polled.evidence(), polled.evidence(polled.pollers[0]))
    polled.now += DELAY
    assert await polled.counts() == [tuple(map(tuple, expected))]


async def test_a_backlog_is_read_in_steps_that_keep_their_buckets(polled):
    polled.begin()
    for _ in range(300):
        polled.serve((9, 1), (8, 2))
        polled.now += 30
    polled.now += DELAY
    assert await polled.counts() == [((300, 3000), (600, 3000))]


async def test_a_bucket_that_spans_two_stages_counts_in_neither(polled):
    stages = [{"canary": {"percent": 10}}, {"canary": {"percent": 50}}]
    run = new_run({"guardrails": [counters()], "stages": stages}, START)
    polled.begin(run=run.replace(entered_at=START, share=0.1))
    polled.serve((90, 0), (10, 0))
    await polled.evidence()
    polled.run = polled.run.replace(stage=1, entered_at=polled.now + 5, share=0.5)
    polled.serve((70, 0), (30, 0))
    polled.serve((50, 0), (50, 0))
    polled.now += DELAY
    assert await polled.counts() == [((0, 90), (0, 10)), ((0, 50), (0, 50))]


async def test_an_arm_that_stops_reporting_holds_and_the_other_is_not_counted_alone(polled):
    polled.begin()
    polled.serve((500, 0), (500, 0))
    for step in range(100):
        polled.serve((50, 50 if step >= 6 else 0), (0, 0))
        if step % 10 == 9:
            await polled.hold("bot-v2}.as_count()", wait=0 if step > 10 else DELAY)
    assert await polled.counts() == [((0, 800), (0, 500))]


async def test_a_quiet_arm_is_not_taken_for_an_unseen_one(polled):
    polled.begin()
    for step in range(40):
        polled.serve((1, 0), (step % 10 == 9, 0))
    polled.now += DELAY
    found = (await polled.evidence()).counters["errors"]
    assert (found.strata[0].control, found.strata[0].candidate) == ((0, 40), (0, 4))
    assert found.problem is None


async def test_good_counts_do_not_pass_once_points_stop_coming(polled):
    polled.begin()
    polled.serve((500, 0), (500, 0))
    await polled.hold("has had no point for", wait=DELAY + 130)


@pytest.mark.parametrize(
    ("metric", "cause"),
    [
        (counters(EVENTS.replace("requests", "reqests")), "has no metric reqests"),
        (counters(EVENTS.replace("code", "status")), "status:5*} has matched nothing"),
        (counters(EVENTS.replace("5*", "5xx")), "code:5xx} has matched nothing"),
        (counters(EVENTS.replace("}},", "}}-prod,")), "has matched nothing"),
        (counters(total=TOTAL.replace("service:", "app:")), "more events than its total"),
        (counters(*(q.replace("service:", "app:") for q in (EVENTS, TOTAL))), "no recent points"),
        (counters(EVENTS.replace("requests", "load")), "as a count or a rate"),
        (counters(*(q.replace("{{service}}", "a") for q in (EVENTS, TOTAL))), "same for both"),
    ],
)
async def test_a_misspelt_name_or_a_gauge_is_not_taken_for_no_errors(polled, metric, cause):
    polled.server.submit("load", 1, kind="gauge")
    polled.begin(metric)
    polled.serve((500, 0), (100, 400))
    await polled.hold(cause)


async def test_a_metric_with_a_longer_interval_is_read_in_wider_buckets(polled):
    polled.server.metadata["requests"] = {"type": "rate", "statsd_interval": 15}
    polled.begin()
    polled.serve((499.9999999, 0), (500, 0))
    assert (await polled.look(DELAY + 20)).decision == "promote"
    assert "rollup%28sum%2C+30%29" in polled.server.received[1].path
    assert await polled.counts() == [((0, 500), (0, 500))]


def with_series(change):
    return lambda reply: reply | {"series": change(reply["series"])}


def each_series(**fields):
    return with_series(lambda found: [series | fields for series in found])


@pytest.mark.parametrize(
    ("tamper", "cause"),
    [
        (with_series(lambda found: found[1:]), "may be partial"),
        (with_series(lambda found: None), "may be partial"),
        (with_series(lambda found: found + found[:1]), "several series"),
        (each_series(length=99), "only a part"),
        (each_series(interval=5), "buckets of 5 s"),
        (each_series(length=1, pointlist=[[START * 1000, -1]]), "no count"),
        (each_series(length=1, pointlist=[[START * 1000, float("nan")]]), "not a query's result"),
        (lambda reply: reply | {"status": "error"}, "gave no reason"),
        (lambda reply: reply | {"error": f"bad {KEYS['DD_APP_KEY']}"}, "(bad [redacted])"),
        (lambda reply: Reply({"errors": [KEYS["DD_API_KEY"]]}, 400), "refused the query"),
        (lambda reply: Reply({"errors": [KEYS["DD_API_KEY"]]}, 503), "answered 503"),
        (lambda reply: Reply(b"", 302, headers={"location": "/login"}), "answered 302"),
        (lambda reply: Reply(b"<html>"), "not a query's result"),
        (lambda reply: Reply(b" " * (LARGEST_REPLY + 1)), "over 16 MiB"),
    ],
)
async def test_a_faulty_reply_holds_and_then_the_counts_are_right(polled, tamper, cause):
    polled.begin()
    polled.serve((500, 1), (500, 1))
    assert (await polled.look()).decision == "promote"
    polled.server.tamper = tamper
    polled.serve((100, 1), (100, 2))
    await polled.hold(cause)
    polled.server.tamper = lambda reply: reply
    assert await polled.counts() == [((2, 602), (3, 603))]


@pytest.mark.parametrize(
    ("key", "cause"), [("other", "403 Forbidden; check"), ("a\nb", "no usable application key")]
)
async def test_a_wrong_key_holds(polled, monkeypatch, key, cause):
    monkeypatch.setenv("DD_APP_KEY", key)
    polled.begin()
    await polled.hold(cause)


@pytest.mark.parametrize("limit", [0, 1])
async def test_a_spent_rate_limit_holds_with_no_request_until_it_is_reset(polled, limit):
    polled.server.limit = limit
    polled.begin()
    polled.serve((500, 1), (500, 1))
    await polled.look()
    sent = len(polled.server.received)
    await polled.hold("has spent its rate limit, and is asked again at 09:00:00 UTC")
    assert len(polled.server.received) == sent
    polled.server.limit = 100
    polled.now = START + 3600
    assert await polled.counts() == [((1, 501), (1, 501))]


async def test_the_polls_of_all_rollouts_are_paced_to_fit_one_budget(polled, monkeypatch):
    async def sleep(seconds):
        polled.now += max(seconds, 0)

    polled.server.limit = 30
    provider = polled.poller._providers["datadog", "default"]
    monkeypatch.setattr(datadog.asyncio, "sleep", sleep)
    times = []
    for namespace in ["a", "b", "c"] * 15:
        await provider.wait_for_turn()
        await provider.value("max:load{*}", namespace, 0)
        times.append(polled.now - START)
    assert max(polled.server.used.values()) <= 30
    assert times[15] > 1700 and times[-1] < 2 * 3600


@pytest.mark.parametrize(
    ("query", "points", "decision", "words"),
    [
        (LOAD, {100: 9, 200: 0.5}, "promote", "Promoted v2"),
        (LOAD, {100: 0.5, 200: 2}, "rollback", "read 2, above its max of 1"),
        (LOAD, {200: 2, 270: 0.5}, "rollback", "read 2"),
        (LOAD + ".rollup(max, 100)", {150: 2, 230: 0.5}, "rollback", "read 2"),
        (LOAD, {}, "hold", "gave no data"),
        (LOAD, {100: 0.5}, "hold", "gave no data"),
        (LOAD.replace("service:", "app:"), {200: 0.5}, "hold", "gave no data"),
        ("max:load{*} by {service}", {200: 0.5}, "hold", "2 series"),
        ("max:load{", {200: 0.5}, "hold", "Error parsing query"),
        (f"{LOAD.replace('}}', '}},slow:yes')} / {LOAD}", {200: 0.5}, "promote", "Promoted v2"),
        (f"{LOAD.replace('load', 'laod')} / {LOAD}", {200: 0.5}, "hold", "matched nothing"),
    ],
)
async def test_a_threshold_takes_the_last_whole_fresh_point(polled, query, points, decision, words):
    polled.server.submit("load", 7, START + 200, "gauge", service="bot-v1")
    polled.server.submit("load", 7, START - 9000, "gauge", service="bot-v1", slow="yes")
    for at, value in points.items():
        polled.server.submit("load", value, START + at, service="bot-v2")
    polled.begin(threshold(query))
    seen = await polled.look(300)
    assert (seen.decision, words in seen.message) == (decision, True), seen.message


async def test_a_point_from_before_the_stage_does_not_pass_it(polled):
    polled.server.submit("load", 0.5, START - 10, service="bot-v2")
    polled.begin(threshold())
    await polled.hold("gave no data")


def test_an_account_must_be_named_and_open_to_the_namespace(polled):
    rollout = parse(RolloutSpec, ROLLOUT)
    plan = run_of(threshold(), START).plan
    assert polled.poller.refusal(KEY, rollout, plan) is None
    closed = polled.controller(namespaces=["ml-*"]).refusal(KEY, rollout, plan)
    assert "datadog.account: Datadog default is not open to shop" in closed
    unnamed = ProviderPoller(Config(), polled.store).refusal(KEY, rollout, plan)
    assert "has no datadog named default" in unnamed


@pytest.mark.parametrize(
    ("name", "tag"),
    [("GPT 4.1+x", "gpt_4.1_x"), ("a OR b", "a_or_b"), ("a},sum:b{*", "a_sum:b"), ("é__1", "é_1")],
)
def test_a_name_becomes_one_tag(name, tag):
    source = DatadogSource(query="max:a{model:{{ name }}, b:c}", max=1)
    assert source.render(source.query, {"name": name}) == f"max:a{{model:{tag}, b:c}}"


def refusals(metric, rollout=ROLLOUT):
    policy = {"unit": {"request": {}}, "stages": [{"canary": {"percent": 50}}]}
    try:
        plan = parse(PolicySpec, policy | {"guardrails": [metric]})
    except UserError as error:
        return str(error)
    return "\n".join(mismatches(parse(RolloutSpec, rollout), plan))


@pytest.mark.parametrize(
    ("metric", "words"),
    [
        *(
            (counters(total=total), "datadog.total: must be a plain count")
            for total in (
                TOTAL.removesuffix(".as_count()"),
                TOTAL.replace("as_count", "as_rate"),
                TOTAL.replace("sum:", "avg:"),
                TOTAL.replace(".as", " by {pod}.as"),
                TOTAL.replace("}}}", "}} OR a:b}"),
                f"{TOTAL}.rollup(avg, 60)",
                f"{TOTAL},{TOTAL}",
                f"default_zero({TOTAL})",
            )
        ),
        (counters(total=TOTAL.replace("}}}", "}}*}")), "could match the other arm"),
        (counters(total=TOTAL.replace("{{service}}", "{{name}}")), "the same for both arms"),
        (threshold("max:load.{{name}}{*}"), "must be in a tag's value"),
        (threshold("max:load{a:b AND {{name}}}"), "must be in a tag's value"),
        (threshold("max:load{a:{{target}}}"), "is no placeholder"),
        (threshold(f"default_zero({LOAD})"), "fills gaps"),
        (threshold(f"{LOAD}.fill(last)"), "fills gaps"),
        (threshold(EVENTS), ".rollup(sum, 60)"),
    ],
)
def test_a_query_that_could_mislead_is_refused_with_the_fix(metric, words):
    assert words in refusals(metric)


@pytest.mark.parametrize("site", ["app.datadoghq.com", "https://datadoghq.eu", "datadoghq.org"])
def test_what_is_no_site_is_refused(site):
    keys = {"apiKey": {"env": "A"}, "applicationKey": {"env": "B"}}
    with pytest.raises(UserError, match="site: must be one like"):
        parse(Config, {"datadog": {"default": keys | {"site": site}}})


def test_the_page_s_examples_are_valid():
    page = (Path(__file__).parents[2] / "docs/datadog.md").read_text()
    accounts, *policies = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", page, re.DOTALL))
    addresses = [account.address for account in parse(Config, accounts).datadog.values()]
    assert addresses == ["https://api.datadoghq.com", "https://api.datadoghq.eu"]
    assert [refusals(policy["guardrails"][0]) for policy in policies] == ["", ""]
