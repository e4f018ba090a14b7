from tests.support.cluster import cluster  # noqa: F401
from tests.support.templates import team  # noqa: F401
from tests.support.tenant import api, controller, tenant  # noqa: F401
