"""What is written to a route, and what is left alone."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rampgate.cluster.routes.adapter import Unroutable
from rampgate.cluster.routes.gateway_api import HTTP_ROUTE
from rampgate.cluster.routes.ownership import OWNERSHIP_ANNOTATION, OwnedRules
from rampgate.cluster.routes.split import TrafficSplit, all_to
from rampgate.spec.backend import Service
from rampgate.spec.load import parse
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.state import State
from tests.support.provider_runs import version
from tests.support.routes import backend, ref, rule, weights

V1, V2 = Service(name="bot-v1"), Service(name="bot-v2")
HEADER = [{"type": "RequestHeaderModifier", "requestHeaderModifier": {"remove": ["x-debug"]}}]
AUDIT = {"type": "RequestMirror", "requestMirror": {"backendRef": ref("audit")}}


def route_of(*rules):
    metadata = {"namespace": "shop", "name": "bot", "resourceVersion": "7", "generation": 1}
    return {"metadata": metadata, "spec": {"hostnames": ["bot.test"], "rules": list(rules)}}


def canary(share):
    return TrafficSplit({V1: 1 - share, V2: share})


def owned_rules(route, promoted=False, name="bot", **named):
    v1, v2 = version("v1", "bot-v1"), version("v2", "bot-v2")
    state = State(key="k", declared="", serving=v2 if promoted else v1, earlier=(v1,) * promoted)
    traffic = {"httpRoute": {"name": "bot"} | named, "mode": "weights"}
    spec = {"policy": "p", "stable": backend("v1"), "candidate": backend("v2"), "traffic": traffic}
    return OwnedRules(HTTP_ROUTE, route, name, state, parse(RolloutSpec, spec))


def written(route, split, **options):
    untouched = copy.deepcopy(route)
    call = owned_rules(route, **options).patch(split)
    assert route == untouched
    if call is None:
        return route
    assert call.body["metadata"]["resourceVersion"] == "7"
    return {"metadata": route["metadata"] | call.body["metadata"], "spec": call.body["spec"]}


@pytest.mark.parametrize(
    ("share", "expected"),
    [(0.5, (50, 50)), (0.07, (93, 7)), (0.005, (995, 5)), (1e-9, (999_999, 1))],
)
def test_weights_are_the_roundest_that_give_the_share(share, expected):
    route = written(route_of(rule("/", ref("bot-v1"))), canary(share))
    assert tuple(weights(route).values()) == expected


@given(st.lists(st.floats(0.0001, 0.9999), max_size=4), st.booleans())
def test_after_any_shares_the_route_is_again_as_it_was(shares, mirrors):
    ours = rule("/", ref("bot-v1", 1, filters=HEADER), filters=[AUDIT], timeouts={"request": "9s"})
    before = route = route_of(rule("/docs", ref("docs")), ours | {"future": 1})
    for share in shares:
        split = TrafficSplit({V1: 1.0}, (V2, share)) if mirrors else canary(share)
        route = written(route, split)
        assert owned_rules(route).patch(split) is None
    assert written(route, all_to(V1))["spec"] == before["spec"]


def test_a_new_backend_gets_the_filters_of_the_one_whose_traffic_it_takes():
    route = written(route_of(rule("/", ref("bot-v1", filters=HEADER))), all_to(V2))
    assert route["spec"]["rules"][0]["backendRefs"] == [ref("bot-v2", 1, filters=HEADER)]


def test_a_backend_with_filters_of_its_own_keeps_them_for_a_rollback():
    before = route_of(rule("/", ref("bot-v1", 1, filters=HEADER), ref("bot-v2", 0)))
    promoted = written(before, all_to(V2))
    assert weights(promoted) == {"bot-v1": 0, "bot-v2": 1}
    assert written(promoted, all_to(V1), promoted=True)["spec"] == before["spec"]


def test_a_route_that_already_does_it_keeps_its_own_weights():
    before = route_of(rule("/", ref("bot-v1", 100), ref("bot-v2", 0)))
    assert written(before, all_to(V1))["spec"] == before["spec"]


def test_other_backends_of_the_rule_keep_their_weight_and_their_share():
    elsewhere = ref("bot-v2", 50, namespace="other")
    route = written(route_of(rule("/", ref("bot-v1", 900), ref("old", 50), elsewhere)), canary(0.1))
    refs = [ref("bot-v1", 810), ref("old", 50), elsewhere, ref("bot-v2", 90)]
    assert route["spec"]["rules"][0]["backendRefs"] == refs


def test_a_share_that_such_a_rule_cannot_express_is_refused():
    with pytest.raises(Unroutable, match="multiply the weights"):
        written(route_of(rule("/", ref("bot-v1", 9), ref("old", 1))), canary(0.01))


def test_a_rule_that_leads_to_the_candidate_is_never_taken_even_after_promotion():
    preview = rule("/preview", ref("bot-v2"))
    route = written(route_of(preview, rule("/", ref("bot-v1"))), all_to(V2))
    route["spec"]["rules"].reverse()
    route = written(route, all_to(V1), promoted=True)
    assert (weights(route), route["spec"]["rules"][1]) == ({"bot-v1": 1}, preview)


def test_a_claimed_rule_is_still_ours_after_its_match_is_edited():
    route = written(route_of(rule("/a", ref("bot-v1")), rule("/b", ref("bot-v1"))), all_to(V2))
    route["spec"]["rules"][1] = rule("/c", ref("bot-v2"))
    route = written(route, all_to(V1), promoted=True)
    assert [weights(route, index) for index in (0, 1)] == [{"bot-v1": 1}] * 2


def test_a_route_whose_annotation_is_damaged_is_claimed_again():
    route = route_of(rule("/", ref("bot-v2")))
    route["metadata"]["annotations"] = {OWNERSHIP_ANNOTATION: "{"}
    assert weights(written(route, all_to(V1), promoted=True)) == {"bot-v1": 1}


def test_a_named_rule_is_the_only_one_that_changes():
    pinned = rule("/v1", ref("bot-v1"))
    route = written(route_of(pinned, rule("/", ref("bot-v1"))), all_to(V2), rule=1)
    assert (route["spec"]["rules"][0], weights(route, 1)) == (pinned, {"bot-v2": 1})


@pytest.mark.parametrize("named", [{}, {"rule": 0}, {"rule": 5}])
def test_a_route_that_does_not_lead_to_the_model_is_refused(named):
    with pytest.raises(Unroutable, match="leads to the Service bot-v1 on port 80"):
        written(route_of(rule("/", ref("bot-v1", port=8000))), all_to(V1), **named)


def test_two_rollouts_do_not_fight_over_one_rule():
    route = written(route_of(rule("/", ref("bot-v1"))), canary(0.5))
    with pytest.raises(Unroutable, match="the rollout bot manages"):
        written(route, all_to(V1), name="twin")
