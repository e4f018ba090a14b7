"""What the scenario's pods run: `model`, `load HOST [PORT...]` or `arms HOST`.

It needs only the standard library.
"""

import hashlib
import http.client
import itertools
import json
import os
import random
import signal
import socket
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MODEL_PORT, SECOND_PORT = 8000, 9090  # The second is also where routers have their metrics.
OWN_FAULT = 599
LINGER = 3


def image():
    """Tells the scenario's two images apart, by the files that they have."""
    names = sorted(str(path) for path in Path("/opt/rampgate").glob("lib/*/*/rampgate/*/*.py"))
    return hashlib.sha256(str(names).encode()).hexdigest()[:6]


def model():
    """When it is stopped, it serves on briefly and closes connections, as a sound server does."""
    failure_rate, key = float(os.environ.get("FAILURE_RATE", 0)), os.environ.get("KEY")
    prompt = Path("/prompt/text")
    own = {"image": image(), "weights": os.environ["WEIGHTS"]}
    own["workload"] = socket.gethostname().rsplit("-", 2)[0]
    if own["weights"] == "corrupt":
        sys.exit("the weights are corrupt")
    stopping = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            time.sleep(0.02)  # So that requests are in flight whenever something stops.
            answer = own | {"prompt": prompt.read_text() if prompt.exists() else ""}
            body = json.dumps(answer | {"port": self.server.server_port}).encode()
            status = 200 if key in (None, self.headers["x-api-key"]) else 401
            self.send_response(OWN_FAULT if random.random() < failure_rate else status)
            self.send_header("content-length", str(len(body)))
            if stopping.is_set():
                self.send_header("connection", "close")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 128
    for port in (MODEL_PORT, SECOND_PORT):
        server = ThreadingHTTPServer(("", port), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    stopping.wait()
    time.sleep(LINGER)


def ask(connection, user):
    connection.request("POST", "/predict", "{}", {"x-user-id": str(user)})
    response = connection.getresponse()
    body = response.read()
    if response.status not in (200, OWN_FAULT):
        raise OSError(f"{response.status} {body[:200]}")
    answer = json.loads(body)
    if answer.pop("port") != (MODEL_PORT if connection.port == 80 else connection.port):
        raise OSError("another port answered")
    routed = response.getheader("x-rampgate-backend") is not None
    return answer | {"routed": routed, "own_fault": response.status == OWN_FAULT}


def load(host, *more_ports):
    """Clients that never retry. Some connect for each request, and some keep a connection."""
    counts, failures, lock = Counter(), [], threading.Lock()

    def client(port, reuse, pause):
        connection = http.client.HTTPConnection(host, port, timeout=20)
        for count in itertools.count(1):
            try:
                answer = ask(connection, random.randrange(10**9))
                result = "own faults" if answer["own_fault"] else "answered"
            except (OSError, ValueError, http.client.HTTPException) as error:
                result = "failed"
                failures.append(f"{time.strftime('%T')} port {port}, reuse {reuse}: {error!r}")
            with lock:
                counts[result] += 1
            if result == "failed" or count % reuse == 0:
                connection.close()
            time.sleep(pause)

    clients = [(80, reuse, 0.02) for reuse in (1, 20, 200, 200, 200)]
    clients += [(int(port), reuse, 0.2) for port in more_ports for reuse in (1, 20)]
    for arguments in clients:
        threading.Thread(target=client, args=arguments, daemon=True).start()
    while True:
        time.sleep(1)
        with lock:
            print(json.dumps({"counts": counts, "failures": failures[-20:]}), flush=True)


def arms(host):
    connect = http.client.HTTPConnection
    print(json.dumps([ask(connect(host, 80, timeout=20), user) for user in range(40)]))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    {"model": model, "load": load, "arms": arms}[sys.argv[1]](*sys.argv[2:])
