"""What only a workload's pods can tell: how many are still stopping, and why one is not ready.

A cluster has too many pods to watch, so they are listed, and only while they are changing.
"""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from rampgate.errors import UserError
from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import PODS, Object, dig
from rampgate.lifecycle.snapshot import Snapshot
from rampgate.spec.state import CANDIDATE

_LIST_AGAIN_SECONDS = 0.9
_LIST_TIMEOUT = 2
"""A look waits for the list, and a rollback may wait for the look."""
_MOST_TEXT = 300
_STARTING = ("ContainerCreating", "PodInitializing")
_OPERATORS = {
    "In": "{key} in ({values})",
    "NotIn": "{key} notin ({values})",
    "Exists": "{key}",
    "DoesNotExist": "!{key}",
}


@dataclass(frozen=True, slots=True)
class PodList:
    live: int = 0
    terminating: int = 0
    ready: int = 0
    trouble: str | None = None
    """Why one of them is not ready, as a clause."""
    problem: str | None = None
    """Why they could not be listed."""


class PodLister:
    def __init__(self, api: AsyncKubeClient) -> None:
        self._api = api
        self._listed: dict[tuple[str, str], tuple[str, float, PodList]] = {}

    async def list(self, namespace: str, selector: str, version: str, desired: int) -> PodList:
        """A list that shows `desired` ready pods stands until its owner's `version` changes."""
        known, listed_at, pods = self._listed.get((namespace, selector), ("", -math.inf, PodList()))
        settled = pods == PodList(live=desired, ready=desired)
        if known == version and (settled or time.monotonic() - listed_at < _LIST_AGAIN_SECONDS):
            return pods
        pods = await _list_pods(self._api, namespace, selector)
        self._listed[namespace, selector] = version, time.monotonic(), pods
        return pods

    def forget(self, namespace: str, selector: str) -> None:
        self._listed.pop((namespace, selector), None)


async def with_service_troubles(api: AsyncKubeClient, snapshot: Snapshot) -> Snapshot:
    """A candidate that names no workload has its pods found by its Service's selector."""
    namespace, ports = snapshot.key.namespace, dict(snapshot.service_ports)
    run = snapshot.status.state.run if snapshot.status.state else None
    for backend in (arm.backend for arm in run.arms[CANDIDATE:]) if run else ():
        port = snapshot.service_port(backend)
        if port and port.selector and not (port.ready or backend.workload):
            pods = await _list_pods(api, namespace, selector_text({"matchLabels": port.selector}))
            ports[backend.address(namespace)] = replace(port, trouble=pods.trouble)
    return replace(snapshot, service_ports=ports)


async def _list_pods(api: AsyncKubeClient, namespace: str, selector: str) -> PodList:
    try:
        found = await api.send(PODS.list(namespace, labelSelector=selector), _LIST_TIMEOUT)
    except UserError as error:
        return PodList(problem=f"pods cannot be listed: {error}")
    return summary_of(found["items"])


def selector_text(selector: Object) -> str:
    """A workload's `spec.selector`, as a list takes it. Empty if it has none of the usual form."""
    terms = [f"{key}={value}" for key, value in dig(selector, "matchLabels", default={}).items()]
    for term in dig(selector, "matchExpressions", default=()):
        values = ",".join(term.get("values") or ())
        terms.append(_OPERATORS[term["operator"]].format(key=term["key"], values=values))
    return ",".join(terms)


def summary_of(items: Iterable[Object]) -> PodList:
    """A pod that has ended, as an evicted one has, holds nothing and does not count."""
    pods = [pod for pod in items if dig(pod, "status", "phase") not in ("Succeeded", "Failed")]
    live = [pod for pod in pods if not dig(pod, "metadata", "deletionTimestamp")]
    unready = [pod for pod in live if _condition(pod, "Ready").get("status") != "True"]
    faults = (_said_of(pod, fault) for pod in unready if (fault := _fault(pod)))
    delays = (_said_of(pod, _delay(pod)) for pod in unready)
    trouble = next(faults, None) or next(delays, None)
    return PodList(len(live), len(pods) - len(live), len(live) - len(unready), trouble)


def one_line(text: object) -> str:
    """What a kubelet or another controller wrote, fit for a message."""
    return " ".join(str(text).split())[:_MOST_TEXT].rstrip(".")


def _said_of(pod: Object, clause: str) -> str:
    return one_line(f"pod {pod['metadata']['name']} {clause}")


def _condition(pod: Object, kind: str) -> Object:
    conditions = dig(pod, "status", "conditions", default=())
    return next((each for each in conditions if each.get("type") == kind), {})


def _containers(pod: Object) -> list[Object]:
    lists = ("initContainerStatuses", "containerStatuses")
    return [each for name in lists for each in dig(pod, "status", name, default=())]


def _fault(pod: Object) -> str | None:
    """A container's last words are left out, since they may be its log."""
    scheduled = _condition(pod, "PodScheduled")
    if scheduled.get("status") == "False":
        return f"is {scheduled.get('reason', 'Unschedulable')}: {scheduled.get('message', '')}"
    for container in _containers(pod):
        waiting = dig(container, "state", "waiting", default={})
        reason = waiting.get("reason")
        if reason and reason not in (*_STARTING, "CrashLoopBackOff"):
            return ": ".join(filter(None, (f"is in {reason}", waiting.get("message"))))
        ended = dig(container, "state", "terminated") or dig(container, "lastState", "terminated")
        if not container.get("ready") and (ended or reason == "CrashLoopBackOff"):
            return _crash(container["name"], reason == "CrashLoopBackOff", ended)
    return None


def _crash(container: str, loops: bool, ended: Object | None) -> str:
    state = "is in CrashLoopBackOff" if loops else "has crashed"
    if not ended:
        return f"{state}: container {container} keeps exiting"
    how = f" ({ended['reason']})" if ended.get("reason") else ""
    return f"{state}: container {container} exited with code {ended.get('exitCode')}{how}"


def _delay(pod: Object) -> str:
    if dig(pod, "status", "phase") == "Running":
        return "is running, and has not passed its readiness probe"
    reasons = (dig(container, "state", "waiting", "reason") for container in _containers(pod))
    return f"is still in {next(filter(None, reasons), 'Pending')}"
