"""Runs a scenario through the real router and controller, by editing a rollout's file.

Its models and users are made up, and talk over real sockets.
"""

import asyncio
import contextlib
import itertools
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from random import Random

import aiohttp
import yaml
from aiohttp import web

from rampgate.app.standalone import Standalone, StandaloneSettings, standalone
from rampgate.demo.scenarios import DemoRun, DemoScenario, FakeModel, Json, UserExchange
from rampgate.spec.base import API_VERSION
from rampgate.spec.status import Status

USERS_AT_ONCE = 40
PAUSE_SECONDS = 0.07
POST_OUTCOMES_SECONDS = 0.2
POLL_SECONDS = 0.1


class FakeUsers:
    """Users who each ask once, and the application that posts their outcomes."""

    def __init__(self, scenario: DemoScenario, router_url: str, outcomes_url: str) -> None:
        self.served: Counter[str] = Counter()
        """Users by the backend that answered them."""
        self.failed = 0
        self._scenario = scenario
        self._url = router_url + scenario.path
        self._outcomes_url = outcomes_url
        self._random = Random(scenario.name)
        self._numbers = itertools.count()
        self._unposted: list[Json] = []

    async def run(self) -> None:
        async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as group:
            group.create_task(self._keep_posting_outcomes(session))
            for _ in range(USERS_AT_ONCE):
                group.create_task(self._keep_asking(session))

    async def _keep_asking(self, session: aiohttp.ClientSession) -> None:
        while True:
            await asyncio.sleep(self._random.expovariate(1 / PAUSE_SECONDS))
            try:
                await self._ask(session, f"user-{next(self._numbers)}")
            except aiohttp.ClientError:
                self.failed += 1

    async def _ask(self, session: aiohttp.ClientSession, user: str) -> None:
        request = self._scenario.request(self._random)
        async with session.post(self._url, json=request, headers={"x-user-id": user}) as response:
            response.raise_for_status()
            request_id = response.headers.get("x-rampgate-request-id", "")
            exchange = UserExchange(user, request_id, request, await response.json())
            self.served[response.headers["x-rampgate-backend"]] += 1
        now = {"time": time.time()}
        self._unposted += [now | each for each in self._scenario.outcomes(exchange, self._random)]

    async def _keep_posting_outcomes(self, session: aiohttp.ClientSession) -> None:
        while True:
            await asyncio.sleep(POST_OUTCOMES_SECONDS)
            outcomes, self._unposted = self._unposted, []
            if outcomes:
                async with session.post(self._outcomes_url, json=outcomes) as response:
                    response.raise_for_status()


@dataclass(frozen=True, slots=True)
class RunningDemo:
    scenario: DemoScenario
    rampgate: Standalone
    users: FakeUsers
    file: Path
    urls: dict[str, str]

    @property
    def status(self) -> Status:
        return self.rampgate.source.status(self.rampgate.source.key) or Status()

    async def roll_out(self, run: DemoRun) -> AsyncIterator[Status]:
        """Name the run's candidate in the file, and give each status until the run has ended."""
        number = self.status.run + 1
        _write_resources(self.file, self.scenario, self.urls, run)
        while True:
            await asyncio.sleep(POLL_SECONDS)
            status = self.status
            if status.run == number:
                yield status
                if status.state and not status.state.run:
                    return


@contextlib.asynccontextmanager
async def start_demo(
    scenario: DemoScenario, admin: tuple[str, int], metrics: tuple[str, int] | None
) -> AsyncIterator[RunningDemo]:
    """Everything started, with users on stable, and ready for the first run."""
    models = [scenario.stable]
    for run in scenario.runs:
        models += [run.candidate, *run.challengers]
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rampgate-demo-")))
        urls = {m.name: await stack.enter_async_context(_model_server(m)) for m in models}
        file = folder / "rollout.yaml"
        _write_resources(file, scenario, urls, None)
        database = f"sqlite:///{folder}/rampgate.db"
        settings = StandaloneSettings(file, ("127.0.0.1", 0), admin, database, metrics=metrics)
        rampgate = await stack.enter_async_context(standalone(settings))
        outcomes = f"{rampgate.admin}/v1/rollouts/{rampgate.source.key}/outcomes"
        users = FakeUsers(scenario, rampgate.router, outcomes)
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        stack.callback(tasks.create_task(users.run()).cancel)
        yield RunningDemo(scenario, rampgate, users, file, urls)


def _write_resources(
    file: Path, scenario: DemoScenario, urls: dict[str, str], run: DemoRun | None
) -> None:
    def backend(model: FakeModel) -> Json:
        return {"name": model.name, "url": urls[model.name]}

    rollout: Json = {"policy": scenario.name, "stable": backend(scenario.stable)}
    if run:
        rollout["candidate"] = backend(run.candidate)
        rollout["challengers"] = [backend(model) for model in run.challengers]
    specs = {"RolloutPolicy": yaml.safe_load(scenario.policy), "ModelRollout": rollout}
    documents = [
        {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": scenario.name}, "spec": spec}
        for kind, spec in specs.items()
    ]
    file.write_text(yaml.safe_dump_all(documents))


@contextlib.asynccontextmanager
async def _model_server(model: FakeModel) -> AsyncIterator[str]:
    """Serves while the context is open, and gives the URL."""
    random = Random(model.name)

    async def handle(request: web.BaseRequest) -> web.Response:
        body = model.respond(await request.json(), random)
        await asyncio.sleep(random.lognormvariate(0, 0.3) * model.milliseconds / 1000)
        return web.json_response(body)

    runner = web.ServerRunner(web.Server(handle, access_log=None, handler_cancellation=True))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
