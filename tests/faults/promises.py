"""The promises, checked against what clients, models, the webhook and the watcher saw."""

import itertools
import re
from bisect import bisect
from collections import Counter, defaultdict

from tests.faults.observations import measure_until

SHADOW = "1. Shadow is invisible"
ONE_ARM = "2. A user stays in one arm"
FIXED_PLAN = "3. The plan is fixed at the start"
EVIDENCE = "4. Only evidence promotes"
GUARDRAILS = "5. Guardrails outrank the primary"
ROLLBACK = "6. Rollback needs only the API server"
SERVING = "7. Serving does not depend on deciding"
EXPLAINED = "8. Every decision explains itself, and is kept"
COUNTS = "Stored counts equal what the backends saw, or the loss is reported"
OUTCOMES = "Each acknowledged outcome counts once"
ALL = (SHADOW, ONE_ARM, FIXED_PLAN, EVIDENCE, GUARDRAILS, ROLLBACK, SERVING, EXPLAINED)
ALL += (COUNTS, OUTCOMES)

SLOW = 2.0
"""Seconds beyond which an answer has been delayed. Models answer at once."""
_FOLLOWS_WITHIN = 1.0
_REWATCHES_WITHIN = 10.0
"""A watch on a silent link is given up after 8 s."""


def check_shadow(scenario):
    answers = scenario.clients.answers
    results = scenario.results
    results.none_of(SHADOW, [a for a in answers if a.mirrored], answers, "answers were a shadow's")
    hang = next(period for period in scenario.faults.periods if period.what == "hung in shadow")
    during = [a for a in answers if hang.overlaps(a.began, a.ended)]
    hung = [c for c in scenario.models.calls if c.mirrored and hang.overlaps(c.time, c.time)]
    harmed = [a for a in during if a.model != "v1" or a.ended - a.began > SLOW]
    text = f"requests were slow or failed while {len(hung)} copies hung"
    results.none_of(SHADOW, harmed, during if hung else [], text)


def check_arms(scenario):
    """Within a stage a user has one model, and from stage to stage moves only to the candidate."""
    routing_changes = scenario.watcher.routing_changes()
    samples = scenario.watcher.samples
    starts = [change.before for change in routing_changes]
    times = [sample.answered for sample in samples]
    visits = defaultdict(list)
    for answer in sorted(scenario.clients.answers, key=lambda answer: answer.began):
        if not answer.model or any(
            _may_lag(scenario, answer, change) for change in routing_changes
        ):
            continue
        status = samples[max(bisect(times, answer.began) - 1, 0)].status
        if status.state.run and not status.pending.rollback:
            visits[status.run, answer.user].append((bisect(starts, answer.began), answer))
    pairs = [pair for each in visits.values() for pair in itertools.pairwise(each)]
    moved = [
        (one, then)
        for (stage, one), (later, then) in pairs
        if one.model != then.model and (stage == later or then.model == "v1")
    ]
    scenario.results.none_of(ONE_ARM, moved, pairs, "returning users met another model")


def _may_lag(scenario, answer, change):
    """Whether the router may not have heard of the change yet."""
    heard = change.before + _FOLLOWS_WITHIN
    for period in scenario.faults.periods:
        deaf = period.target == "API server" or (
            answer.router in period.target and re.match("paused|killed|link to API", period.what)
        )
        if deaf and period.overlaps(change.after, heard, _REWATCHES_WITHIN):
            heard = max(heard, period.ended + _REWATCHES_WITHIN)
    return answer.ended >= change.after and answer.began <= heard


def check_plans(scenario):
    running = [s.status for s in scenario.watcher.samples if s.status.state.run]
    wrong = [
        (status.run, status.plan_hash)
        for status in running
        if status.state.run.plan.hypothesis != ("As planned" if status.run == 1 else "As edited")
        or status.plan_hash != status.state.run.plan.hash
    ]
    scenario.results.none_of(FIXED_PLAN, wrong, running, "statuses had another run's plan")
    runs = {(status.run, status.state.run.id, status.state.run.salt) for status in running}
    numbers = sorted(number for number, _, _ in runs)
    scenario.results.record(FIXED_PLAN, numbers == [1, 2, 3], f"the runs were {numbers}")


def check_stage_times(scenario):
    """A wrong clock must not end a stage early."""
    samples = [sample for sample in scenario.watcher.samples if sample.status.state.run]
    stages = itertools.groupby(samples, lambda s: (s.status.run, s.status.state.run.stage))
    stays = [list(stay) for _, stay in stages]
    passed = []
    short = []
    for before, stay, after in zip(stays, stays[1:], stays[2:], strict=False):
        if before[0].status.run == after[0].status.run:
            passed.append(longest := after[0].answered - before[-1].asked)
            if longest < stay[0].status.state.run.current.step.duration - 2:
                short.append((stay[0].status.stage, longest))
    scenario.results.none_of(EVIDENCE, short, passed, "stages ended before their time")


def check_serving(scenario):
    def excused(answer):
        """Its own router was dead or frozen, or its own model hung."""
        return any(
            period.overlaps(answer.began, answer.ended, 1)
            and (
                period.what == "hung in canary"
                or (period.target == answer.router and period.what in ("killed", "paused"))
            )
            for period in scenario.faults.periods
        )

    answers = [answer for answer in scenario.clients.answers if not excused(answer)]
    harmed = [a for a in answers if not a.model or a.ended - a.began > SLOW]
    slowest = max(a.ended - a.began for a in answers)
    text = f"requests to a live router were slow or failed (the slowest took {slowest:.2f} s)"
    scenario.results.none_of(SERVING, harmed, answers, text)


def check_history(scenario):
    installation = scenario.installation
    results = scenario.results
    state = installation.status().state
    first_seen = {}
    for sample in scenario.watcher.samples:
        for entry in sample.status.state.journal:
            first_seen.setdefault(entry, sample.answered)
    history = measure_until(
        lambda: installation.store.history.read(installation.key), lambda h: state.journal[-1] in h
    )
    serials = [int(entry.id.rpartition("-")[2]) for entry in history]
    whole = serials == list(range(1, state.serial + 1))
    results.record(EXPLAINED, whole, f"{len(serials)} lines are kept, in order, of {state.serial}")
    lost = [entry for entry in first_seen if entry not in history]
    results.none_of(EXPLAINED, lost, first_seen, "lines that status showed are lost or changed")
    # A controller that has yet to reach the database has only its own clock.
    outages = [s for s in scenario.faults.periods if "PostgreSQL" in s.target + s.what]
    misdated = [
        entry
        for entry, seen in first_seen.items()
        if not (
            seen - 60 < entry.time < seen + 2 or any(s.overlaps(seen, seen, 2) for s in outages)
        )
    ]
    results.none_of(EXPLAINED, misdated, first_seen, "lines have a wrong time")
    decisions = [e for e in history if e.kind == "transition"]
    bare = [e for e in decisions if not re.search(r"\d%|run \d|approve", e.message)]
    results.none_of(EXPLAINED, bare, decisions, "decisions give no numbers")
    _check_notifications(scenario, {e.id for e in history if e.kind == "transition" or e.alert})


def _check_notifications(scenario, due):
    def delivered():
        return Counter(
            request.headers["webhook-id"] for request in scenario.installation.webhook.received
        )

    # A sender that dies keeps its claim on a notice for a minute.
    got = measure_until(delivered, lambda got: due <= got.keys(), timeout=90)
    text = f"notices never came ({got.total() - len(got)} came again, under the same id)"
    scenario.results.none_of(EXPLAINED, sorted(due - got.keys()), due, text)


AFTERWARDS = (
    check_shadow,
    check_arms,
    check_plans,
    check_stage_times,
    check_serving,
    check_history,
)
