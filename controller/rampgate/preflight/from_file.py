"""Runs a file's preflight cases against its backends, with no controller and no router."""

import asyncio
import time
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import httpx

from rampgate import egress
from rampgate.errors import UserError
from rampgate.evidence.batch import RawResponse
from rampgate.judge.client import JudgeClient, read_response, unknown_judge
from rampgate.preflight import cases
from rampgate.preflight.attempts import MOST_MISSES, AttemptKey, StageAttempts
from rampgate.preflight.results import CaseResult
from rampgate.responses.rewrite import rewrite
from rampgate.router.ended_exchange import headers_seen
from rampgate.router.origins import backend_context
from rampgate.router.redirects import backend_path
from rampgate.router.sources import header_value
from rampgate.scoring.cases import attempt_exchange, check_attempt
from rampgate.spec.backend import Backend
from rampgate.spec.config import read_config
from rampgate.spec.load import parse, read_resources
from rampgate.spec.policy import PolicySpec
from rampgate.spec.rollout import RolloutSpec
from rampgate.spec.stages import PreflightStage
from rampgate.spec.yaml_files import read_documents

_ARMS = ("stable", "candidate")


def run_from_file(
    file: Path,
    name: str | None,
    more_cases: Path | None,
    urls: tuple[str | None, str | None],
    secrets: Path | None,
    config: Path | None,
) -> tuple[str, list[CaseResult]]:
    """The rollout's name and each case's result."""
    name, rollout, plan = _chosen(file, name)
    stages = _stages(plan, more_cases)
    if not stages:
        raise UserError(f"{file}: the policy has no preflight stage; add one, or give --cases")
    if rollout.workload_ref and not all(urls):
        raise UserError(
            f"{file}: spec.workloadRef: only a cluster knows its revisions; give both addresses"
        )
    if rollout.candidate is None:
        raise UserError(f"{file}: spec.candidate: is needed; add the version to try")
    backends = zip(_ARMS, (rollout.stable, rollout.candidate), urls, strict=True)
    callers = [_Caller(arm, backend, url, secrets) for arm, backend, url in backends]
    judges = {name: JudgeClient(name, each) for name, each in read_config(config).judges.items()}
    for stage in stages:
        if cases.has_rubric(stage) and (problem := unknown_judge(stage.judge, judges)):
            raise UserError(f"a case has a rubric, but {problem}")
    return name, asyncio.run(_run(plan, stages, callers, judges))


def _chosen(file: Path, name: str | None) -> tuple[str, RolloutSpec, PolicySpec]:
    resources = read_resources(file)
    keys = [key for key in resources.rollouts if name in (None, key.name)]
    if len(keys) != 1:
        which = f"named {name}" if name else "resources"
        raise UserError(f"{file}: holds {len(keys)} ModelRollout {which}; give or name exactly one")
    rollout = resources.rollouts[keys[0]]
    plan = resources.policy_of(keys[0])
    if plan is None:
        raise UserError(f"{file}: spec.policy: {rollout.policy_name} is not in the file; add it")
    return keys[0].name, rollout, plan


def _stages(plan: PolicySpec, more_cases: Path | None) -> list[PreflightStage]:
    """Further cases join the first preflight stage, and take its settings."""
    stages = [stage.preflight for stage in plan.stages if stage.preflight]
    if more_cases is None:
        return stages
    listed: list[Any] = []
    for document in read_documents(more_cases):
        document = document.get("cases", document) if isinstance(document, dict) else document
        listed += document if isinstance(document, list) else [document]
    try:
        more = parse(PreflightStage, {"cases": listed})
    except UserError as error:
        raise UserError(f"{more_cases}: {error}") from None
    first = stages[0].replace(cases=stages[0].cases + more.cases) if stages else more
    return [first, *stages[1:]]


class _Caller:
    """Calls one backend as a router would."""

    def __init__(self, arm: str, backend: Backend, url: str | None, secrets: Path | None) -> None:
        if url:
            backend = parse(Backend, backend.dump() | {"service": None, "url": url}, f"--{arm}")
        if not backend.url:
            raise UserError(f"spec.{arm} is a Service; give an address for it with --{arm} URL")
        try:
            own = {name.lower(): header_value(v, secrets) for name, v in backend.headers.items()}
        except LookupError as error:
            raise UserError(f"spec.{arm}.headers: {error}") from None
        try:
            tls = backend_context(backend.tls, secrets)
        except LookupError as error:
            raise UserError(f"spec.{arm}.tls: {error}") from None
        transport = httpx.AsyncHTTPTransport(verify=tls, proxy=egress.proxy_for(backend.url))
        self.client = httpx.AsyncClient(transport=transport)
        ours = {"content-type": b"application/json", "x-rampgate-shadow": b"1"}
        self._headers = ours | {"x-rampgate-arm": arm.encode()} | own
        self._backend = backend

    async def call(self, plan: PolicySpec, path: str, body: bytes) -> RawResponse:
        backend = self._backend
        body = rewrite(body, backend, plan.protocol, path.encode()).body
        path, mark, query = path.partition("?")
        url = f"{backend.url}{backend_path(backend, path.encode()).decode()}{mark}{query}"
        headers = [(name.encode(), value) for name, value in self._headers.items()]
        try:
            async with self.client.stream(
                "POST", url, content=body, headers=headers, timeout=backend.timeout
            ) as response:
                return await read_response(response)
        except httpx.HTTPError as error:
            return RawResponse(failure=f"{backend.name} cannot be called ({type(error).__name__})")


async def _run(
    plan: PolicySpec,
    stages: list[PreflightStage],
    callers: list[_Caller],
    judges: dict[str, JudgeClient],
) -> list[CaseResult]:
    async with AsyncExitStack() as stack:
        for caller in callers:
            await stack.enter_async_context(caller.client)
        for judge in judges.values():
            stack.push_async_callback(judge.close)
        results = []
        for stage in stages:
            attempts = StageAttempts(plan, stage, {})
            await _make_attempts(attempts, plan, callers)
            results += await _judged_results(attempts, judges.get(stage.judge))
        return results


async def _make_attempts(attempts: StageAttempts, plan: PolicySpec, callers: list[_Caller]) -> None:
    """Unlike the stage, the command gives up on a case that stable will not answer."""
    stage = attempts.stage

    async def attempt(key: AttemptKey) -> None:
        case = stage.cases[key.case]
        path, body = cases.case_path(plan, stage, case), cases.case_body(plan, stage, case)
        raw = await callers[key.arm].call(plan, path, body)
        exchange = attempt_exchange(path, body, raw, headers_seen(()))
        attempts.record(key, check_attempt(plan, case, exchange), time.monotonic())

    def worth_making(now: float) -> list[AttemptKey]:
        return [key for key in attempts.due(now) if attempts[key].misses < MOST_MISSES]

    while worth_making(float("inf")):
        if keys := worth_making(time.monotonic()):
            await asyncio.gather(*map(attempt, keys))
        else:
            await asyncio.sleep(0.1)


async def _judged_results(attempts: StageAttempts, judge: JudgeClient | None) -> list[CaseResult]:
    problem = None
    for misses in range(MOST_MISSES):
        if judge and attempts.unjudged():
            await asyncio.sleep(2 * misses)
            judged, problem = await attempts.ask(judge)
            attempts.update(judged)
    results = attempts.results()
    for result in results:
        if result.finding == "pending":
            result.problem = result.problem or problem
    return results
