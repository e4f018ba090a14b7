"""A network of the test's own, since an EndpointSlice may not hold a loopback address."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys

import pytest

ADDRESS = "10.99.0.1"
_NETWORK = 0x40000000  # CLONE_NEWNET


@contextlib.contextmanager
def own_network():
    """For this thread, and the threads and processes that it starts. Nothing else is in reach."""
    if sys.platform != "linux" or not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("needs a network namespace: Linux, with iproute2 and util-linux")
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as home:
        if libc.unshare(_NETWORK):
            pytest.skip(f"needs a network namespace: {os.strerror(ctypes.get_errno())}")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            subprocess.run(["ip", "address", "add", f"{ADDRESS}/32", "dev", "lo"], check=True)
            yield
        finally:
            assert libc.setns(home.fileno(), _NETWORK) == 0


def resolving(folder, names):
    """The start of a command that finds these hosts at ADDRESS, as a pod finds Services."""
    hosts = folder / "hosts"
    hosts.write_text(f"127.0.0.1 localhost\n{ADDRESS} {' '.join(names)}\n")
    return ("unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts)
