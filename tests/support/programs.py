"""Real programs for the tests and benchmarks, fetched from conda-forge on first use."""

import asyncio
import fcntl
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rattler import VirtualPackage, install, solve

# Not under a home folder: PostgreSQL runs as `nobody` when the tests run as root.
TOOLS = Path(os.environ.get("RAMPGATE_TOOLS", f"{tempfile.gettempdir()}/rampgate-{os.getuid()}"))

OLDEST_KUBERNETES = "1.30"
NEWEST_KUBERNETES = "1.34"

PACKAGES = {
    "etcd": "etcd",
    "etcdctl": "etcd",
    "helm": "kubernetes-helm 4.*",
    "kube-apiserver": f"kubernetes-server {NEWEST_KUBERNETES}.*",
    "kube-controller-manager": f"kubernetes-server {NEWEST_KUBERNETES}.*",
    "kubectl": f"kubernetes-client {NEWEST_KUBERNETES}.*",
    "postgres": "postgresql",
    "initdb": "postgresql",
    "pg_ctl": "postgresql",
    "pg_dump": "postgresql",
    "pg_restore": "postgresql",
    "prometheus": "prometheus",
    "traefik": "traefik 3.*",
}


def program(name, version=None):
    """`version`, such as 1.30, asks for another than the usual one."""
    package = PACKAGES[name]
    prefix = TOOLS / package.split()[0]
    if version and not package.endswith(f" {version}.*"):
        package = f"{prefix.name} {version}.*"
        prefix = TOOLS / f"{prefix.name}-{version}"
    TOOLS.mkdir(parents=True, exist_ok=True)
    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "installed").exists():
            with ThreadPoolExecutor(1) as pool:  # The caller may have an event loop running.
                pool.submit(asyncio.run, _install(package, prefix)).result()
            (prefix / "installed").touch()
    return prefix / "bin" / name


async def _install(package, prefix):
    records = await solve(["conda-forge"], [package], virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)


if __name__ == "__main__":
    for name in sys.argv[1:] or PACKAGES:
        program(name)
        if name in ("kube-apiserver", "kubectl"):
            program(name, OLDEST_KUBERNETES)
