"""`rampgate run`: controller and router together, with a file in place of a cluster."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

from rampgate.app.admin_server import running_controller, url_of
from rampgate.control.access import SharedToken
from rampgate.control.file_source import FileSource
from rampgate.errors import UserError
from rampgate.router.settings import RouterSettings
from rampgate.router.supervisor import Supervisor
from rampgate.spec.config import Config
from rampgate.store.database import StoreUnavailable
from rampgate.store.store import Store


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
    with contextlib.closing(Store(settings.database)) as store:
        try:
            source = FileSource(settings.file, store)
        except StoreUnavailable as error:
            raise UserError(str(error)) from None
        access = SharedToken(settings.token)
        controller = running_controller(source, store, access, settings.config, settings.admin)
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
