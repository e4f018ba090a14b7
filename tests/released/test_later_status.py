"""A router reads the cache of release 0.1.0, and a status that a later release wrote."""

import json

import httpx
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from rampgate.cluster.routers.rollout_watch import RolloutWatch
from rampgate.router import supervisor
from rampgate.routing import routing_of
from rampgate.spec.policy import PolicySpec
from rampgate.spec.resources import Key
from rampgate.spec.router_status import read_router_status
from rampgate.spec.status import Status
from tests.released import resuming
from tests.support.models import ModelServer, Reply
from tests.support.processes import RAMPGATE, Process, eventually, free_port

KEY = Key("default", "bot")
USERS_OWN = {"headers", "limits", "notes"}
"""Maps whose keys are names, and not fields."""


def released(name="sqlite-canary"):
    return resuming.fixture(name, "cache.json")["status"]


def objects_in(value):
    if isinstance(value, list):
        return [found for item in value for found in objects_in(item)]
    if not isinstance(value, dict):
        return []
    found = [value]
    for field, item in value.items():
        found += objects_in(list(item.values()) if field in USERS_OWN else item)
    return found


def split_of(status):
    routing = routing_of(status)
    return routing.stable, routing.allocation, routing.revision, routing.state.key


def followed(*statuses):
    """What a router's watch publishes after it has seen each of these."""
    published = []
    follower = RolloutWatch(None, KEY, published.append, Status())
    for status in statuses:
        follower._changed(KEY, None, {"metadata": {}, "status": status})
    return published[-1]


@given(st.sampled_from(["sqlite-shadow", "sqlite-canary"]), st.data())
def test_unknown_fields_at_any_depth_change_no_arm_and_hide_no_rollback(name, data):
    later = released(name)
    places = objects_in(later)
    for index in data.draw(st.sets(st.sampled_from(range(len(places))), min_size=1)):
        places[index]["newField"] = data.draw(st.sampled_from([1, "a", [], {"deep": [{}]}]))
    known, read = Status.model_validate(released(name)), followed(later)
    assert split_of(read) == split_of(known)
    assert read.state.run.arms == known.state.run.arms
    pairs = zip(read.state.run.plan.metrics, known.state.run.plan.metrics, strict=True)
    assert all(
        ours == theirs or (ours.outcome and ours.name == theirs.name) for ours, theirs in pairs
    )

    commanded = later | {"commands": {"rollback": {"newField": 1}, "newCommand": {}}}
    assert routing_of(followed(released(name), commanded)).allocation is None
    del later["state"]["run"]
    assert routing_of(followed(released(name), later)).allocation is None


@given(st.sampled_from(["sqlite-shadow", "sqlite-canary"]), st.data())
def test_no_value_at_any_depth_makes_a_router_miss_a_rollback(name, data):
    rollback = {"id": "a", "run": released(name).get("run"), "reason": "INC-42"}
    later = released(name) | {"commands": {"rollback": rollback, "queue": [{"pause": {}}]}}
    later["state"] |= {"checkpoints": [{"time": 0}], "packed": ""}
    fields = [(place, field) for place in objects_in(later) for field in place]
    fields = [each for each in fields if each[1] not in ("commands", "rollback")]
    for index in data.draw(st.sets(st.sampled_from(range(len(fields))), min_size=1, max_size=3)):
        place, field = fields[index]
        place[field] = data.draw(st.sampled_from([None, -1.5, "later", [], [[]], {"deep": [{}]}]))
    assert routing_of(followed(released(name), later)).allocation is None


def test_each_single_unknown_field_is_ignored_in_a_cache_and_refused_in_a_policy(tmp_path):
    path = tmp_path / "cache.json"
    for index in range(len(objects_in(released()))):
        later = released()
        objects_in(later)[index]["newField"] = 1
        path.write_text(json.dumps({"rollout": str(KEY), "status": later, "newField": 1}))
        loaded = supervisor.load_cached_status(path, KEY)
        assert split_of(loaded) == split_of(Status.model_validate(released()))
        supervisor.save_cached_status(path, KEY, loaded)
        assert supervisor.load_cached_status(path, KEY) == loaded
        if (plan := later["state"]["run"]["plan"]) != released()["state"]["run"]["plan"]:
            with pytest.raises(ValidationError, match="newField"):
                PolicySpec.model_validate(plan)


def changed(path, value):
    later = place = released()
    *parents, last = [int(step) if step.isdecimal() else step for step in path.split(".")]
    for step in parents:
        place = place[step]
    place[last] = value
    return later


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("phase", "Pondering"),
        ("state.journal.0.kind", "remark"),
        ("state.run.plan.method", "bayesian"),
        ("state.run.plan.stages.0", {"replay": {}}),
        ("state.run.plan.guardrails.0.action", "page"),
        ("state.run.plan.primary", {"name": "resolved", "datadog": {}, "effect": "1pp"}),
        ("state.run.plan.guardrails.4.check", {"toxic": {}}),
        ("state.dismissed", [{"backend": {"name": "v0", "socket": "a"}, "identity": "a"}]),
    ],
)
def test_an_unknown_value_that_routing_does_not_need_keeps_the_split(path, value):
    read = read_router_status(changed(path, value))
    assert split_of(read) == split_of(Status.model_validate(released()))
    assert read.state.run.plan.guardrails[0].errors


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("state.run.plan.stages.1", {"switchback": {}}),
        ("state.run.plan.unit", {"claim": "sub"}),
        ("state.run.plan.protocol", "grpc"),
        ("state.run.candidate.backend", {"name": "v2", "socket": "a"}),
    ],
)
def test_stable_serves_everyone_where_the_split_cannot_be_understood(path, value):
    routing = routing_of(followed(released(), changed(path, value)))
    assert (routing.stable.name, routing.allocation) == ("v1", None)


def test_a_rollback_is_obeyed_even_if_the_serving_version_is_unreadable():
    later = changed("state.serving.backend", {"name": "v1", "socket": "a"})
    assert routing_of(followed(released(), later)).allocation
    routing = routing_of(followed(released(), later | {"phase": "RolledBack"}))
    assert (routing.stable.name, routing.allocation) == ("v1", None)


def test_unknown_capture_settings_keep_all_text_in_the_router():
    plan = read_router_status(changed("state.run.plan.capture.redactNames", True)).state.run.plan
    assert plan.capture.samples == 0
    assert not any(metric.judge for metric in plan.metrics)


def serve_from_cache(folder, status):
    """Runs `rampgate router` with no API server. Returns the users' arms, and its batches."""
    (folder / "cache.json").write_text(json.dumps({"rollout": str(KEY), "status": status}))
    kubeconfig = {
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{free_port()}"}}],
        "users": [{"name": "test", "user": {"token": "test"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    listen, health = (f"127.0.0.1:{free_port()}" for _ in range(2))
    with (
        resuming.Outside().serving(),
        ModelServer(lambda request: Reply(msgspec.msgpack.encode({}))) as controller,
        httpx.Client(base_url=f"http://{listen}", verify=False) as client,
        Process(
            *(RAMPGATE, "router", "bot", "-n", "default", "--workers=1", f"--listen={listen}"),
            *(f"--metrics={health}", f"--controller={controller.url}"),
            *(f"--cache={folder / 'cache.json'}", f"--kubeconfig={folder / 'kubeconfig'}"),
        ),
    ):
        eventually(lambda: client.get(f"http://{health}/readyz").is_success)
        arms = {}
        for user in resuming.USERS:
            answer = client.post("/predict", json={}, headers={"x-user-id": user})
            arms[user] = answer.headers["x-rampgate-backend"]
    return arms, [msgspec.msgpack.decode(request.body) for request in controller.received]


def test_a_router_starts_from_a_released_cache_with_the_same_arms(tmp_path):
    arms, _ = serve_from_cache(tmp_path, released())
    assert arms == resuming.fixture("sqlite-canary", "expected.json")["arms"]


def test_a_router_ships_no_values_for_metrics_that_it_cannot_score(tmp_path):
    later = released()
    plan = later["state"]["run"]["plan"]
    errors, latency, *_ = plan["guardrails"]
    latency["latency"]["of"] = "lastToken"
    unknown = {"name": "load", "datadog": {"query": "a"}, "margin": "1pp"}
    plan["guardrails"] = [unknown, latency, errors]
    arms, batches = serve_from_cache(tmp_path, later)
    assert arms == resuming.fixture("sqlite-canary", "expected.json")["arms"]

    tallies = [tally for batch in batches for tally in batch["tallies"]]
    counts = {
        tuple(values[::2]) for tally in tallies for _, _, _, values, *_ in tally["increments"]
    }
    counts.discard((0, 0, 0, 0))  # A request whose answer was still waiting for the scorer.
    assert counts == {(0, 0, 0, 1)}  # The primary, the two that are unknown, and errors.
