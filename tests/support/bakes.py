"""A promotion in each state of its bake, as the real lifecycle decides it."""

import time

from tests.support.lifecycle import ManagedRollout, backend

FAILING = {"baking": (), "returned": (1,), "shared": (1, 1), "confirmed": (1, 0)}
"""The share of requests that fail at each look."""


def baked(*failing, **rollout):
    managed = ManagedRollout(**rollout)
    managed.now = time.time() - 20
    managed.promote(rollout.get("candidate") or backend("v2"))
    for share in failing:
        managed.serve_everyone(100, share, 0)
        managed.look()
    return managed


def unattended():
    """A breach while the previous version has no pod."""
    return baked(1, stable=backend("v1", workload={"name": "v1"}))


def every_bake():
    return {name: baked(*shares) for name, shares in FAILING.items()} | {"breached": unattended()}
