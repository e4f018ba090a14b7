"""Rampgate's router, Traefik and nginx, each set up to do the same job on loopback."""

import json
import re
import socket
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import Process, eventually, free_port
from tests.support.programs import program
from tests.support.router import SHADOW, RecordingController, canary, status_of, version


@dataclass(frozen=True)
class Job:
    stable: int
    candidate: int
    """The backends' ports."""
    mirror: bool = False
    """Copy every request to the candidate. Otherwise each backend serves half."""
    protocol: str = "json"


@dataclass
class Running:
    port: int
    pid: int
    controller: RecordingController | None = None
    made: int = 0
    """The requests that it has been sent."""

    def cpu(self) -> float:
        """Seconds, over all threads of all its processes."""
        files = [
            file for p in _tree(self.pid) for file in Path(f"/proc/{p}/task").glob("*/schedstat")
        ]
        return sum(int(file.read_text().split()[0]) for file in files) / 1e9

    def memory(self) -> float:
        """Megabytes resident, summed over its processes."""
        texts = [Path(f"/proc/{pid}/status").read_text() for pid in _tree(self.pid)]
        return sum(int(re.search(r"VmRSS:\s*(\d+)", text)[1]) for text in texts) * 1024 / 1e6


def _tree(pid: int) -> list[int]:
    files = Path(f"/proc/{pid}/task").glob("*/children")
    return [pid] + [
        p for file in files for child in file.read_text().split() for p in _tree(int(child))
    ]


@contextmanager
def serving(port: int, *command):
    process = Process(*command)
    try:
        eventually(lambda: socket.create_connection(("127.0.0.1", port))).close()
        yield Running(port, process.pid)
    finally:
        process.stop()


@contextmanager
def rampgate(job: Job, folder: Path):
    """One worker, guarding errors and latency and shipping its evidence."""
    port = free_port()
    controller = RecordingController()
    status = status_of(
        version("v1", f"http://127.0.0.1:{job.stable}"),
        version("v2", f"http://127.0.0.1:{job.candidate}"),
        SHADOW if job.mirror else canary(50),
        protocol=job.protocol,
    )
    command = (sys.executable, "-m", "benchmarks.router_supervisor", port, controller.url)
    with serving(port, *command, json.dumps(status.dump())) as running:
        eventually(lambda: controller.stored)
        running.controller = controller
        yield running
    controller.close()


@contextmanager
def traefik(job: Job, folder: Path):
    port = free_port()
    services = {
        name: {"loadBalancer": {"servers": [{"url": f"http://127.0.0.1:{backend}"}]}}
        for name, backend in (("stable", job.stable), ("candidate", job.candidate))
    }
    mirroring = {"service": "stable", "mirrors": [{"name": "candidate", "percent": 100}]}
    weighted = {"services": [{"name": name, "weight": 1} for name in services]}
    services["both"] = {"mirroring": mirroring} if job.mirror else {"weighted": weighted}
    routers = {"all": {"rule": "PathPrefix(`/`)", "service": "both"}}
    file = folder / f"traefik-{port}.yaml"
    file.write_text(json.dumps({"http": {"routers": routers, "services": services}}))
    with serving(
        port,
        program("traefik"),
        f"--entryPoints.web.address=127.0.0.1:{port}",
        f"--providers.file.filename={file}",
        "--global.checkNewVersion=false",
        "--global.sendAnonymousUsage=false",
    ) as running:
        yield running


@contextmanager
def nginx(job: Job, folder: Path):
    port = free_port()
    stable, candidate = (f"server 127.0.0.1:{backend};" for backend in (job.stable, job.candidate))
    pooled = "keepalive 200; keepalive_requests 10000000;"
    configuration = f"""
        upstream live {{ {stable} {"" if job.mirror else candidate} {pooled} }}
        upstream shadow {{ {candidate} {pooled} }}
        proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
        client_body_buffer_size 128k;
        server {{
            listen 127.0.0.1:{port} backlog=4096;
            location / {{ {"mirror /copy;" if job.mirror else ""} proxy_pass http://live; }}
            location = /copy {{ internal; proxy_pass http://shadow$request_uri; }}
        }}"""
    with nginx_with(configuration, port, folder) as running:
        yield running


def nginx_with(configuration: str, port: int, folder: Path):
    file = folder / f"nginx-{port}.conf"
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    scratch = "".join(f"{kind}_temp_path {folder};" for kind in kinds)
    file.write_text(
        f"daemon off; master_process off; pid {file}.pid; events {{ worker_connections 16000; }}"
        f"http {{ access_log off; keepalive_requests 10000000; {scratch} {configuration} }}"
    )
    return serving(port, "nginx", "-e", "stderr", "-c", file)
