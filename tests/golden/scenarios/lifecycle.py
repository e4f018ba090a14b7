"""Commands, edits of the spec, and workloads."""

from tests.golden.parts import (
    backend,
    canary,
    deployed,
    policy,
    rate,
    rollout,
    stage,
    start,
)


def a_run_is_paused_vetoed_and_forced(w):
    start(w, policy(canary(10), canary()))
    w.command(pause={"by": "operator", "reason": "An incident."})
    w.command(veto={"reason": "legal review"}, preview={"digest": "ab" * 32, "expires": 2e9})
    w.keep("holding-paused-and-vetoed")
    w.command(promote={"run": 1, "reason": "urgent"}, approve={"run": 1}, resume={})
    w.command(veto={"lift": True}, promote={"run": 1}, approve={}, pause={"run": 7})
    w.command(veto={})
    w.command(veto={"lift": True}, promote={"run": 1, "reason": "urgent", "by": "operator"})
    w.command(pause={}, retry={"run": 1})
    w.leave(rollback={"by": "operator", "reason": "complaints"})
    w.keep("promoted-with-a-rollback-waiting")
    w.look()


def a_run_is_rolled_back_and_retried(w):
    start(w)
    w.leave(rollback={"to": "v9"}, pause={})
    w.keep("progressing-with-a-rollback-waiting")
    w.look()
    w.command(rollback={})
    w.command(rollback={"to": "v9"})
    w.edit(candidate=backend("v3"))
    w.command(resume={})
    w.edit(candidate=backend("v2"), passthrough=backend("v2"))
    w.command(retry={"run": 2})
    w.command(retry={"run": 3})


def the_candidate_is_replaced_and_removed(w):
    w.start(policy(), rollout(candidate=None, passthrough=backend("v0")))
    w.keep("idle")
    w.leave(pause={})
    w.edit(candidate=backend("v2"))
    w.policy = policy(canary(20))
    w.edit(candidate=backend("v2", timeout="9s"))
    w.edit(candidate=backend("v3"))
    w.edit(stable=backend("v4"))
    w.edit(candidate=None)


def a_rolled_back_version_is_written_into_stable(w):
    start(w)
    w.run()
    w.edit(stable=backend("v2"), candidate=None)
    w.command(rollback={"to": "v1"})
    w.command(retry={"run": 1})


def the_spec_is_invalid(w):
    w.problem = "spec.stable: is needed"
    w.start(policy(), None)
    w.rollout, w.problem = rollout(), None
    w.look()
    w.rollout, w.problem = None, "spec.candidate.url: must be an address"
    w.look()
    w.command(rollback={})
    w.command(retry={"run": 1})


def _with_workloads(w, spec, **fields):
    w.pods("v1", desired=4, ready=4)
    resource = rollout(stable=deployed("v1"), candidate=deployed("v2", replicas=4), **fields)
    w.start(spec, resource, errors=rate(0))


def workloads_scale_up_down_and_back(w):
    _with_workloads(w, policy(bake="0s"), scaleDownAfter="10m")
    w.pods("v2", desired=0, ready=0)
    w.command(promote={"run": 1, "reason": "urgent"})
    w.pods("v2", desired=2, ready=1)
    w.look()
    w.pods("v2", ready=2)
    w.run(looks=4)
    w.pods("v2", desired=4, ready=4)
    w.run()
    w.look(0, 700)
    w.keep("promoted-with-stable-scaled-down")
    w.pods("v1", desired=0, ready=0)
    w.command(rollback={})
    w.pods("v1", desired=4, ready=1)
    w.command(retry={"run": 1})
    w.keep("holding-while-scaling-up")
    w.pods("v1", ready=2, autoscaled=True, desired=2)
    w.look()


def pod_templates_change(w):
    _with_workloads(w, policy())
    w.pods("v1", template="b")
    w.pods("v2", desired=4, ready=4)
    w.look()
    w.pods("v1", template="c")
    w.look()
    w.pods("v2", template="b")
    w.look()
    w.command(promote={"run": 3, "reason": "urgent"})
    w.pods("v2", template="c")
    w.look()
    w.edit(stable=deployed("v5"))
    w.pods("v5", desired=1)
    w.look()
    w.pods("v5", ready=1)
    w.look()


def a_rolled_back_template_returns(w):
    w.pods("v2", desired=4, ready=4)
    _with_workloads(w, policy())
    w.command(rollback={})
    w.pods("v2", template="b", ready=0)
    w.look()
    w.pods("v2", template="a")
    w.look()


def new_pods_end_a_holdback(w):
    w.pods("v2", desired=4, ready=4)
    _with_workloads(w, policy(canary(), stage("holdback", 10, "1d")))
    w.run(stage=1)
    w.pods("v2", template="b")
    w.look()


def a_new_candidate_ends_a_holdback(w):
    start(w, policy(canary(), stage("holdback", 10, "1d")))
    w.run(stage=1)
    w.edit(candidate=backend("v3"))
