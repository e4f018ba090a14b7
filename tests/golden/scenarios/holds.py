"""Evidence that cannot be trusted, and what else keeps a run where it is."""

from tests.golden.parts import (
    FRAUD,
    REFUSALS,
    WINS,
    policy,
    rate,
    rollout,
    start,
    unreadable,
)


def the_routers_lose_evidence_in_each_way(w):
    start(w)
    w.routers(matched=1000, anonymous=300, problems=("the header x-key cannot be read",))
    w.look(40)
    w.routers(matched=1000, lost=50)
    w.look()
    w.routers(last_batch=w.now)
    w.look()
    w.look(0, 200)
    w.routers(backlog=True)
    w.look()
    w.routers(wiped=True)
    w.look()
    w.routers(matched=1000, lost=50)
    w.look(0, 4000)


def one_arm_loses_units(w):
    start(w, policy(primary=WINS), helpful=rate(0.5, 0.3))
    w.dropped = 0.5
    w.look(1000, 60)


def answers_cannot_be_read(w):
    guardrails = [REFUSALS, REFUSALS | {"name": "watched", "action": "warn"}]
    model = unreadable(rate(0), 0, 0.3)
    start(w, policy(guardrails=guardrails), refusals=model, watched=model)
    w.look(60)
    w.look(500)


def a_few_answers_cannot_be_read(w):
    start(w, policy(guardrails=[REFUSALS]), refusals=unreadable(rate(0), 0.05))
    w.run()


def clients_leave(w):
    w.counts_endings = True
    start(w, errors=unreadable(rate(0), 0.01, 0.4))
    w.look(20)
    w.look(500)


def an_outcome_feed_is_silent(w):
    start(w, policy(guardrails=[FRAUD]))
    w.look(100, 60)
    w.feed("fraud", unheard=50)
    w.look()
    w.feed("fraud", last_report=w.now)
    w.models["fraud"] = rate(0)
    w.look(300)
    w.models["fraud"] = rate(0.1)
    w.feed("fraud", last_report=w.now, unheard=900)
    w.look(300)
    w.feed("fraud", last_report=w.now, open=500)
    w.look(0, 2000)


def an_estimate_past_its_margin_may_be_chance(w):
    start(w, policy(guardrails=[REFUSALS]), refusals=rate(0.3, 0.42))
    w.look(220, 60)


def the_database_is_down(w):
    w.outage = "The database cannot be reached."
    start(w)
    w.keep("idle-with-no-state")
    w.outage = None
    w.look()
    w.outage = "Holding, with no guardrails, until evidence can be read."
    w.look()
    w.command(rollback={})


def the_routers_are_not_ready(w):
    w.unready = "the router pods are starting"
    w.start(policy(), rollout(candidate=None))
    w.edit(**rollout())
    w.command(promote={"run": 1, "reason": "urgent"})
    w.unready = None
    w.look()
