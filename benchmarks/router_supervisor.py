"""A router's supervising process and nothing else, so that its memory and CPU can be counted."""

import asyncio
import signal
import sys

from rampgate.router.settings import RouterSettings
from rampgate.router.supervisor import Supervisor
from rampgate.spec.resources import Key
from rampgate.spec.status import Status


async def main(port: str, controller: str, status: str) -> None:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    key = Key("default", "benchmark")
    listen = ("127.0.0.1", int(port))
    supervisor = Supervisor(RouterSettings(key=key, listen=listen, controller=controller, drain=0))
    supervisor.publish(Status.model_validate_json(status))
    async with supervisor:
        await stop.wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
