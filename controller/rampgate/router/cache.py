"""The last routing, on disk, so that a router can start while nothing else is up."""

import logging
import os
import tempfile
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from rampgate.spec.resources import Key
from rampgate.spec.router_status import read_router_status
from rampgate.spec.status import Status

log = logging.getLogger(__name__)


class _Cached(BaseModel, defer_build=True):
    rollout: str
    status: dict[str, Any]


def load(path: Path, key: Key) -> Status | None:
    try:
        cached = _Cached.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValidationError) as error:
        log.warning("the cached routing is unreadable", extra={"error": type(error).__name__})
        return None
    status = read_router_status(cached.status)
    return status if status.state and cached.rollout == str(key) else None


def save(path: Path, key: Key, status: Status) -> None:
    """The file is whole or absent, and only its owner may read it: it holds the hashes' keys."""
    text = _Cached(rollout=str(key), status=status.dump()).model_dump_json()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.touch(0o600)
            with draft.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        log.warning("the routing cannot be cached", extra={"error": str(error)})
        try:
            path.unlink(missing_ok=True)  # An old one might revive a candidate after a restart.
        except OSError:
            log.error("an outdated routing stays in the cache", extra={"path": str(path)})
