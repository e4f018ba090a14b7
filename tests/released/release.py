"""The source of release 0.1.0, and what its routers make of a status."""

import atexit
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

COMMIT = "e8052ea"

# This runs in the release, so its names are the release's and must not follow a rename.
_READ_AS_A_ROUTER = """
import json, os, sys
import rampgate
from rampgate.routing import routing_of
from rampgate.spec.status import Status

assert rampgate.__file__.startswith(os.environ["PYTHONPATH"]), rampgate.__file__
routings = [routing_of(Status.model_validate(status)) for status in json.load(sys.stdin)]
print(json.dumps([routing and routing.revision for routing in routings]))
"""


@functools.cache
def released(name):
    """A folder of the release. It skips the test if the clone lacks the commit."""
    git = ("git", "-C", Path(__file__).parents[2])
    if subprocess.run([*git, "cat-file", "-e", COMMIT], capture_output=True).returncode:
        pytest.skip(f"needs commit {COMMIT}, which this clone lacks; run git fetch --unshallow")
    folder = tempfile.mkdtemp(prefix="rampgate-released-")
    atexit.register(shutil.rmtree, folder)
    archive = subprocess.check_output([*git, "archive", COMMIT, name])
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    return Path(folder, name)


def released_source():
    """The folder to put on PYTHONPATH."""
    return released("controller")


def assert_released_router_accepts(*statuses):
    """Each status is a model or its JSON form. Returns the routing revision that a released
    router reports for each. A call starts a process, so give many statuses at once."""
    documents = [status if isinstance(status, dict) else status.dump() for status in statuses]
    done = subprocess.run(
        [sys.executable, "-P", "-c", _READ_AS_A_ROUTER],
        input=json.dumps(documents),
        env=os.environ | {"PYTHONPATH": str(released_source())},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"a router of {COMMIT} refuses a status:\n{done.stderr}"
    return json.loads(done.stdout)
