"""Makes the cluster hold the objects that are desired, and leaves other people's alone."""

from collections.abc import Mapping

from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.calls import ROLLOUT_LABEL, ApiRefused, Kind, Object, label
from rampgate.kube.informer import Informer
from rampgate.spec.resources import Key

Desired = Mapping[Kind, Object | None]
"""Objects of one name, in the order of their writes. None is an object that must not exist."""


async def apply_desired(
    api: AsyncKubeClient, rollout: str, key: Key, desired: Desired, informer: Informer
) -> None:
    """Only an object with the rollout's label is changed or deleted. The informer saves a read of
    its own kind, and learns of a write at once."""
    for kind, body in desired.items():
        watched = kind is informer.kind
        cached = informer.get(key) if watched else None
        found = cached or await api.send(kind.get(key))
        ours = label(found, ROLLOUT_LABEL) == rollout
        if body and found and not ours:
            raise ApiRefused(403, f"the {kind.name} {key.name} is not Rampgate's; rename it")
        if body:
            write = informer.write if watched else api.send
            await write(kind.apply(body))
        elif ours:
            await api.send(kind.delete(key))
