"""Posts of outcomes wait within a bound, and are turned away at once beyond it."""

import contextlib
import http.client
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import ModelServer
from tests.support.processes import eventually
from tests.support.standalone import Standalone

MEBIBYTE = 2**20
POLICY = {"unit": {"header": "x-user-id"}, "stages": [{"canary": {"percent": 50}}]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with ModelServer() as model:
        rollout = {"stable": {"name": "v1", "url": model.url}}
        with Standalone(tmp_path_factory.mktemp("run"), POLICY, rollout) as run:
            yield run


def padded(id, mebibytes):
    return json.dumps({"unit": 1, "event": "a", "id": id}).encode().ljust(mebibytes * MEBIBYTE)


def post(run, body, **headers):
    return run.client.post(f"{run.api}/outcomes", content=body, headers=headers)


@contextlib.contextmanager
def stalled_upload(run, sent):
    with contextlib.closing(http.client.HTTPConnection(run.admin[7:])) as connection:
        connection.putrequest("POST", "/v1/rollouts/default/bot/outcomes")
        connection.putheader("content-length", 32 * MEBIBYTE)
        connection.endheaders(b" " * sent)
        yield


def test_past_the_bound_a_large_post_gets_429_while_small_ones_and_commands_pass(run):
    with stalled_upload(run, 31 * MEBIBYTE):
        eventually(lambda: post(run, padded("probe", 20)).status_code == 429)
        refused = post(run, padded("large", 20), connection="close")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "5")
        assert post(run, iter([padded("large", 20)])).status_code == 429
        assert run.report({"unit": 1, "event": "a"})["stored"] == 1
        assert run.client.post(f"{run.api}/commands", json={"rollback": {}}).status_code == 202
    assert eventually(lambda: post(run, padded("large", 20)).json()["stored"]) == 1


def test_an_upload_keeps_no_room_for_what_it_has_not_sent(run):
    with stalled_upload(run, 10), stalled_upload(run, 10):
        assert post(run, padded("beside", 32)).json()["stored"] == 1


def test_large_posts_at_once_store_each_outcome_once(run):
    def send(first):
        return run.report([{"unit": n, "event": "a", "id": n} for n in range(first, first + 9000)])

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(send, range(0, 12_000, 3000)))
    assert sum(answer["stored"] for answer in answers) == 18_000


def test_a_body_that_could_not_be_read_in_bounds_is_refused_by_name(run):
    tiny = post(run, b"[]\n" * 2_000_000)
    assert (tiny.status_code, "at most 200,000" in tiny.text) == (400, True)
    compressed = post(run, b"\x1f\x8b", **{"content-encoding": "gzip"})
    assert (compressed.status_code, "compressed" in compressed.text) == (415, True)
