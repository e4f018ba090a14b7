"""`rampgate router`: the proxy, the watch of its rollout, and its token for evidence."""

import asyncio
import contextlib
import json
import logging
import math
import os
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

import uvloop
from msgspec.structs import replace

from rampgate import logs
from rampgate.cluster.routers.rollout_watch import RolloutWatch
from rampgate.errors import UserError
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.certificate_tokens import TokenSource
from rampgate.kube.client import Credentials, KubeClient
from rampgate.router import supervisor
from rampgate.router.settings import RouterSettings
from rampgate.signals import until_signalled
from rampgate.spec.base import digest
from rampgate.spec.resources import Key
from rampgate.spec.router_status import read_router_status
from rampgate.spec.status import Status

log = logging.getLogger(__name__)

_MOST_WORKERS = 16
_TOKEN_SECONDS = 10
_QUOTAS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
"""Where cgroups of version 2 and of version 1 state a CPU limit, as a quota and its period."""


def run_router(credentials: Credentials, settings: RouterSettings, last_file: Path | None) -> None:
    """`last_file` holds a status if the rollout was deleted and its routers had to stay."""
    logs.configure()
    last = supervisor.load_cached_status(settings.cache, settings.key) if settings.cache else None
    if last is None and last_file and (text := last_file.read_text()):
        last = read_router_status(json.loads(text))
    uvloop.run(_serve(credentials, settings, last or Status()))


async def _serve(credentials: Credentials, settings: RouterSettings, last: Status) -> None:
    async with contextlib.AsyncExitStack() as stack:
        if not settings.token_file:
            token_file = await stack.enter_async_context(_token_file(credentials))
            settings = replace(settings, token_file=token_file)
        api = await stack.enter_async_context(AsyncKubeClient(credentials))
        proxy = supervisor.Supervisor(settings)
        # The watch outlasts the proxy, so that a rollback is obeyed during a drain too.
        watch = RolloutWatch(api, settings.key, proxy.publish, last)
        stack.callback(asyncio.create_task(watch.keep_reporting(proxy.report_watch)).cancel)
        async with watch.following(), proxy:
            log.info("Routing %s on %s:%s", settings.key, *proxy.address)
            await until_signalled()


@contextlib.asynccontextmanager
async def _token_file(credentials: Credentials) -> AsyncIterator[Path]:
    """A file from which workers read the caller's token, which is renewed as it falls due."""
    tokens = TokenSource(KubeClient(credentials))

    async def renew(file: IO[bytes]) -> None:
        while True:
            try:
                token = (await asyncio.to_thread(tokens.token)).encode()
                file.truncate(os.pwrite(file.fileno(), token, 0))
            except UserError as error:
                log.warning("No token to ship evidence with: %s", error)
            await asyncio.sleep(_TOKEN_SECONDS)

    # Where /proc can reach a file with no name, not even kill -9 leaves the token behind.
    nameless = Path("/proc/self/fd").is_dir()
    with (tempfile.TemporaryFile if nameless else tempfile.NamedTemporaryFile)() as file:
        task = asyncio.create_task(renew(file))
        try:
            yield Path(f"/proc/{os.getpid()}/fd/{file.fileno()}" if nameless else file.name)
        finally:
            task.cancel()
            await asyncio.to_thread(tokens.close)


def allowed_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1, _MOST_WORKERS]
    for names in _QUOTAS:
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
            if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def default_cache(credentials: Credentials, key: Key) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "rampgate", f"routing-{digest([credentials.server, *key])}.json")
