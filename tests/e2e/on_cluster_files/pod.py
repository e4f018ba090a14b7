"""What the scenario's pods run: `model NAME [KEY]`, `load` or `arms`. Standard library only."""

import http.client
import itertools
import json
import random
import signal
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SERVICE = "bot"


def model(name, key=None):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            time.sleep(0.02)  # So that requests are in flight whenever something stops.
            body = json.dumps({"model": name}).encode()
            self.send_response(200 if key in (None, self.headers["x-api-key"]) else 401)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("", 8000), Handler).serve_forever()


def ask(connection, user):
    connection.request("POST", "/predict", "{}", {"x-user-id": str(user)})
    answer = connection.getresponse()
    body = answer.read()
    if answer.status != 200:
        raise OSError(f"{answer.status} {body[:200]}")
    way = "routed" if answer.getheader("x-rampgate-backend") else "direct"
    return f"{json.loads(body)['model']} {way}"


def connect():
    return http.client.HTTPConnection(SERVICE, timeout=20)


def load():
    """Clients that never retry. Some connect for each request, and some keep a connection."""
    answers, failures, lock = Counter(), [], threading.Lock()

    def client(reuse):
        connection = connect()
        for count in itertools.count(1):
            try:
                answer = ask(connection, random.randrange(10**6))
            except (OSError, http.client.HTTPException) as error:
                answer = "failed"
                failures.append(f"{time.strftime('%T')} {error!r}")
            with lock:
                answers[answer] += 1
            if answer == "failed" or count % reuse == 0:
                connection.close()
            time.sleep(0.04)

    for reuse in (1, 1, 20, 200, 200, 200):
        threading.Thread(target=client, args=(reuse,), daemon=True).start()
    while True:
        time.sleep(1)
        with lock:
            print(json.dumps({"answers": answers, "failures": failures[:20]}), flush=True)


def arms():
    print(json.dumps([ask(connect(), user) for user in range(40)]))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    {"model": model, "load": load, "arms": arms}[sys.argv[1]](*sys.argv[2:])
