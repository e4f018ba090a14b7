"""How many requests a dead candidate gets, in each way of being dead, with the controller down."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import cycle, islice

import pytest

from rampgate.router.trip import BUDGET, Trip
from rampgate.spec.state import CANDIDATE
from tests.support.processes import eventually
from tests.support.router import units_in
from tests.support.sockets import STREAM, chunk, connect, post, response

EVENT = chunk(b'data: {"choices": [{"index": 0, "delta": {"content": "a"}}]}\n\n')
STOP = chunk(b'data: {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}\n\n')
WHOLE = STREAM + EVENT + STOP + chunk(b"data: [DONE]\n\n") + chunk(b"")
BROKEN = STREAM + EVENT + chunk(b'data: {"error": {"message": "lost"}}\n\n') + chunk(b"")


@pytest.fixture
def after_first_failure(router, monkeypatch):
    """Counts the requests that reach the candidate once the worker has seen it fail."""
    before, failed = [], Trip.failed

    def noting(*arguments):
        before.append(len(router.candidate.requests))
        failed(*arguments)

    monkeypatch.setattr(Trip, "failed", noting)
    store = router.controller.respond
    router.controller.always(response(status=503))
    yield lambda: len(router.candidate.requests) - before[0]
    router.controller.respond = store


def users(router, count):
    return cycle(islice(units_in(router.status, CANDIDATE), count))


def ask(router, units, count, threads=1):
    """A client gives up on a request that the candidate has and does not answer."""

    def one(unit):
        # The budget holds while the scorer gets some CPU, which a busy machine may not give it.
        eventually(lambda: router.worker.stats().scoring_delay < 0.005, interval=0.002)
        with closing(connect(router.address)) as client, suppress(TimeoutError):
            client.send(post(unit, path="/v1/chat/completions"))
            client.socket.settimeout(router.patience)
            client.read()

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(one, islice(units, count)))


def until_tripped(router, units, threads):
    eventually(lambda: ask(router, units, 40, threads) or router.worker.stats().tripped, 30)
    ask(router, units, 40, threads)


@pytest.mark.parametrize(("units", "threads"), [(500, 1), (500, 8), (3, 4)])
def test_a_candidate_that_hangs(router, after_first_failure, units, threads):
    router.patience = 0.3
    router.candidate.hang()
    until_tripped(router, users(router, units), threads)
    assert after_first_failure() <= BUDGET


@pytest.mark.parametrize("protocol", ["json", "openai"])
@pytest.mark.parametrize(("units", "threads"), [(500, 1), (500, 8), (3, 4)])
def test_streams_that_end_in_an_error(router, after_first_failure, protocol, units, threads):
    router.patience = 30
    router.route(protocol=protocol)
    router.stable.always(WHOLE)
    router.candidate.always(WHOLE)
    units = users(router, units)
    ask(router, units, 10)
    eventually(lambda: not router.worker.stats().scoring_delay)
    router.candidate.always(BROKEN)
    until_tripped(router, units, threads)
    assert after_first_failure() <= BUDGET


@pytest.mark.parametrize(("units", "status"), [(2, 500), (3, 500), (4, 500), (3, 404)])
def test_a_few_large_accounts(router, after_first_failure, units, status):
    router.patience = 30
    router.candidate.always(response(status=status))
    until_tripped(router, users(router, units), 1)
    assert after_first_failure() <= BUDGET


@pytest.mark.parametrize(
    ("units", "candidate", "stable"), [(1, 500, 200), (2, 404, 200), (2, 500, 500), (4, 500, 500)]
)
def test_one_script_two_bad_clients_and_a_shared_outage_trip_nothing(
    router, units, candidate, stable
):
    router.patience = 30
    router.candidate.always(response(status=candidate))
    router.stable.always(response(status=stable))
    ask(router, users(router, units), 150)
    assert not router.worker.stats().counters.trips
    assert len(router.candidate.requests) > 75


@pytest.mark.parametrize("units", [2, 3, 4])
@pytest.mark.parametrize("seed", range(5))
def test_a_few_units_trip_nothing_on_shared_trouble_or_beside_a_script(units, seed):
    chance = random.Random(seed)

    def trips(weights, fails):
        trip = Trip()
        for now, unit in enumerate(chance.choices(range(units), weights, k=5000)):
            ticket, failed = trip.admit(unit, now), fails(unit, now)
            if ticket and failed:
                trip.failed(ticket, unit, now)
            elif ticket:
                trip.succeeded(ticket)
            else:
                trip.stable_began()
                if failed and weights is None:
                    trip.stable_failed(now, unit, now)
                else:
                    trip.stable_succeeded(now, now)
            if trip.tripped:
                return True
        return False

    for rate in (0.8, 1):
        assert not trips(None, lambda unit, now, r=rate: now % 500 > 250 and chance.random() < r)
    script = [50] + [1] * (units - 1)
    assert not trips(script, lambda unit, now: unit == 0 or chance.random() < 0.1)
    assert trips([1] * units, lambda unit, now: now > 100)
