from tests.support.cluster import cluster  # noqa: F401
from tests.support.tenant import controller, tenant  # noqa: F401
