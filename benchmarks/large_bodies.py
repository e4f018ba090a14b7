"""A small request's latency beside 20 MB bodies that are being rewritten and mirrored.

    python -m benchmarks.large_bodies [--seconds 10] [ROW ...]

One worker runs a shadow stage in which the unit is in the body, and both arms have a patch. One
client sends large bodies back to back. Another sends a small one every 5 ms, and each is timed
from when it was due, so a stall counts against every request that it holds up. It needs nginx.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.router_proxies import nginx_with, serving
from tests.support.processes import eventually, free_port
from tests.support.router import SHADOW, RecordingController, status_of, version
from tests.support.sockets import connect, post

SIZE = 20_000_000
GAP = 0.005
TARGET_MS = 50
ANSWER = '{"choices": [{"finish_reason": "stop", "message": {"content": "Fine."}}]}'
CHAT = "/v1/chat/completions"


def chat(messages: list) -> dict:
    return {"model": "m", "store": True, "messages": messages, "user": "large"}


ROWS = {
    "none": ("openai", None),
    "numbers": ("json", lambda: {"instances": [0.123456] * (SIZE // 10), "user": "large"}),
    "image": ("openai", lambda: chat([{"role": "user", "content": "x" * SIZE}])),
    "messages": ("openai", lambda: chat([{"role": "user", "content": "x" * 67}] * (SIZE // 100))),
}


def send_large(port: int, row: str, sent, stop) -> None:
    request = post(None, json.dumps(ROWS[row][1]()).encode(), CHAT)
    with closing(connect(("127.0.0.1", port))) as client:
        while not stop.is_set():
            assert client.ask(request).status == 200
            sent.value += 1


def time_small(port: int, seconds: float) -> list[float]:
    request = post(None, json.dumps(chat([]) | {"user": "small"}).encode(), CHAT)
    began, times = time.monotonic(), []
    with closing(connect(("127.0.0.1", port))) as client:
        for number in range(round(seconds / GAP)):
            due = began + number * GAP
            time.sleep(max(due - time.monotonic(), 0))
            assert client.ask(request).status == 200
            times.append((time.monotonic() - due) * 1000)
    return times


def measure(row: str, backend: str, seconds: float) -> bool:
    protocol, large = ROWS[row]
    prompt = {"systemPrompt": "Be brief."} if protocol == "openai" else {}
    arms = (version(name, backend, body={"model": name}, **prompt) for name in ("v1", "v2"))
    status = status_of(*arms, SHADOW, protocol=protocol, unit={"jsonPath": "$.user"})
    port, processes = free_port(), multiprocessing.get_context("spawn")
    sent, stop = processes.Value("i"), processes.Event()
    sender = processes.Process(target=send_large, args=(port, row, sent, stop), daemon=True)
    with closing(RecordingController()) as controller:
        command = (sys.executable, "-m", "benchmarks.router_supervisor", port, controller.url)
        with serving(port, *command, json.dumps(status.dump())):
            eventually(lambda: controller.stored)
            if large:
                sender.start()
                eventually(lambda: sent.value > 1)
            times = time_small(port, seconds)
            stop.set()
            if large:
                sender.join()
                assert sender.exitcode == 0
            time.sleep(2)  # The last mirrored calls, and the last batch of evidence.
        shed = controller.total("shed")
    p99 = statistics.quantiles(times, n=100)[98]
    cells = (f"{figure:.1f} ms" for figure in (statistics.median(times), p99, max(times)))
    print("|", " | ".join([row, str(sent.value), str(shed), *cells]), "|", flush=True)
    return p99 < TARGET_MS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--seconds", type=float, default=10)
    options = parser.parse_args()
    port = free_port()
    # Mirroring makes nginx read a request's body before it answers, as a model would.
    server = f"""server {{
        listen 127.0.0.1:{port}; client_max_body_size 32m; client_body_buffer_size 32m;
        default_type application/json; error_page 405 =200 $uri;
        location / {{ mirror /void; try_files /answer =404; }} location = /void {{ return 204; }}
    }}"""
    print("| Large bodies | Sent | Mirrored calls shed | p50 | p99 | Slowest |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "answer").write_text(ANSWER)
        with nginx_with(f"root {folder}; {server}", port, Path(folder)):
            backend = f"http://127.0.0.1:{port}"
            met = [measure(row, backend, options.seconds) for row in options.rows or ROWS]
    if not all(met):
        sys.exit(f"a p99 is not under {TARGET_MS} ms")


if __name__ == "__main__":
    main()
