"""What `controller` and `run` share: the loop with its extensions, behind the admin address."""

import asyncio
import contextlib
import gc
import socket
import sys
from collections.abc import AsyncIterator, Callable, Iterator

import uvicorn

from rampgate.control.access import Authorizer, SharedToken
from rampgate.control.extension import Extension
from rampgate.control.loop import ControlLoop
from rampgate.control.reconcile import RolloutSource
from rampgate.errors import UserError
from rampgate.judge.extension import JudgeExtension, judge_clients
from rampgate.listeners import listen
from rampgate.notify.extension import NotifyExtension
from rampgate.preflight.extension import PreflightExtension
from rampgate.providers.poller import ProviderPoller
from rampgate.spec.config import Config
from rampgate.store.store import Store
from rampgate.web.app import create_app
from rampgate.web.dependencies import AdminContext, is_loopback
from rampgate.web.telemetry import Telemetry

SWITCH_SECONDS = 0.0005
"""Beside a busy thread, a look waits this long for the interpreter after each of its hundreds of
calls to the database or a socket. Python's default is ten times longer."""


@contextlib.asynccontextmanager
async def running_controller(
    source: RolloutSource,
    store: Store,
    authorizer: Authorizer,
    config: Config,
    admin: tuple[str, int],
    faults: Callable[[], list[str]] = list,
) -> AsyncIterator[str]:
    """Decide and answer while the context is open. It gives the admin URL."""
    tokenless = isinstance(authorizer, SharedToken) and not authorizer.token
    if tokenless and not is_loopback(admin[0]):
        raise UserError(f"--admin {admin[0]} is open to other machines; set RAMPGATE_TOKEN")
    sys.setswitchinterval(SWITCH_SECONDS)
    loop = ControlLoop(source, store, extensions_for(config, store), store.clock)
    app = create_app(AdminContext(loop, authorizer, tokenless, faults))
    gc.freeze()  # Or each full collection would stop every thread to walk the imported modules.
    with listen(admin) as listener:
        async with loop.running(), serving_asgi(app, listener) as url:
            yield url


def extensions_for(config: Config, store: Store) -> list[Extension]:
    """The features that join the loop."""
    clock = store.clock
    judges = judge_clients(config.judges, store, clock)
    notify = NotifyExtension(config.notifiers, store, config.dashboard_url, clock)
    return [
        JudgeExtension(judges, store, clock),
        PreflightExtension(judges, store),
        ProviderPoller(config, store, clock),
        notify,
        Telemetry(notify),
    ]


class _UvicornServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the caller's, whose routers must drain before this address closes."""
        yield


@contextlib.asynccontextmanager
async def serving_asgi(app: object, listener: socket.socket) -> AsyncIterator[str]:
    """Serve an ASGI application while the context is open. It gives the URL."""
    settings = uvicorn.Config(
        app,  # type: ignore[arg-type]
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=5,
    )
    server = _UvicornServer(settings)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield url_of(listener.getsockname())
    finally:
        server.should_exit = True
        await task


def url_of(address: tuple[str, int]) -> str:
    """How this machine reaches a socket of its own."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address[0], address[0])
    return f"http://[{host}]:{address[1]}" if ":" in host else f"http://{host}:{address[1]}"
