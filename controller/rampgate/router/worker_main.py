"""A worker process. It inherits the listening socket, and a channel to its pool."""

import asyncio
import gc
import pickle
import resource
import signal
import socket
import sys
from contextlib import suppress

import uvloop

from rampgate import logs
from rampgate.router.ipc import frame, read_frame
from rampgate.router.settings import RouterSettings, WorkerCommand
from rampgate.router.worker import Worker
from rampgate.spec.status import Status

_ORPHAN_DRAIN = 5.0
_REPORT_INTERVAL = 0.25


async def _work(listener: socket.socket, channel: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=channel)
    if not (greeting := await read_frame(reader)):
        return
    settings, status = pickle.loads(greeting)
    worker = Worker(settings)
    if status:
        worker.publish(status)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.stop, settings.drain)
    # What start-up made is never garbage, and requests make few cycles.
    gc.freeze()
    gc.set_threshold(20_000)
    async with asyncio.TaskGroup() as tasks:
        obeying = tasks.create_task(_obey(reader, writer, worker, settings))
        reporting = tasks.create_task(_keep_reporting(writer, worker))
        await worker.serve(listener)
        obeying.cancel()
        reporting.cancel()


async def _obey(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, worker: Worker, to: RouterSettings
) -> None:
    while message := await read_frame(reader):
        match pickle.loads(message):
            case Status() as status:
                worker.publish(status)
                _report(writer, worker)
            case WorkerCommand.LEAVE:
                worker.leave()
            case WorkerCommand.STOP:
                worker.stop(to.drain)
    # The pool was killed. Its successor needs the port, and nobody could tell this worker of a
    # rollback.
    worker.stop(min(to.drain, _ORPHAN_DRAIN))


async def _keep_reporting(writer: asyncio.StreamWriter, worker: Worker) -> None:
    while True:
        _report(writer, worker)
        await asyncio.sleep(_REPORT_INTERVAL)


def _report(writer: asyncio.StreamWriter, worker: Worker) -> None:
    if not (writer.is_closing() or writer.transport.get_write_buffer_size()):
        writer.write(frame(pickle.dumps(worker.stats())))


def main(listener: int, channel: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the pool too, which drains.
    logs.configure()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most if most > 0 else 10_240, most))
    sockets = socket.socket(fileno=listener), socket.socket(fileno=channel)
    for inherited in sockets:
        inherited.set_inheritable(False)
    uvloop.run(_work(*sockets))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
