import json

from rampgate.evidence.batch import PreflightCall
from rampgate.spec.state import CANDIDATE, CONTROL
from tests.support.processes import eventually

CASE = json.dumps({"name": "a", "request": {"q": 1}, "checks": [{"lacks": {"pattern": "stable"}}]})


def test_a_call_is_made_once_to_its_arm_is_checked_here_and_is_no_evidence(router):
    router.controller.calls = [
        PreflightCall("a", "run-1", CONTROL, "/ask", b'{"q": 1}', CASE),
        PreflightCall("b", "run-1", CANDIDATE, "/ask", b'{"q": 1}', CASE),
        PreflightCall("c", "run-0", CANDIDATE, "/ask", b"{}", CASE),
    ]
    router.route([{"approval": {}}, {"shadow": {}}], candidate={"body": {"model": "new"}})
    eventually(lambda: len(router.controller.all("attempts")) == 2)
    evidence = router.evidence()
    failures = {id: x.failures for batch in evidence.batches for id, x in batch.attempts.items()}
    assert failures == {"a": [], "b": ["""lacks stable: '{"model":"candidate"}'"""]}
    assert not router.controller.all("answers")
    assert [request.json for request in router.candidate.requests] == [{"q": 1, "model": "new"}]
    assert router.stable.requests[0].headers["x-rampgate-shadow"] == "1"
    assert (evidence.total("matched"), evidence.cohorts()) == (0, [])
