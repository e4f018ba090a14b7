"""A router's wrong clock changes no count."""

import asyncio
import contextlib
import hashlib
import socket
import time

import httpx
import pytest

from rampgate import clock
from rampgate.app.admin_server import running_controller
from rampgate.control.access import SharedToken
from rampgate.control.file_source import FileSource
from rampgate.router.settings import RouterSettings
from rampgate.router.worker import Worker
from rampgate.routing import CANARY, stage_cohort
from rampgate.spec.config import Config
from rampgate.spec.state import CANDIDATE
from rampgate.spec.status import Commands, PreviewCommand
from tests.support.models import ModelServer
from tests.support.processes import eventually
from tests.support.standalone import resources

SALES = {"name": "sales", "outcome": {"event": "sale", "window": "5s"}, "better": "higher"}
HALF = {"canary": {"percent": 50, "duration": "1h"}}


class Pair:
    """A controller, and a router whose clock is off."""

    def __init__(self, source, store, admin, router):
        self.source, self._store, self._router = source, store, router
        self._outcomes = f"{admin}/v1/rollouts/{source.key}/outcomes"

    def ask(self, user, headers=None):
        headers = {"x-user-id": str(user)} | (headers or {})
        answer = httpx.post(self._router, json={}, headers=headers, verify=False)
        return answer.headers["x-rampgate-backend"]

    def sell(self, user):
        sale = {"unit": user, "event": "sale"}
        httpx.post(self._outcomes, json=sale, verify=False).raise_for_status()

    @property
    def state(self):
        return self.source.status(self.source.key).state

    def evidence(self, later=0):
        return self._store.evidence.gather(self.source.key, self.state.run, time.time() + later)


@pytest.fixture(params=[-600, 600], ids=["behind", "ahead"])
def skewed(request, store, tmp_path, monkeypatch):
    monkeypatch.setattr(clock, "time", lambda: time.time() + request.param)

    @contextlib.asynccontextmanager
    async def start(*stages):
        policy = {"unit": {"header": "x-user-id"}, "stages": stages, "interval": "200ms"}
        policy["primary"] = SALES | {"effect": "5pp"}
        with ModelServer() as model, socket.create_server(("127.0.0.1", 0)) as listener:
            stable, candidate = ({"name": v, "url": f"{model.url}/{v}"} for v in ("v1", "v2"))
            file = tmp_path / "rollout.yaml"
            file.write_text(resources(policy, {"stable": stable, "candidate": candidate}))
            source, address = FileSource(file, store), listener.getsockname()
            async with running_controller(
                source, store, SharedToken(None), Config(), (address[0], 0)
            ) as admin:
                worker = Worker(RouterSettings(key=source.key, listen=address, controller=admin))
                source.follow(worker.publish)
                served = asyncio.create_task(worker.serve(listener))
                pair = Pair(source, store, admin, f"http://127.0.0.1:{address[1]}")
                try:
                    await until(lambda: pair.state.run.entered_at and worker.stats().delivered_at)
                    yield pair
                finally:
                    worker.stop(0)
                    await served

    return start


async def until(condition):
    return await asyncio.to_thread(eventually, condition, 20)


async def test_outcomes_fall_in_their_windows_and_guardrails_windows_keep_time(skewed):
    def serve_and_sell(user):
        model = pair.ask(user)
        pair.sell(user)
        return model

    async with skewed(HALF) as pair:
        models = await asyncio.to_thread(list, map(serve_and_sell, range(30)))
        await until(lambda: pair.evidence().coverage.matched == 30)
        await until(lambda: pair.evidence().cohorts[CANARY].metrics[1].arm(CANDIDATE).n)
        canary = pair.evidence(later=60).cohorts[CANARY]
        assert canary.metrics[0].arm(CANDIDATE).total == pytest.approx(models.count("v2"))
        assert canary.metrics[1].minute == pytest.approx(time.time() / 60, abs=2)


@pytest.mark.parametrize(("warmup", "counted"), [("0s", 1), ("5m", 0)])
async def test_a_warm_up_lasts_its_own_time(skewed, warmup, counted):
    async with skewed({"shadow": {"percent": 100, "warmup": warmup, "duration": "1h"}}) as pair:
        await asyncio.to_thread(pair.ask, "ann")
    sums = pair.evidence().cohorts.get(stage_cohort(0))
    assert (sums.requests.get(CANDIDATE, 0) if sums else 0) == counted


@pytest.mark.parametrize(("left", "model"), [(300, "v2"), (-300, "v1")])
async def test_a_preview_expires_on_time(skewed, left, model):
    invite = PreviewCommand(digest=hashlib.sha256(b"pass").hexdigest(), expires=time.time() + left)
    async with skewed({"shadow": {"duration": "1h"}}) as pair:
        await pair.source.command(pair.source.key, Commands(preview=invite))
        await until(lambda: pair.state.previews)
        assert await asyncio.to_thread(pair.ask, "ann", {"x-rampgate-preview": "pass"}) == model


def test_a_reading_that_was_slow_to_come_leaves_a_right_clock_alone():
    kept = clock.Clock()
    kept.compare(time.time() - 20, asked=kept.steady() - 30)
    assert kept.correction == 0
    kept.compare(time.time() - 40, asked=kept.steady() - 30)
    assert kept() == pytest.approx(time.time() - 40, abs=5)
