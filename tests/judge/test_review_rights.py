"""Reading status gives no right to what users wrote."""

from types import SimpleNamespace

import httpx
import pytest

from rampgate.control.access import Right
from rampgate.spec.status import Status
from rampgate.web.app import create_app
from rampgate.web.dependencies import AdminContext

LABEL = "POST review/0123456789abcdef"
READS = ["GET review", "GET captures", "GET captures/r1/case", "GET preflight", LABEL]


@pytest.mark.parametrize(
    ("call", "missing"), [*((call, Right.READ_TEXT) for call in READS), (LABEL, Right.REVIEW)]
)
async def test_a_route_refuses_a_caller_with_every_right_but_its_own(call, missing):
    async def allows(token, right, key):
        return right != missing

    loop = SimpleNamespace(source=SimpleNamespace(status=lambda key: Status()))
    app = create_app(AdminContext(loop, SimpleNamespace(allows=allows), loopback_only=False))
    method, path = call.split()
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        answer = await client.request(method, f"http://localhost/v1/rollouts/shop/bot/{path}")
    assert (answer.status_code, missing in answer.text) == (403, True)
