"""The controller's /metrics. A rollout's name is shown only to a caller who may view it."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass

from fastapi import APIRouter, Request, Response
from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from rampgate.errors import Unreachable
from rampgate.store.database import StoreUnavailable
from rampgate.store.store import Store
from rampgate.web.dependencies import Admin, token_of, visible
from rampgate.web.telemetry import Telemetry

PING_SECONDS = 2.0

router = APIRouter()


@dataclass(frozen=True, slots=True)
class _Collected(Collector):
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


@router.get("/metrics")
async def get_metrics(request: Request, services: Admin) -> Response:
    """Totals for anyone. With a token, also the series of the rollouts that it may view."""
    loop = services.loop
    telemetry = next(e for e in loop.extensions if isinstance(e, Telemetry))
    try:
        rollouts = await visible(request) if token_of(request) or services.loopback_only else []
    except Unreachable:
        rollouts = []  # An API server that is away must not look like a controller that is down.
    families = [
        *PROCESS_COLLECTOR.collect(),
        *telemetry.totals(loop.source, await _answers(loop.store)),
        *telemetry.details({rollout.key: rollout.status for rollout in rollouts}),
    ]
    text = await asyncio.to_thread(generate_latest, _Collected(families))
    return Response(text, media_type="text/plain; version=0.0.4")


async def _answers(store: Store) -> bool:
    try:
        await asyncio.wait_for(asyncio.to_thread(store.ping), PING_SECONDS)
    except (StoreUnavailable, TimeoutError):
        return False
    return True
