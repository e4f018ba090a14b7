"""The asyncio client, for the controller and the routers."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self

import aiohttp
from kubernetes.aio.client import Configuration
from kubernetes.aio.client.rest import RESTClientObject

from rampgate.errors import Unreachable
from rampgate.kube.calls import ApiCall, Object, failure
from rampgate.kube.client import Credentials

_SHARED_SETTINGS = ("ssl_ca_cert", "cert_file", "key_file", "verify_ssl", "tls_server_name")


class AsyncKubeClient:
    """Every method raises Refused or Unreachable."""

    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials
        configuration = Configuration()
        for name in _SHARED_SETTINGS:
            setattr(configuration, name, getattr(credentials.configuration, name))
        if not credentials.configuration._proxy_from_env:  # aiohttp reads the environment itself.
            configuration.proxy = credentials.configuration.proxy
        configuration.disable_strict_ssl_verification = True  # Many cluster CAs predate it.
        self._client = RESTClientObject(configuration)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()

    async def send(self, call: ApiCall, timeout: float = 10) -> Object:
        async with self._response(call, timeout) as response:
            return call.answer(response.status, await response.read())

    async def stream(self, call: ApiCall, timeout: float) -> AsyncIterator[Object]:
        """A watch's events. The timeout covers all of it, since a dead link sends no sign."""
        async with self._response(call, timeout) as response:
            if response.status != 200:
                raise failure(response.status, await response.read())
            async for line in response.content:
                yield json.loads(line)

    @asynccontextmanager
    async def _response(self, call: ApiCall, timeout: float) -> AsyncIterator[Any]:
        server = self.credentials.server
        try:
            headers = self.credentials.headers() | {"Content-Type": call.content_type}
            answer = await self._client.request(
                call.method, server + call.path, headers, call.body, _request_timeout=timeout
            )
            async with answer.response as response:
                yield response
        except (aiohttp.ClientError, OSError, ValueError) as error:
            cause = str(error) or "no answer in time"
            raise Unreachable(f"cannot reach the Kubernetes API at {server}: {cause}") from None
