"""A run that release 0.1.0 stored goes on as it would have under that release."""

import contextlib
from unittest.mock import ANY

import pytest

from rampgate.spec.resources import Key
from rampgate.store.store import Store
from tests.released import resuming
from tests.released.release import assert_released_router_accepts
from tests.support.postgres import Postgres
from tests.support.processes import eventually

KEY = Key("default", "bot")


@pytest.fixture(params=["sqlite-shadow", "sqlite-canary", "postgres-canary"])
def name(request):
    return request.param


@pytest.fixture
def database(name, tmp_path):
    with Postgres() if name.startswith("postgres") else contextlib.nullcontext() as postgres:
        yield resuming.restore(name, tmp_path, postgres)


def test_the_run_goes_on_with_its_plan_arms_and_sums_and_takes_released_batches(
    name, database, tmp_path
):
    expected = resuming.fixture(name, "expected.json")
    with contextlib.closing(Store(database)) as store:
        looks = store.looks.series(KEY, store.statuses.load(KEY).state.run.id)
    shown = [[look.time, look.stage, [m.control.units for m in look.metrics]] for look in looks]
    assert shown == expected.pop("looks")
    for step in ("sums", "sums with the batches"):
        # The release's interval left out the noise of the control's percentile.
        latency = expected[step]["metrics"]["latency"]
        if "interval" in latency:
            latency["interval"] = ANY

    moment = resuming.fixture(name, "inputs.json")["dumpedAt"] + resuming.RESUMED_AFTER
    with (
        resuming.Outside().serving() as outside,
        resuming.rampgate_run(tmp_path, database, moment) as up,
    ):
        for step, read in resuming.steps(name, up, outside):
            _await_equal(step, read, expected.pop(step))
    assert not expected


@pytest.mark.parametrize("name", ["sqlite-canary"])
def test_none_of_what_the_release_stored_is_accounted_for(name, database):
    with contextlib.closing(Store(database)) as store:
        run = store.statuses.load(KEY).state.run
        moment = resuming.fixture(name, "inputs.json")["dumpedAt"]
        coverage = store.evidence.gather(KEY, run, moment).coverage
    assert coverage.unaccounted == coverage.matched > 0


@pytest.mark.parametrize("name", ["sqlite-shadow", "sqlite-canary"])
def test_a_released_router_accepts_a_stored_status_as_this_code_writes_it(database):
    with contextlib.closing(Store(database)) as store:
        status = store.statuses.load(KEY)
    [revision] = assert_released_router_accepts(status)
    assert revision

    later = status.dump()
    later["state"]["serving"]["backend"]["newField"] = True
    with pytest.raises(AssertionError, match=r"state\.serving\.backend\.newField"):
        assert_released_router_accepts(later)


def _near(value):
    """Allows for the rounding of a figure's last digit."""
    if isinstance(value, dict):
        return {key: _near(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_near(item) for item in value]
    return pytest.approx(value, abs=2e-8) if isinstance(value, float) else value


def _await_equal(step, read, expected):
    def equal():
        assert read() == _near(expected), step
        return True

    eventually(equal, timeout=30, interval=0.2)
