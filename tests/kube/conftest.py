import contextlib

import pytest

from rampgate.kube.async_client import AsyncKubeClient
from rampgate.kube.client import load_credentials
from tests.support.cluster import cluster  # noqa: F401
from tests.support.tenant import ControllerProcess, Tenant


@pytest.fixture
def site(cluster):  # noqa: F811
    with contextlib.ExitStack() as stack:
        yield Tenant(cluster, stack)


@pytest.fixture
async def api(cluster):  # noqa: F811
    async with AsyncKubeClient(load_credentials(cluster.kubeconfig)) as api:
        yield api


@pytest.fixture(scope="module")
def controller(request, cluster, tmp_path_factory):  # noqa: F811
    """It runs router pods only for a module that sets RUNS_ROUTERS."""
    database = f"sqlite:///{tmp_path_factory.mktemp('controller')}/rampgate.db"
    arguments = () if hasattr(request.module, "RUNS_ROUTERS") else ("--external-routers",)
    with ControllerProcess(cluster, database, *arguments) as running:
        yield running
