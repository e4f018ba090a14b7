"""Routes and Services as users write them."""

from rampgate.cluster.endpoints import SERVICE_LABEL, SLICES
from rampgate.cluster.routes.gateway_api import HTTP_ROUTE
from rampgate.kube.calls import SERVICES
from tests.support.network_namespace import ADDRESS

ROUTES = HTTP_ROUTE.kind


def backend(name, port=80, **fields):
    return {"name": name, "service": {"name": f"bot-{name}", "port": port}} | fields


def ref(name, weight=None, port=80, **fields):
    return {"name": name, "port": port} | ({} if weight is None else {"weight": weight}) | fields


def rule(path, *refs, **fields):
    matches = [{"path": {"type": "PathPrefix", "value": path}}]
    return {"matches": matches, "backendRefs": list(refs)} | fields


def weights(route, index=0):
    refs = route["spec"]["rules"][index]["backendRefs"]
    return {each["name"]: each.get("weight", 1) for each in refs}


def add_service(tenant, name, port=80):
    tenant.create(SERVICES, name, spec={"ports": [{"name": "http", "port": port}]})
    set_endpoint(tenant, name, port)


def set_endpoint(tenant, name, port=80, ready=True, port_name="http"):
    """What the EndpointSlice controller would write."""
    body = SLICES.new(
        tenant.key(name),
        {"labels": {SERVICE_LABEL: name}},
        addressType="IPv4",
        ports=[{"name": port_name, "port": port}],
        endpoints=[{"addresses": [ADDRESS], "conditions": {"ready": ready}}],
    )
    tenant.send(SLICES.apply(body))
