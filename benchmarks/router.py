"""The router's CPU, added latency and memory, beside Traefik's and nginx's in the same run.

    python -m benchmarks.router [--rounds 5] [--seconds 3] [ROW ...]

The proxies take turns within each round, and figures are medians over the rounds. It needs Linux,
wrk and nginx. Requests come from 100,000 users, and no two heads in a row are alike.
"""

import argparse
import asyncio
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import uvloop

from benchmarks.router_proxies import Job, Running, nginx, nginx_with, rampgate, serving, traefik
from tests.support.processes import eventually, free_port
from tests.support.sockets import post

PROXIES = (rampgate, traefik, nginx)
STREAMS = 5000
SCRIPT = """
local body = '{"x":"' .. string.rep("x", %d - 8) .. '"}'
local rest = "\\r\\nContent-Length: " .. #body .. "\\r\\n\\r\\n" .. body
request = function()
  return "POST /%d HTTP/1.1\\r\\nHost: model\\r\\nUser-Agent: wrk\\r\\nAccept: */*\\r\\n"
    .. "Content-Type: application/json\\r\\nx-user-id: user-" .. math.random(100000) .. rest
end
done = function(summary, latency)
  local e = summary.errors
  print("result", summary.requests, e.connect + e.read + e.write + e.status,
    latency:percentile(50), latency:percentile(99))
end
"""
PACED = "delay = function() return 60 end"
"""About 500 requests a second. At full speed the router would shed copies of large requests, since
it gives mirrored answers only a part of its time."""


class Bench:
    def __init__(self, folder: Path, rounds: int, seconds: int, stack: ExitStack):
        self.folder, self.rounds, self.seconds = folder, rounds, seconds
        self.fast, self.other, self.slow = free_port(), free_port(), free_port()
        for size in (1024, 65536):
            (folder / str(size)).write_text('{"y":"' + "y" * (size - 8) + '"}')
            (folder / f"{size}.lua").write_text(SCRIPT % (size, size))
            (folder / f"{size}-paced.lua").write_text(SCRIPT % (size, size) + PACED)
        backends = f"""server {{
            listen 127.0.0.1:{self.fast} backlog=4096; listen 127.0.0.1:{self.other} backlog=4096;
            root {folder}; error_page 405 =200 $uri; open_file_cache max=9; etag off;
            default_type application/json; add_header x-request-id $request_id;
            # This makes nginx read a request's body before it answers, as a model would.
            location / {{ mirror /void; }} location = /void {{ return 204; }}
            client_body_buffer_size 128k;
        }}"""
        stack.enter_context(nginx_with(backends, self.fast, folder))
        models = (sys.executable, "-m", "benchmarks.router_models", self.slow)
        stack.enter_context(serving(self.slow, *models))

    @contextmanager
    def proxies(self, job: Job, kinds=PROXIES):
        with ExitStack() as stack:
            running = {kind.__name__: stack.enter_context(kind(job, self.folder)) for kind in kinds}
            time.sleep(1)  # Traefik listens before it has read its routes.
            yield running

    def medians(self, running: dict, measure) -> dict:
        """The first round warms up, and is left out."""
        rounds = [{n: measure(p) for n, p in running.items()} for _ in range(self.rounds + 1)][1:]
        columns = {name: zip(*(row[name] for row in rounds), strict=True) for name in running}
        return {name: [statistics.median(column) for column in columns[name]] for name in running}

    def wrk(
        self, port: int, size: int, connections: int, slack: float = 0, paced: bool = False
    ) -> tuple[int, float, float]:
        """The requests made, and their p50 and p99 in microseconds."""
        command = ["wrk", "-t1", f"-c{connections}", f"-d{self.seconds}s"]
        script = f"{size}-paced.lua" if paced else f"{size}.lua"
        command += ["-s", self.folder / script, f"http://127.0.0.1:{port}"]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        requests, errors, p50, p99 = map(int, re.search("result(.*)", output)[1].split())
        assert requests and errors <= slack * requests, output
        return requests, p50, p99

    def requests(self, size: int, mirror: bool) -> None:
        def cost(proxy: Running):
            before = proxy.cpu()
            # Under load Traefik breaks a few connections that carry large bodies. We may not.
            slack = 0 if proxy.controller else 0.05
            made = self.wrk(proxy.port, size, 32, slack, paced=mirror and size > 1024)[0]
            time.sleep(0.3)  # The last mirrored calls, and the last batch of evidence.
            proxy.made += made
            return [(proxy.cpu() - before) / made * 1e6]

        with self.proxies(Job(self.fast, self.other, mirror)) as running:
            costs = self.medians(running, cost)
            ours = running["rampgate"]
            expected = ours.made * (2 if mirror else 1)
            eventually(lambda: ours.controller.requests_by_arm().total() >= expected, timeout=10)
        show(f"CPU per {size // 1024} KB request, {'mirrored' if mirror else 'split'}", "µs", costs)

    def events(self, protocol: str) -> None:
        streams, events = 200, 50 * self.seconds

        def cost(proxy: Running):
            before = proxy.cpu()
            uvloop.run(read_streams(proxy, streams, f"0,{events},0.02"))
            if proxy.controller:
                proxy.made += streams
                eventually(lambda: sum(proxy.controller.values(a)[0] for a in (0, 1)) == proxy.made)
            return [(proxy.cpu() - before) / (streams * events) * 1e6]

        with self.proxies(Job(self.slow, self.slow, protocol=protocol)) as running:
            show(f"CPU per streamed event, protocol {protocol}", "µs", self.medians(running, cost))

    def latency(self) -> None:
        jobs = {
            "split": Job(self.fast, self.other),
            "mirrored": Job(self.fast, self.other, mirror=True),
            "shadow hung": Job(self.fast, self.slow, mirror=True),
        }

        def added(proxy: Running):
            through, direct = self.wrk(proxy.port, 1024, 1), self.wrk(self.fast, 1024, 1)
            return [through[1] - direct[1], through[2] - direct[2]]

        for name, job in jobs.items():
            # The hung shadow's rows are read against our own mirrored ones, so need no peer.
            with self.proxies(
                job, PROXIES[:1] if job.candidate == self.slow else PROXIES
            ) as running:
                figures = self.medians(running, added)
            for index, percentile in enumerate(("p50", "p99")):
                row = {proxy: values[index:] for proxy, values in figures.items()}
                show(f"Added latency at one connection, {name}, {percentile}", "µs", row)

    def memory(self) -> None:
        """Each stream is 200 events in, and Rampgate is keeping it for scoring."""
        figures = {}
        for kind in PROXIES:
            with self.proxies(Job(self.slow, self.slow, protocol="openai"), [kind]) as running:
                [(name, proxy)] = running.items()
                figures[name] = [uvloop.run(read_streams(proxy, STREAMS, "200,99,2", proxy.memory))]
        show(f"Memory with {STREAMS:,} open streams", "MB", figures)


async def read_streams(proxy: Running, count: int, shape: str, while_open=None):
    """Read streams to their end, or else only until all are open and `while_open` is called."""

    async def begin(number: int):
        reader, writer = await asyncio.open_connection("127.0.0.1", proxy.port, limit=2**20)
        writer.write(post(number, b'{"x":"%b"}' % (b"x" * 1016), f"/v1/chat/completions?{shape}"))
        assert (await reader.readuntil(b"data: ")).startswith(b"HTTP/1.1 200")
        return reader, writer

    streams = []
    async with asyncio.timeout(180):
        for first in range(0, count, 200):
            streams += await asyncio.gather(*map(begin, range(first, min(first + 200, count))))
        for reader, _ in streams:
            try:
                await reader.readuntil(b"word199" if while_open else b"\r\n0\r\n\r\n")
            except asyncio.IncompleteReadError:
                assert not proxy.controller, "Rampgate broke a stream"
                print("a peer broke a stream", file=sys.stderr)
    result = while_open and while_open()
    for _, writer in streams:
        writer.close()
    return result


def show(title: str, unit: str, figures: dict) -> None:
    cells = [
        f"{figures[p.__name__][0]:.1f} {unit}" if p.__name__ in figures else "" for p in PROXIES
    ]
    ratio = f"{figures['rampgate'][0] / figures['traefik'][0]:.2f}x" if "traefik" in figures else ""
    print("|", " | ".join([title, *cells, ratio]), "|", flush=True)


ROWS = {
    "split": partial(Bench.requests, size=1024, mirror=False),
    "mirrored": partial(Bench.requests, size=1024, mirror=True),
    "large-split": partial(Bench.requests, size=65536, mirror=False),
    "large-mirrored": partial(Bench.requests, size=65536, mirror=True),
    "events": partial(Bench.events, protocol="json"),
    "scored-events": partial(Bench.events, protocol="openai"),
    "latency": Bench.latency,
    "memory": Bench.memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3)
    options = parser.parse_args()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    print("| | Rampgate | Traefik | nginx | Rampgate / Traefik |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        bench = Bench(Path(folder), options.rounds, options.seconds, stack)
        for name in options.rows or ROWS:
            ROWS[name](bench)


if __name__ == "__main__":
    main()
