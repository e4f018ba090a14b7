"""Model servers and users, over real sockets."""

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
from rampgate.demo.script import DemoRun, DemoScenario, FakeModel, Json, UserExchange
from rampgate.spec.base import API_VERSION
from rampgate.spec.status import Status

USERS_AT_ONCE = 40

PAUSE_SECONDS = 0.07

REPORT_SECONDS = 0.2


@contextlib.asynccontextmanager
async def model_server(model: FakeModel) -> AsyncIterator[str]:
    """Serves while the context is open, and gives the URL."""
    random = Random(model.name)

    async def handle(request: web.BaseRequest) -> web.Response:
        answer = model.answer(await request.json(), random)
        await asyncio.sleep(random.lognormvariate(0, 0.3) * model.milliseconds / 1000)
        return web.json_response(answer)

    runner = web.ServerRunner(web.Server(handle, access_log=None, handler_cancellation=True))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


class FakeUsers:
    """Users who each ask once, and the application that reports what came of it."""

    def __init__(self, scenario: DemoScenario, router: str, outcomes: str) -> None:
        self.served: Counter[str] = Counter()
        """Users by the backend that answered them."""
        self.failed = 0
        self._scenario, self._router, self._outcomes = scenario, router, outcomes
        self._random = Random(scenario.name)
        self._numbers = itertools.count()
        self._unreported: list[Json] = []

    async def run(self) -> None:
        async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as group:
            group.create_task(self._report(session))
            for _ in range(USERS_AT_ONCE):
                group.create_task(self._keep_visiting(session))

    async def _keep_visiting(self, session: aiohttp.ClientSession) -> None:
        while True:
            await asyncio.sleep(self._random.expovariate(1 / PAUSE_SECONDS))
            try:
                await self._visit(session, f"user-{next(self._numbers)}")
            except aiohttp.ClientError:
                self.failed += 1

    async def _visit(self, session: aiohttp.ClientSession, user: str) -> None:
        question = self._scenario.ask(self._random)
        url = self._router + self._scenario.path
        async with session.post(url, json=question, headers={"x-user-id": user}) as reply:
            reply.raise_for_status()
            request_id = reply.headers.get("x-rampgate-request-id", "")
            visit = UserExchange(user, request_id, question, await reply.json())
            self.served[reply.headers["x-rampgate-backend"]] += 1
        now = {"time": time.time()}
        self._unreported += [now | outcome for outcome in self._scenario.react(visit, self._random)]

    async def _report(self, session: aiohttp.ClientSession) -> None:
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            reports, self._unreported = self._unreported, []
            if reports:
                async with session.post(self._outcomes, json=reports) as reply:
                    reply.raise_for_status()


# Plays a scenario through the real router and controller, by editing a rollout's file.

POLL_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class RunningDemo:
    scenario: DemoScenario
    rampgate: Standalone
    crowd: FakeUsers
    file: Path
    urls: dict[str, str]

    @property
    def status(self) -> Status:
        return self.rampgate.source.status(self.rampgate.source.key) or Status()

    async def perform(self, act: DemoRun) -> AsyncIterator[Status]:
        """Name the act's candidate in the file, and give each status until its run has ended."""
        run = self.status.run + 1
        _write(self.file, self.scenario, self.urls, act)
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if (status := self.status).run == run:
                yield status
                if status.state and not status.state.run:
                    return


@contextlib.asynccontextmanager
async def start_demo(
    scenario: DemoScenario, admin: tuple[str, int], metrics: tuple[str, int] | None
) -> AsyncIterator[RunningDemo]:
    """Everything started, with users on stable, and ready for the first act."""
    models = [scenario.stable, *(m for a in scenario.acts for m in (a.candidate, *a.challengers))]
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rampgate-demo-")))
        urls = {m.name: await stack.enter_async_context(model_server(m)) for m in models}
        file = folder / "rollout.yaml"
        _write(file, scenario, urls, None)
        database = f"sqlite:///{folder}/rampgate.db"
        settings = StandaloneSettings(file, ("127.0.0.1", 0), admin, database, metrics=metrics)
        rampgate = await stack.enter_async_context(standalone(settings))
        outcomes = f"{rampgate.admin}/v1/rollouts/{rampgate.source.key}/outcomes"
        crowd = FakeUsers(scenario, rampgate.router, outcomes)
        users = (await stack.enter_async_context(asyncio.TaskGroup())).create_task(crowd.run())
        stack.callback(users.cancel)
        yield RunningDemo(scenario, rampgate, crowd, file, urls)


def _write(file: Path, scenario: DemoScenario, urls: dict[str, str], act: DemoRun | None) -> None:
    def backend(model: FakeModel) -> Json:
        return {"name": model.name, "url": urls[model.name]}

    rollout: Json = {"policy": scenario.name, "stable": backend(scenario.stable)}
    if act:
        rollout["candidate"] = backend(act.candidate)
        rollout["challengers"] = [backend(model) for model in act.challengers]
    specs = {"RolloutPolicy": yaml.safe_load(scenario.policy), "ModelRollout": rollout}
    documents = [
        {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": scenario.name}, "spec": spec}
        for kind, spec in specs.items()
    ]
    file.write_text(yaml.safe_dump_all(documents))
