"""Rampgate's whole life on a cluster that runs pods, under load from clients that never retry.

It fails if any request does, unless a model meant to fail it. It uses kubectl's current context,
whose nodes must have both images. It installs Rampgate and removes it again, so it refuses a
cluster that already has it.
"""

import argparse
import sys
import time

from tests.e2e.on_cluster import installing, one_line, two_backends
from tests.e2e.on_cluster.cluster import CLIENTS, SYSTEM, kubectl, say

_IN_ORDER = (
    two_backends.first_release,
    two_backends.upgrade,
    two_backends.eject,
    installing.install,
    one_line.move_on,
    one_line.set_image,
    one_line.edit_config_map,
    one_line.helm_upgrade,
    one_line.crash_loop,
    one_line.rare_failure,
    one_line.restore,
    one_line.helm_rollback,
    one_line.apply_again,
    one_line.leave,
)
STEPS = {step.__name__.replace("_", "-"): step for step in _IN_ORDER}
TEAMS = (two_backends.TEAM, one_line.TEAM, one_line.RESTORED)


def clean(options):
    """Remove whatever earlier steps have left."""
    for namespace in (*TEAMS, CLIENTS):
        namespace.delete()
    installing.uninstall()
    for namespace in (*TEAMS, CLIENTS):
        namespace.await_deletion()


def explain():
    for namespace in (*TEAMS, SYSTEM):
        print(namespace.kubectl("get", "modelrollouts", "-o=wide", check=False))
        print(namespace.kubectl("get", "pods", check=False))
        logs = ("logs", "-l=app.kubernetes.io/name=rampgate", "--tail=20", "--prefix")
        print(namespace.kubectl(*logs, check=False))


def begin():
    """The clients' namespace marks a cluster as this scenario's."""
    if kubectl("get", f"namespace/{CLIENTS.name}", "--ignore-not-found"):
        return
    taken = (*installing.DEFINITIONS, *(f"namespace/{each.name}" for each in (SYSTEM, *TEAMS)))
    if found := kubectl("get", *taken, "--ignore-not-found", "-o=name"):
        sys.exit(f"This cluster already has {found.split()[0]}; use one that is for tests.")
    CLIENTS.create(pod_security="privileged")  # One of its pods may prepare a volume.


def main(options):
    steps = STEPS | {"clean": clean}
    if unknown := set(options.steps) - set(steps):
        sys.exit(f"There is no step {min(unknown)}; choose from {', '.join(steps)}.")
    begin()
    began = time.monotonic()
    try:
        for name in options.steps or STEPS:
            say(f"== {name}: {steps[name].__doc__}")
            steps[name](options)
    except AssertionError:
        explain()
        raise
    finally:
        if not options.steps:
            clean(options)
    say(f"Passed in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"only these, and keep all: {', '.join(STEPS)}")
    parser.add_argument("--image", required=True, help="NAME:TAG, built from this tree")
    parser.add_argument("--released-image", required=True, help="NAME:TAG, of the first release")
    parser.add_argument("--database", help="a PostgreSQL URL that pods reach, for two controllers")
    main(parser.parse_args())
