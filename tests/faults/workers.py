"""Threads that repeat a step, and the one way in which they post."""

import http.client
import json
import threading

FAILURES = (OSError, http.client.HTTPException)


class Workers:
    """Threads that each repeat one step for as long as the `with` block lasts."""

    def __init__(self, steps, pause):
        self._stop = threading.Event()
        self._pause = pause
        self._threads = [threading.Thread(target=self._work, args=(s,), daemon=True) for s in steps]

    def _work(self, step):
        while not self._stop.wait(self._pause):
            step()

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join(10)


def connect(port, timeout):
    return http.client.HTTPConnection("127.0.0.1", port, timeout=timeout)


def post(connection, path, body, headers):
    """Raises one of `FAILURES` for anything but a 200."""
    headers = {"content-type": "application/json"} | headers
    try:
        connection.request("POST", path, json.dumps(body).encode(), headers)
        answer = connection.getresponse()
        text = answer.read()
        if answer.status != 200:
            raise http.client.HTTPException(answer.status, text[:200])
        return json.loads(text)
    except BaseException:
        connection.close()
        raise
