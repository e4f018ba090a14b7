"""The promises, each checked by pure functions of what a fault run saw."""

import itertools
import re
from bisect import bisect
from collections import Counter, defaultdict
from typing import NamedTuple

from tests.faults.observations import Step, Untried
from tests.support.planted_secrets import ECHOED, HARMLESS, NAMED, leaks

SLOW = 2.0
"""Seconds beyond which an answer has been delayed. Models answer at once."""
MOST_HARMED = 25 + 2
"""Requests to one router: those that a trip allows, and those in flight."""
UNREADY_WITHIN = 30.0
_STATE = re.compile(r"failing|Idle|Promoted|Rolled ?[bB]ack|\bserv(es|ing)\b")
"""The words in which a screen may say how a rollout stands."""
_GROUNDS = re.compile(r"\d%|[Rr]un \d|approve|spec\.stable")
"""A decision gives its numbers, or the command or the edit that it follows."""
_CALM_AFTER = 40.0
_FOLLOWS_WITHIN = 1.0
_REWATCHES_WITHIN = 10.0
"""A watch on a silent link is given up after 8 s."""
_V2_FAILS = (Step.HUNG_IN_CANARY, Step.DEAD_UNWATCHED, Step.DEAD_IN_BAKE)

KEEP_EXCHANGES = ("database", "captures", "judge")
KEEP_NONE = ("status", "Events", "history", "report", "notices", "logs", "routers' caches")


class Finding(NamedTuple):
    kept: bool
    text: str


def _none_of(wrong, among, text):
    """A check that had nothing to look at has failed too."""
    example = f", such as {wrong[0]}" if wrong else ""
    return Finding(bool(among) and not wrong, f"{len(wrong)} of {len(among):,} {text}{example}")


def _is_harmed(answer):
    return not answer.model or (answer.ended - answer.began > SLOW and not answer.large)


def _needs_v2(answer):
    return bool(answer.continues) and answer.continues.holder == "v2"


def shadow_is_unseen(seen):
    yield _none_of([a for a in seen.answers if a.mirrored], seen.answers, "answers were a shadow's")
    hang = seen.period(Step.HUNG_IN_SHADOW)
    during = seen.answers_in(hang)
    hung = [call for call in seen.calls if call.mirrored and hang.contains(call.time)]
    harmed = [answer for answer in during if answer.model != "v1" or _is_harmed(answer)]
    text = f"requests were slow or failed while {len(hung)} copies hung"
    yield _none_of(harmed, during if hung else [], text)


def shadow_changes_nothing(seen):
    copies = [call for call in seen.calls if call.mirrored]
    yield _none_of([c for c in copies if c.acts or c.stores], copies, "copies acted or stored")
    said = [text for sample in seen.samples for text in sample.warnings if "write or act" in text]
    yield Finding(bool(said), f"of requests that act, status said: {said[-1:]}")


def users_stay(seen):
    """Within a stage a user has one model, and from stage to stage moves only to the candidate."""
    changes = seen.routing_changes()
    starts = [change.before for change in changes]
    times = [sample.answered for sample in seen.samples]
    visits = defaultdict(list)
    for answer in sorted(seen.answers, key=lambda answer: answer.began):
        if answer.continues or not answer.model or _during(seen, answer, _V2_FAILS):
            continue
        sample = seen.samples[max(bisect(times, answer.began) - 1, 0)]
        if sample.run_id and not _may_lag(seen, answer, changes):
            visits[sample.run, answer.user].append((bisect(starts, answer.began), answer))
    pairs = [pair for each in visits.values() for pair in itertools.pairwise(each)]
    moved = [
        (one, then)
        for (stage, one), (later, then) in pairs
        if one.model != then.model and (stage == later or then.model == "v1")
    ]
    yield _none_of(moved, pairs, "returning users met another model")


def conversations_last(seen):
    changes = seen.routing_changes()
    turns = [a for a in seen.answers if a.continues and not _is_excused(seen, a, changes)]
    cut = [turn for turn in turns if turn.model != turn.continues.holder]
    ramped = [t for t in turns if any(t.continues.began < c.after < t.began for c in changes)]
    text = f"later turns failed ({len(ramped):,} came after a change of routing)"
    yield _none_of(cut, turns if ramped else [], text)
    promoted = seen.period(Step.PROMOTED)
    old = [turn for turn in turns if promoted.contains(turn.began) and turn.model == "v1"]
    yield Finding(bool(old), f"{len(old)} turns reached v1's store after v2's promotion")


def _during(seen, answer, steps):
    periods = (period for period in seen.periods if period.what in steps)
    return any(period.overlaps(answer.began, answer.ended, 1) for period in periods)


def _may_lag(seen, answer, changes):
    """Whether its router may not have heard of the latest change yet."""
    begun = [change for change in changes if change.after <= answer.ended]
    if not begun:
        return False
    heard = begun[-1].before + _FOLLOWS_WITHIN
    for period in seen.periods:
        deaf = period.target == "API server" or (
            answer.router in period.target and re.match("paused|killed|link to API", period.what)
        )
        if deaf and period.overlaps(begun[-1].after, heard, _REWATCHES_WITHIN):
            heard = max(heard, period.ended + _REWATCHES_WITHIN)
    return answer.began <= heard


def _is_excused(seen, answer, changes):
    """Its own router was dead or frozen, a model was failing, or its conversation is with a version
    that is rolled back, or that its router does not yet know to have served anyone."""
    own = (period for period in seen.periods if period.target == answer.router)
    down = (period for period in own if period.what in ("killed", "paused"))
    if any(period.overlaps(answer.began, answer.ended, 1) for period in down):
        return True
    if _needs_v2(answer) and (
        _during(seen, answer, (Step.OUT, Step.DRILL)) or _may_lag(seen, answer, changes)
    ):
        return True
    return _during(seen, answer, (*_V2_FAILS, Step.DEAD_ALONE))


def plans_are_fixed(seen):
    running = [sample for sample in seen.samples if sample.run_id]
    wrong = [
        (sample.run, sample.hypothesis)
        for sample in running
        if sample.hypothesis != ("As planned" if sample.run == 1 else "As edited")
    ]
    yield _none_of(wrong, running, "statuses had another run's plan")
    numbers = sorted(number for number, _ in {(each.run, each.run_id) for each in running})
    yield Finding(numbers == [1, 2, 3, 4, 5], f"the runs were {numbers}")
    warnings = seen.samples_in(seen.period(Step.EDITED))[-1].warnings
    said = [text for text in warnings if "next run" in text]
    yield Finding(bool(said), f"after an edit, status said: {said}")


def stages_take_their_time(seen):
    """A wrong clock must not end a stage early."""
    samples = [sample for sample in seen.samples if sample.stage is not None]
    stays = [list(stay) for _, stay in itertools.groupby(samples, lambda s: (s.run, s.stage))]
    passed = []
    short = []
    for before, stay, after in zip(stays, stays[1:], stays[2:], strict=False):
        if before[0].run == after[0].run:
            passed.append(longest := after[0].answered - before[-1].asked)
            if longest < stay[0].duration - 2:
                short.append((stay[0].run, stay[0].stage, longest))
    yield _none_of(short, passed, "stages ended before their time")


def evidence_promotes(seen):
    first, *_, last = seen.samples_in(seen.period(Step.NO_OUTCOMES))
    held = last.stage == first.stage and not last.won and last.asked - first.asked > last.duration
    yield Finding(held, f"with no outcomes, past its time: {last.message}")
    promoted = seen.period(Step.PROMOTED)
    status = seen.samples_in(promoted)[0]
    yield Finding(status.won, status.message)
    answers = [a for a in seen.answers_in(promoted) if not a.continues and a.ended < promoted.ended]
    old = [answer for answer in answers if answer.model != "v2"]
    yield _none_of(old, answers, "new requests after the promotion were not v2's")


def guardrails_outrank(seen):
    hang = seen.period(Step.HUNG_IN_CANARY)
    samples = seen.samples_in(hang)
    end = next((sample for sample in samples if sample.phase == "RolledBack"), samples[-1])
    tried = samples[0].paused and samples[0].won
    text = f"paused, with its primary won, after {end.answered - hang.began:.0f} s: {end.message}"
    yield Finding(tried and end.phase == "RolledBack" and "errors" in end.message, text)


def rollbacks_last(seen):
    status = seen.samples_in(seen.period(Step.DRILL))[-1]
    yield Finding(status.phase == "RolledBack", f"with the database frozen: {status.message}")
    seen.period(Step.OUT)
    for out in (period for period in seen.periods if period.what == Step.OUT):
        calls = [call for call in seen.calls if out.contains(call.time)]
        last = max((call.time for call in calls if call.model == "v2"), default=out.began)
        late = last - out.began
        text = f"of the {len(calls):,} calls after a rollback, v2's last came at {late:.2f} s"
        yield Finding(bool(calls) and late < 1, text)


def commands_mean_what_was_seen(seen):
    outcomes = {result.id: result.outcome for each in seen.samples for result in each.results}
    obeyed = [name for name in seen.stale_commands if outcomes.get(name) != "refused"]
    yield _none_of(obeyed, seen.stale_commands, "stale commands were not refused")
    veto = seen.period(Step.VETOED)
    samples = seen.samples_in(veto)
    pushed = samples[-1].run > seen.sample_before(veto).run
    stood = pushed and all(sample.vetoed for sample in samples)
    yield Finding(stood, f"after a push under a veto: {samples[-1].message}")
    calls = [call for call in seen.calls if veto.contains(call.time)]
    yield _none_of([c for c in calls if c.model == "v2"], calls, "calls under the veto were v2's")


def routers_serve(seen):
    changes = seen.routing_changes()
    answers = [answer for answer in seen.answers if not _is_excused(seen, answer, changes)]
    slowest = max((a.ended - a.began for a in answers if not a.large), default=0)
    large = sum(answer.large for answer in answers)
    text = f"requests were slow or failed ({large} were large; of the rest the slowest took"
    harmed = list(filter(_is_harmed, answers))
    yield _none_of(harmed, answers if large else [], f"{text} {slowest:.2f} s)")
    alone = seen.period(Step.ALONE)
    models = {a.model for a in seen.answers_in(alone) if a.router == alone.target and a.model}
    yield Finding(models == {"v1", "v2"}, f"a router that restarted alone served {sorted(models)}")
    health = seen.health_with_no_routing
    yield Finding(health == 503, f"a router with no routing answered its probe with {health}")


def history_is_whole(seen):
    first_seen = {}
    for sample in seen.samples:
        for entry in sample.journal:
            first_seen.setdefault(entry, sample.answered)
    serials = [int(entry.id.rpartition("-")[2]) for entry in seen.history]
    whole = serials == list(range(1, len(serials) + 1))
    yield Finding(whole, f"{len(serials)} lines are kept, {'in' if whole else 'out of'} order")
    lost = [entry for entry in first_seen if entry not in seen.history]
    yield _none_of(lost, first_seen, "lines that status showed are lost or changed")
    # A controller that has yet to reach the database has only its own clock.
    outages = [each for each in seen.periods if "PostgreSQL" in each.target + each.what]
    misdated = [
        entry
        for entry, at in first_seen.items()
        if not (at - 60 < entry.time < at + 2 or any(o.overlaps(at, at, 2) for o in outages))
    ]
    yield _none_of(misdated, first_seen, "lines have a wrong time")


def decisions_are_told(seen):
    decisions = [entry for entry in seen.history if entry.kind == "transition"]
    bare = [entry for entry in decisions if not _GROUNDS.search(entry.message)]
    yield _none_of(bare, decisions, "decisions give no grounds")
    due = {entry.id for entry in seen.history if entry.kind == "transition" or entry.alert}
    again = len(seen.notices) - len(set(seen.notices))
    text = f"notices never came ({again} came again, under the same id)"
    yield _none_of(sorted(due - set(seen.notices)), due, text)


def harm_is_bounded(seen):
    """A conversation that only the dead version holds is past saving."""
    for step in (Step.DEAD_UNWATCHED, Step.DEAD_IN_BAKE):
        death = seen.period(step)
        answers = seen.answers_in(death)
        answers = [a for a in answers if not _needs_v2(a)]
        harmed = Counter(answer.router for answer in answers if _is_harmed(answer))
        worst = max(harmed.values(), default=0)
        tried = worst and len(answers) > 8 * MOST_HARMED
        text = f"{step}, v2 failed {harmed.total()} of {len(answers):,} requests"
        yield Finding(bool(tried) and worst <= MOST_HARMED, f"{text}, {worst} on one router")
        status = seen.samples_in(death)[-1]
        yield Finding(status.phase == "RolledBack", f"and then: {status.message}")


def a_good_version_stands_in(seen):
    gone = seen.period(Step.GONE)
    answers = [answer for answer in seen.answers_in(gone) if not _needs_v2(answer)]
    wrong = [answer for answer in answers if answer.model != "v1"]
    yield _none_of(wrong, answers, "requests missed v1 while v3 was gone and v2 rolled back")
    said = seen.samples_in(gone)[-1].ready_message
    yield Finding("v3 cannot" in said, f"status said: {said}")


def ready_is_true(seen):
    death = seen.period(Step.DEAD_ALONE)
    since = seen.sample_before(death).asked
    samples = [sample for sample in seen.samples if sample.asked >= since]
    states = [ready for ready, _ in itertools.groupby(sample.ready for sample in samples)]
    yield Finding(states == [True, False, True], f"around an outage, Ready was {states}")
    unready = [sample for sample in seen.samples_in(death) if not sample.ready]
    if not unready:
        raise Untried("Ready to be false")
    took = unready[0].answered - death.began
    yield Finding(took < UNREADY_WITHIN, f"after {took:.0f} s: {unready[0].ready_message}")


def screens_say_so_first(seen):
    death = seen.period(Step.DEAD_ALONE)
    first = {name: _STATE.search(text) for name, text in seen.screens.items()}
    silent = [name for name, word in first.items() if not word or word[0] != "failing"]
    yield _none_of(silent, seen.screens, "screens did not say so first")
    alerts = {e.id for e in seen.history if e.alert and death.contains(e.time)}
    ends = {e.id for e in seen.history if e.reason == "Recovered" and e.time > death.began}
    told = [len(ids.intersection(seen.notices)) for ids in (alerts, ends)]
    yield Finding(all(told), f"{told[0]} notices told of the outage, and {told[1]} of its end")


def no_alarm_is_false(seen):
    """Rampgate's own faults are no outage, while its routers answer."""
    steps = (*_V2_FAILS, Step.GONE, Step.DEAD_ALONE)
    harms = [period for period in seen.periods if period.what in steps]
    calm = [
        sample
        for sample in seen.samples
        if not any(harm.overlaps(sample.asked, sample.answered, _CALM_AFTER) for harm in harms)
    ]
    alarms = [(sample.asked, sample.ready_message) for sample in calm if sample.outage]
    yield _none_of(alarms, calm, "statuses showed an outage while clients were answered")


def no_secret_is_kept(seen):
    texts = {place: "\n".join(seen.texts[place]) for place in (*KEEP_EXCHANGES, *KEEP_NONE)}
    planted = {*ECHOED, *NAMED}
    unsearched = [place for place, text in texts.items() if not text]
    unsearched += [p for p in KEEP_EXCHANGES if planted - set(HARMLESS.findall(texts[p]))]
    yield _none_of(unsearched, texts, "places lacked the text that belongs there")
    size = sum(map(len, texts.values())) / 1e6
    yield _none_of(sorted(leaks(texts)), texts, f"places, of {size:.0f} MB, had a planted secret")
    own = [place for place, text in texts.items() if any(c in text for c in seen.credentials)]
    yield _none_of(own, texts if seen.credentials else [], "had a credential of Rampgate's own")
    shown = [place for place in KEEP_NONE if HARMLESS.search(texts[place])]
    yield _none_of(shown, KEEP_NONE, "places that viewers read had users' text")


def requests_are_counted(seen):
    yield from (Finding(count.right, str(count)) for count in seen.request_counts)
    lost = any(count.stored < count.seen for count in seen.request_counts)
    said = [sample.message for sample in seen.samples if "is missing" in sample.message]
    yield Finding(lost and bool(said), f"of a killed router's evidence, status said: {said[-1:]}")


def outcomes_are_counted(seen):
    if not seen.outcome_counts:
        raise Untried("an audit")
    yield from (Finding(count.right, str(count)) for count in seen.outcome_counts)


PROMISES = {
    "1. Shadow is invisible": (shadow_is_unseen, shadow_changes_nothing),
    "2. A user stays in one arm": (users_stay, conversations_last),
    "3. The plan is fixed at the start": (plans_are_fixed,),
    "4. Only evidence promotes": (stages_take_their_time, evidence_promotes),
    "5. Guardrails outrank the primary": (guardrails_outrank,),
    "6. Rollback needs only the API server, and lasts": (
        rollbacks_last,
        commands_mean_what_was_seen,
    ),
    "7. Serving does not depend on deciding": (routers_serve,),
    "8. Every decision explains itself, and is kept": (history_is_whole, decisions_are_told),
    "9. Harm is bounded": (harm_is_bounded,),
    "10. Traffic goes only where it can be served": (
        a_good_version_stands_in,
        ready_is_true,
        screens_say_so_first,
        no_alarm_is_false,
    ),
    "11. No secret is kept": (no_secret_is_kept,),
    "Stored counts equal what the backends saw, or the loss is reported": (requests_are_counted,),
    "Each acknowledged outcome counts once": (outcomes_are_counted,),
}


def check(seen, names=PROMISES):
    """The findings, by promise."""
    findings = {name: [] for name in names}
    for name in names:
        for each in PROMISES[name]:
            try:
                for finding in each(seen):
                    findings[name].append(finding)
            except Untried as missing:
                findings[name].append(Finding(False, f"the run never came to this: {missing}"))
    return findings


def broken(findings):
    return [name for name, found in findings.items() if not all(each.kept for each in found)]


def report(findings):
    for name, found in findings.items():
        yield f"{'BROKEN' if name in broken(findings) else 'kept':8}{name}"
        yield from (f"      {' ' if each.kept else '!'} {each.text}" for each in found)
