import pytest

from tests.support.cluster import cluster  # noqa: F401
from tests.support.tenant import api, controller, tenant  # noqa: F401


@pytest.fixture
def site(tenant):  # noqa: F811
    """The name by which tests/released asks for a tenant."""
    return tenant
