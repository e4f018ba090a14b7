"""`rampgate run`: controller and router together, with a file in place of a cluster."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

from sqlalchemy import URL

from rampgate.app.admin_server import running_controller, url_of
from rampgate.control.access import SharedToken
from rampgate.control.file_source import FileSource
from rampgate.router.settings import RouterSettings
from rampgate.router.supervisor import Supervisor
from rampgate.spec.config import Config
from rampgate.store.engines import address_of
from rampgate.store.status_files import StatusFiles
from rampgate.store.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class StandaloneSettings:
    file: Path
    listen: tuple[str, int]
    admin: tuple[str, int]
    database: str = field(repr=False)
    config: Config = field(default_factory=Config)
    metrics: tuple[str, int] | None = None
    workers: int = 1
    token: str | None = field(default=None, repr=False)
    secrets: Path | None = None


@dataclass(frozen=True, slots=True)
class Standalone:
    source: FileSource
    router: str
    admin: str


@contextlib.asynccontextmanager
async def standalone(settings: StandaloneSettings) -> AsyncIterator[Standalone]:
    with contextlib.ExitStack() as resources:
        store = resources.enter_context(contextlib.closing(Store(_database_url(settings))))
        resources.enter_context(StatusFiles(settings.file, store.database.file).locked())
        source = FileSource(settings.file, store)
        access = SharedToken(settings.token)
        controller = running_controller(
            source, store, access, settings.config, settings.admin, source.faults
        )
        async with controller as admin:
            router_settings = RouterSettings(
                key=source.key,
                listen=settings.listen,
                controller=admin,
                metrics=settings.metrics,
                token=settings.token,
                workers=settings.workers,
                secrets=settings.secrets,
            )
            router = Supervisor(router_settings)
            source.follow(router.publish)
            async with router:
                yield Standalone(source, url_of(router.address), admin)


def _database_url(settings: StandaloneSettings) -> str:
    """From another directory, a relative path that leads to nothing means the last start's file."""
    path = address_of(settings.database)
    if isinstance(path, Path) and not path.is_absolute() and not os.path.exists(path):
        for saved in StatusFiles(settings.file, None).load():
            last = saved.database
            if last and last.parts[-len(path.parts) :] == path.parts and os.path.exists(last):
                log.info("Going on with the database %s", last)
                return URL.create("sqlite", database=str(last)).render_as_string()
    return settings.database
