"""A real Prometheus that scrapes several times a second, and targets whose counters a test sets."""

import threading
import time

import httpx
import yaml

from tests.support.models import ModelServer, Reply
from tests.support.processes import Process, eventually, free_port
from tests.support.programs import program


class Exporter(ModelServer):
    """`series` maps what stands before the value on a line of /metrics to that value."""

    def __init__(self):
        super().__init__(self._metrics)
        self.series, self.down, self.lock = {}, False, threading.Lock()

    def add(self, changes):
        with self.lock:
            self.series |= {name: self.series.get(name, 0) + n for name, n in changes.items()}

    def scraped(self, times=3):
        """Wait until Prometheus has the present values."""
        before = len(self.received)
        eventually(lambda: len(self.received) >= before + times)

    def _metrics(self, request):
        with self.lock:
            text = "".join(f"{name} {value}\n" for name, value in self.series.items())
        return Reply(text.encode(), 500 if self.down else 200, "text/plain; version=0.0.4")


class Prometheus:
    def __init__(self, folder, *targets):
        self.url, self._folder = f"http://127.0.0.1:{free_port()}", folder
        addresses = [target.removeprefix("http://") for target in targets]
        config = {
            "global": {"scrape_interval": "250ms", "scrape_timeout": "250ms"},
            "scrape_configs": [{"job_name": "test", "static_configs": [{"targets": addresses}]}],
        }
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))

    def start(self):
        self.process = Process(
            program("prometheus"),
            f"--config.file={self._folder / 'prometheus.yaml'}",
            f"--storage.tsdb.path={self._folder / 'tsdb'}",
            f"--web.listen-address={self.url[7:]}",
        )
        try:
            eventually(lambda: self.query(f"timestamp(up) > {time.time() - 2}"), interval=0.2)
        except BaseException:
            self.__exit__()
            raise

    def stop(self):
        self.process.stop()

    def query(self, query):
        answer = httpx.get(f"{self.url}/api/v1/query", params={"query": query}, verify=False)
        return answer.json()["data"]["result"]

    def settings(self, **more):
        """As the controller's configuration names it."""
        return {"url": self.url, "delay": "300ms"} | more

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.process.__exit__()
