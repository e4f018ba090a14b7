"""What is said of a Service that leads to the routers, or should."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from rampgate.spec.resources import Key

Fields = Mapping[str, Any]

WAITS_FOR_UPGRADE = (
    "The routers run an earlier release. They are upgraded once those of the rollouts ahead are "
    "ready: `kubectl get deployments -A -l rampgate.dev/upgrading` shows them."
)


def _labels(labels: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{name}: {value}" for name, value in labels.items()) + "}"


def _block(fields: Fields) -> str:
    text = yaml.safe_dump(dict(fields), sort_keys=False, width=1000)
    return "\n".join(["", *(f"    {line}" for line in text.splitlines()), ""])


def not_adopted(name: str, selector: Mapping[str, str]) -> str:
    return (
        f"the Service {name} does not lead to the routers. `rampgate adopt {name}` moves its "
        f"clients there, and so does the selector {_labels(selector)} with `router.ports`"
    )


def not_declared(name: str, selector: Mapping[str, str]) -> str:
    return (
        f"the Service {name} does not lead to the routers yet. Once the rollout is Ready, change "
        f"its selector to {_labels(selector)}"
    )


def ejected(name: str) -> str:
    return (
        "the Service was ejected, so no command moves its traffic. "
        f"`rampgate adopt {name}` moves its clients onto the routers"
    )


def selects_nothing(service: str, foreign: Mapping[str, str]) -> str:
    return (
        f"the Service {service} reaches no pod, since routers lack {_labels(foreign)}; "
        "take that out of its selector"
    )


def not_tcp(service: str, port: Fields) -> str:
    return (
        f"port {port['port']} of the Service {service} is {port['protocol']}, and routers carry "
        "only TCP; move it to a Service of its own"
    )


def port_not_carried(service: str, port: Fields, has_template: bool) -> str:
    place = "the template's container ports" if has_template else "spec.router.ports"
    return (
        f"port {port['port']} of the Service {service} leads to {port['targetPort']}, which "
        f"routers do not carry; add that to {place}"
    )


def backend_lacks_port(service: str, version: str, number: int) -> str:
    return (
        f"routers relay port {number} to the same port of the version that serves, and the "
        f"Service {service} of {version} has none; add it there"
    )


def restarting_for(need: str, name: str) -> str:
    purposes = {
        "secret": f"mount the Secret {name}, if it exists",
        "variable": f"get the variable {name}",
    }
    return f"the routers are restarting to {purposes.get(need, f'listen on the port {name}')}"


def selects_routers(service: str, version: str) -> str:
    return (
        f"spec.router.podTemplate.metadata.labels: with these, the Service {service} of {version} "
        "would select the routers too; take one of its selector's labels out"
    )


def several_ports(service: str) -> str:
    return (
        f"the Service {service} has several ports; list the model's container ports in "
        "spec.router.ports, with the one to test first, and routers carry each of them"
    )


def not_measured(service: str, port: Fields) -> str:
    return (
        f"Port {port['port']} of {service} seems to carry gRPC, HTTP/2 or TLS. Routers pass such "
        "connections unread to the version that serves, so they give a run no evidence."
    )


def service_fields(selector: Mapping[str, str], ports: Sequence[Fields]) -> Fields:
    """Its ports are shown only if one of them changes."""
    shown = [{f: port[f] for f in ("name", "port", "targetPort") if f in port} for port in ports]
    return {"spec": {"selector": dict(selector)} | ({"ports": shown} if shown else {})}


def commit_adoption(service: str, fields: Fields) -> str:
    return (
        f"Commit this to the Service {service}, in place of its selector. Until then, each apply "
        f"sends clients past the routers for a moment.\n{_block(fields)}"
    )


def restore_template(deployment: str, revision: str, replicas: int, template: Fields) -> str:
    fields = {"spec": {"replicas": replicas, "template": dict(template)}}
    return (
        f"Give the Deployment {deployment} the pods of {revision}, which serves, and wait until "
        f"they are ready.\n{_block(fields)}"
    )


def restore_config_map(name: str, copy: str) -> str:
    return (
        f"In the same commit, give the ConfigMap {name} the data that serves, which "
        f"`kubectl get configmap {copy} -o yaml` shows.\n"
    )


def restore_selector(service: str, fields: Fields) -> str:
    return f"Give the Service {service} this in place of its selector.\n{_block(fields)}"


def delete_rollout(namespace: str, name: str, has_revisions: bool) -> str:
    if not has_revisions:
        return f"Delete the rollout {name}."
    return (
        f"Delete the rollout {name}. Then remove the revision that it leaves:\n\n"
        f"    kubectl -n {namespace} delete deployments,services,configmaps "
        f"-l rampgate.dev/rollout={name},rampgate.dev/revision"
    )


def commits_to_leave(services: Sequence[str], commits: Sequence[str]) -> list[str]:
    return [
        f"Git leads {' and '.join(services)} to the routers, so nothing was changed. To leave, "
        "make these commits, one after another.\n",
        *(f"{number}. {commit}" for number, commit in enumerate(commits, 1)),
        "\nIf clients cannot wait for that, `rampgate eject --force` moves them now.",
    ]


def forced(name: str) -> str:
    return (
        "Git still leads to the routers, so they keep running, and the next apply returns the "
        f"clients to them. Pause your sync until you have committed, or `rampgate adopt {name}`."
    )


def routers_stop(name: str) -> str:
    return f"The routers will drain and stop. `rampgate adopt {name}` brings them back."


def routers_stay(key: Key, why: str, kinds: Sequence[str]) -> str:
    return (
        f"The routers stay, since {why}. Once no client calls them: "
        f"kubectl -n {key.namespace} delete {','.join(kinds)} -l rampgate.dev/rollout={key.name}"
    )


def routers_stay_for(services: Sequence[str]) -> str:
    return (
        f"The routers stay, since the selector of {' and '.join(services)} leads to them. They "
        "serve the last version, and are removed once no Service leads there."
    )
