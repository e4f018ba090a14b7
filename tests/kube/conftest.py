import contextlib

import pytest

from tests.support.cluster import cluster  # noqa: F401
from tests.support.tenant import Tenant, api, controller, tenant  # noqa: F401


@pytest.fixture
def site(cluster):  # noqa: F811
    """A tenant, by the name that tests/released imports."""
    with contextlib.ExitStack() as stack:
        yield Tenant(cluster, stack)
