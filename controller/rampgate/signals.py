"""Waiting to be told to stop."""

import asyncio
import signal

_ECHO = 1.0
"""Seconds in which a second signal is the same one, passed on by a parent process."""


async def until_signalled() -> None:
    """A later Ctrl-C ends the process at once, for someone who will not wait for the drain."""
    stop = asyncio.Event()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    await stop.wait()
    loop.call_later(_ECHO, signal.signal, signal.SIGINT, signal.SIG_DFL)
