"""`rampgate router`: the parts, put together."""

import contextlib
import json
import logging
import math
import os
from pathlib import Path

import uvloop
from msgspec.structs import replace

from rampgate import logs
from rampgate.cluster.routers.rollout_watch import RolloutWatch, own_token
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.client import Credentials
from rampgate.router import supervisor
from rampgate.router.settings import RouterSettings
from rampgate.router.supervisor import Supervisor
from rampgate.signals import until_signalled
from rampgate.spec.base import digest
from rampgate.spec.resources import Key
from rampgate.spec.router_status import read_router_status
from rampgate.spec.status import Status

log = logging.getLogger(__name__)

_MOST_WORKERS = 16
_QUOTAS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
"""Where cgroups of version 2 and of version 1 state a CPU limit, as a quota and its period."""


def allowed_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1, _MOST_WORKERS]
    for names in _QUOTAS:
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            limits += [math.ceil(quota / period)] if quota > 0 else []
    return min(limits)


def default_cache(credentials: Credentials, key: Key) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "rampgate", f"routing-{digest([credentials.server, *key])}.json")


def run_router(credentials: Credentials, settings: RouterSettings, parting: Path | None) -> None:
    """`parting` holds a status if the rollout was deleted and its routers had to stay."""
    logs.configure()
    last = supervisor.load_cached_status(settings.cache, settings.key) if settings.cache else None
    if last is None and parting and (text := parting.read_text()):
        last = read_router_status(json.loads(text))
    uvloop.run(_serve(credentials, settings, last or Status()))


async def _serve(credentials: Credentials, settings: RouterSettings, last: Status) -> None:
    async with contextlib.AsyncExitStack() as stack:
        if not settings.token_file:
            token_file = await stack.enter_async_context(own_token(credentials))
            settings = replace(settings, token_file=token_file)
        pool, api = (
            Supervisor(settings),
            await stack.enter_async_context(AsyncKubeClient(credentials)),
        )
        # The watch outlasts the pool, so that a rollback is obeyed during a drain too.
        async with RolloutWatch(api, settings.key, pool.publish, last).following(), pool:
            log.info("Routing %s on %s:%s", settings.key, *pool.address)
            await until_signalled()
