"""A worker takes a failing candidate's users away by itself, and only then."""

import heapq
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from rampgate.router.trip import BUDGET, DAY, Trip
from rampgate.spec.state import BAKE_SUFFIX, CANDIDATE, CONTROL, Bake
from tests.support.processes import eventually
from tests.support.router import ERRORS, canary, units_in
from tests.support.sockets import response


def play(seed, fails, seconds=60):
    """Gives the trip, whether it ever tripped, and the requests admitted after a failure."""
    chance, trip, ending = random.Random(seed), Trip(), []
    share, takes = chance.choice([0.05, 0.5, 0.95, 1]), chance.choice([0.001, 0.1, 1])
    now, seen, ever, after = 0.0, False, False, 0
    for _ in range(6000):
        now += chance.expovariate(6000 / seconds)
        while ending and ending[0][0] <= now:
            end, began, ticket, unit, failed = heapq.heappop(ending)
            seen |= bool(ticket and failed)
            if ticket:
                trip.failed(ticket, unit, end) if failed else trip.succeeded(ticket)
            elif trip.watching and failed:
                trip.stable_failed(began, unit, end)
            elif trip.watching:
                trip.stable_succeeded(began, end)
            ever |= trip.tripped
        unit = chance.randrange(10_000) if chance.random() < 0.8 else 0
        ticket = trip.admit(unit, now) if unit / 10_000 < share else 0
        after += bool(ticket and seen and unit)
        if not ticket:
            trip.stable_began()
        heapq.heappush(ending, (now + takes, now, ticket, unit, fails(bool(ticket), unit, now)))
    return trip, ever, after


@pytest.mark.parametrize("seed", range(12))
def test_the_rule_trips_on_the_candidates_own_failure_and_on_nothing_else(seed):
    for seconds in (60, DAY):
        trip, _, after = play(
            seed, lambda ours, unit, now, s=seconds: ours and now > s / 3, seconds
        )
        assert trip.tripped
        assert after <= BUDGET
    assert not play(seed, lambda ours, unit, now: 20 < now < 40)[1]
    assert not play(seed, lambda ours, unit, now: ours and unit == 0)[1]
    assert not play(seed, lambda ours, unit, now: ours and 10 < now < 14)[0].diverting


def crowd(router, threads=1):
    users = list(islice(units_in(router.status, CANDIDATE), 150))
    with ThreadPoolExecutor(threads) as pool:
        return [answer.status for answer in pool.map(router.post, users)]


@pytest.mark.parametrize("threads", [1, 8])
def test_a_dead_candidate_loses_its_users_with_the_controller_down(router, threads):
    crowd(router, threads)
    store = router.controller.respond
    router.controller.always(response(status=503))
    router.candidate.always(response(status=500))
    failures = crowd(router, threads).count(500)
    print("requests that the dead candidate got:", failures)
    assert failures <= BUDGET + threads
    assert router.worker.stats().tripped
    router.controller.respond = store
    eventually(lambda: router.controller.endings(CANDIDATE).failed == 150)
    assert "tripped" in router.controller.batches[-1].problems[0]


@pytest.mark.parametrize(
    ("guardrail", "stable"),
    [({}, 429), ({"action": "warn"}, 200), ({"errors": {"statuses": ["5xx"]}}, 200)],
)
def test_a_shared_outage_a_warning_and_an_uncounted_status_trip_nothing(router, guardrail, stable):
    router.route(canary(50, 95), run={"stage": 1}, guardrails=[ERRORS | guardrail])
    router.candidate.always(response(status=429))
    router.stable.always(response(status=stable))
    assert set(crowd(router)) == {429}
    assert not router.worker.stats().counters.trips


def promote(router):
    state, run = router.status.state, router.status.state.run
    bake = Bake(
        id=run.id + BAKE_SUFFIX,
        plan=run.plan,
        limits=run.limits,
        measured={},
        started_at=1,
        counted_from=1,
    )
    promoted = state.replace(
        run=None, bake=bake, serving=run.candidate, earlier=(run.arms[CONTROL],)
    )
    router.publish(router.status.replace(phase="Promoted", state=promoted))


def test_in_a_bake_it_trips_to_the_previous_version_and_goes_back_if_that_fails(router):
    promote(router)
    router.candidate.always(response(status=500))
    assert crowd(router).count(500) <= BUDGET
    router.stable.always(response(status=503))
    assert crowd(router).count(503) < 50
    assert not router.worker.stats().tripped


@pytest.mark.parametrize(("status", "trips"), [(500, True), (422, True), (401, False)])
def test_a_bake_counts_requests_with_no_unit_id_unless_their_callers_are_refused(
    router, status, trips
):
    promote(router)
    router.candidate.always(response(status=status))
    failures = [router.post(None).status for _ in range(150)].count(status)
    assert router.worker.stats().tripped == trips
    assert (failures <= BUDGET) == trips
    assert router.evidence().endings(CANDIDATE).failed == (150 if trips else 0)
