"""Services, and routers' pods. No pod runs under these tests, so they report for them."""

from rampgate.kube.calls import DEPLOYMENTS, SERVICES
from tests.support.processes import eventually
from tests.support.routes import set_endpoint
from tests.support.tenant import NAME

ROUTERS = f"{NAME}-rampgate"


def served(tenant, name, create=True, **fields):
    """A backend whose Service selects `app: NAME`."""
    if create and not tenant.get(SERVICES, name):
        service(tenant, name, name)
        set_endpoint(tenant, name, port_name="web")
    return {"name": name, "service": {"name": name, "port": 8000}} | fields


def service(tenant, name, app, port=8000):
    ports = [{"name": "web", "port": port, "targetPort": "model"}]
    return tenant.create(SERVICES, name, spec={"selector": {"app": app}, "ports": ports})


def route(tenant, name=NAME):
    spec = tenant.get(SERVICES, name)["spec"]
    return spec["selector"], spec["ports"][0]["port"], spec["ports"][0]["targetPort"]


def pods_come_up(tenant, name=ROUTERS):
    def report():
        found = tenant.get(DEPLOYMENTS, name)
        count = found["spec"]["replicas"]
        status = dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas"), count)
        status["observedGeneration"] = found["metadata"]["generation"]
        return tenant.patch(DEPLOYMENTS, name, {"status": status}, "status")

    return eventually(report)


def router_pod(tenant, name=ROUTERS):
    return tenant.get(DEPLOYMENTS, name)["spec"]["template"]


def router_container(tenant, name=ROUTERS):
    return router_pod(tenant, name)["spec"]["containers"][0]
