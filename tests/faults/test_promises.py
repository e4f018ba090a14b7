"""Each check can fail: it passes a made-up run that keeps every promise, and not a doctored one."""

import pytest

from rampgate.spec.state import HistoryEntry
from rampgate.spec.status import CommandResult
from tests.faults import promises
from tests.faults.observations import (
    Answer,
    Conversation,
    Count,
    ModelCall,
    Observations,
    Period,
    StatusSample,
    Step,
)
from tests.support.planted_secrets import SECRETS

OUTAGE = "Clients' requests are failing: v1 gave a 5xx to 100% of them."
ROLLED_BACK = {"phase": "RolledBack", "message": "Rolled back: errors rose to 100%."}
STRETCHES = [
    # Ten seconds each: the run, its stage, the step of the scenario, and what else status says.
    (1, 0, Step.HUNG_IN_SHADOW, {"warnings": ("A copy would write or act.",)}),
    (1, 1, Step.EDITED, {"warnings": ("The edit applies to the next run.",)}),
    (1, 2, Step.ALONE, {"message": "Some evidence is missing."}),
    (1, None, Step.DRILL, ROLLED_BACK),
    (1, None, Step.OUT, ROLLED_BACK),
    (2, 3, Step.HUNG_IN_CANARY, {"paused": True, "won": True}),
    (2, None, None, ROLLED_BACK),
    (3, 0, Step.VETOED, {"vetoed": True}),
    (4, 0, None, {"vetoed": True}),
    (4, 2, Step.DEAD_UNWATCHED, {}),
    (4, None, None, ROLLED_BACK),
    (5, 2, Step.NO_OUTCOMES, {}),
    (5, None, Step.PROMOTED, {"phase": "Promoted", "won": True}),
    (5, None, Step.DEAD_IN_BAKE, {"phase": "Promoted"}),
    (5, None, None, ROLLED_BACK | {"ready": True}),
    (5, None, Step.GONE, {"ready_message": "v3 cannot be connected to."}),
    (5, None, None, {"ready": True}),
    (5, None, Step.DEAD_ALONE, {"ready_message": OUTAGE}),
    (5, None, None, {"ready": True}),
]
BEGAN = {step: 10 * place for place, (_, _, step, _) in enumerate(STRETCHES)}


def line(serial, time, kind, message, alert=False):
    return HistoryEntry(
        id=f"key-{serial}", time=time, run=1, kind=kind, phase="Idle", reason="RunStarted",
        message=message, alert=alert,
    )  # fmt: skip


def good_run():
    seen = Observations(health_with_no_routing=503, stale_commands=["old"], credentials=["t0ken"])
    seen.history = [
        line(1, 0, "transition", "Started run 1."),
        line(2, BEGAN[Step.DEAD_ALONE] + 1, "hold", OUTAGE, alert=True),
        line(3, BEGAN[Step.DEAD_ALONE] + 11, "hold", "It is over.").replace(reason="Recovered"),
    ]
    seen.notices = [entry.id for entry in seen.history]
    refused = CommandResult(id="old", command="approve", outcome="refused", message="Too late.")
    for place, (run, stage, step, fields) in enumerate(STRETCHES):
        began = 10 * place
        if step:
            goes_on = place + 1 < len(STRETCHES) and not STRETCHES[place + 1][2]
            ended = began + (15 if goes_on and step not in (Step.GONE, Step.DEAD_ALONE) else 9.99)
            seen.periods.append(Period(step, "router-1", began, ended))
        sample = StatusSample(
            asked=0,
            answered=0,
            phase="Progressing",
            message="",
            revision=str(place),
            run=run,
            run_id=None if stage is None else str(run),
            stage=stage,
            duration=5,
            hypothesis="As planned" if run == 1 else "As edited",
            journal=(seen.history[0],),
            results=(refused,),
        )._replace(**fields)
        seen.samples += [sample._replace(asked=at, answered=at) for at in range(began, began + 10)]
        add_traffic(seen, began, stage, step)
    seen.request_counts = [Count("requests", 90, 100, 20)]
    seen.outcome_counts = [Count("outcomes", 100, 100)]
    seen.screens = {"status": f"{OUTAGE}\nbot  Idle"}
    for place in promises.KEEP_NONE:
        seen.texts[place].add("Nothing of any user's.")
    for place in promises.KEEP_EXCHANGES:
        seen.texts[place].update(f"[redacted] harmless.{name}" for name in SECRETS)
    return seen


def add_traffic(seen, began, stage, step):
    for number in range(250):
        at, user = began + number / 25, f"user-{number % 10}"
        model = "v2" if step == Step.PROMOTED or (stage and number % 2) else "v1"
        answer = Answer("router-1", user, at, at + 0.01, model, large=number == 0)
        if step in (Step.DEAD_UNWATCHED, Step.DEAD_IN_BAKE):
            answer = answer._replace(model=None if number < 20 else "v1")
        elif number % 50 == 49:
            answer = answer._replace(model="v1", continues=Conversation(user, "v1", 0))
        seen.answers.append(answer)
        seen.calls.append(ModelCall(at, answer.model, user))
        if step == Step.HUNG_IN_SHADOW:
            seen.calls.append(ModelCall(at, "v2", user, mirrored=True))


def changed(records, step, first=5, last=5.01, **fields):
    """Doctors the records of these seconds of a step."""

    def doctor(seen):
        found = getattr(seen, records)
        for index, record in enumerate(found):
            at = record.began if records == "answers" else record[0]
            if first <= at - BEGAN[step] < last:
                found[index] = record._replace(**fields)

    return doctor


def replaced(**fields):
    return lambda seen: vars(seen).update(fields)


def written(place, text):
    return lambda seen: seen.texts[place].add(text)


def reworded(**fields):
    def doctor(seen):
        seen.history[0] = seen.history[0].replace(**fields)
        seen.samples = [each._replace(journal=(seen.history[0],)) for each in seen.samples]

    return doctor


def without(records, is_dropped):
    def doctor(seen):
        setattr(seen, records, [each for each in getattr(seen, records) if not is_dropped(each)])

    return doctor


DOCTORED = {
    "1. a shadow's answer": changed("answers", Step.EDITED, mirrored=True),
    "1. a request waits for its copy": changed("answers", Step.HUNG_IN_SHADOW, ended=9),
    "1. a copy acts": changed("calls", Step.HUNG_IN_SHADOW, acts=True),
    "1. a copy is stored": changed("calls", Step.HUNG_IN_SHADOW, stores=True),
    "1. nothing was mirrored": without("calls", lambda call: call.mirrored),
    "1. status counts no acts": changed("samples", Step.HUNG_IN_SHADOW, 0, 10, warnings=()),
    "2. a user changes arm": changed("answers", Step.EDITED, model="v1"),
    "2. a turn fails": changed("answers", Step.EDITED, 5.95, 5.99, model=None),
    "2. nobody conversed": without("answers", lambda answer: answer.continues),
    "3. an edit reaches the run": changed("samples", Step.ALONE, hypothesis="As edited"),
    "3. a run begins again": changed("samples", Step.ALONE, run_id="another"),
    "3. status is silent": changed("samples", Step.EDITED, 0, 10, warnings=()),
    "4. a stage ends early": changed("samples", Step.EDITED, 0, 10, duration=60),
    "4. a win with no outcomes": changed("samples", Step.NO_OUTCOMES, 5, 10, won=True),
    "4. a promotion with no win": changed("samples", Step.PROMOTED, 0, 10, won=False),
    "4. a promotion moves nobody": changed("answers", Step.PROMOTED, model="v1"),
    "5. a winner stays": changed("samples", Step.HUNG_IN_CANARY, 10, 20, phase="Holding"),
    "5. it had not won": changed("samples", Step.HUNG_IN_CANARY, 0, 10, won=False),
    "6. a rollback waits": changed("samples", Step.DRILL, 0, 10, phase="Holding"),
    "6. a candidate is revived": changed("calls", Step.OUT, model="v2"),
    "6. a stale command has no result": replaced(stale_commands=["old", "other"]),
    "6. a push lifts a veto": changed("samples", Step.VETOED, 10, 20, vetoed=False),
    "6. a vetoed version is called": changed("calls", Step.VETOED, model="v2"),
    "7. a request fails": changed("answers", Step.OUT, model=None),
    "7. a request is slow": changed("answers", Step.OUT, ended=BEGAN[Step.OUT] + 8),
    "7. a restart forgets the split": changed("answers", Step.ALONE, 0, 10, model="v1"),
    "7. ready with no routing": replaced(health_with_no_routing=200),
    "8. a line is lost": lambda seen: seen.history.pop(0),
    "8. lines are out of order": lambda seen: seen.history.reverse(),
    "8. a line is misdated": reworded(time=420),
    "8. a decision has no numbers": reworded(message="Rolled back."),
    "8. a notice is lost": lambda seen: seen.notices.pop(0),
    "9. no trip": changed("answers", Step.DEAD_UNWATCHED, 0, 10, model=None),
    "9. no trip in a bake": changed("answers", Step.DEAD_IN_BAKE, 0, 2, model=None),
    "9. a bake misses it": changed("samples", Step.DEAD_IN_BAKE, 10, 20, phase="Promoted"),
    "9. it never died": changed("answers", Step.DEAD_UNWATCHED, 0, 10, model="v2"),
    "10. a request goes to what is gone": changed("answers", Step.GONE, model=None),
    "10. a rolled-back version stands in": changed("answers", Step.GONE, model="v2"),
    "10. a failover is not shown": changed("samples", Step.GONE, 0, 10, ready_message=""),
    "10. Ready while clients fail": changed("samples", Step.DEAD_ALONE, 0, 10, ready=True),
    "10. Ready flaps": changed("samples", Step.DEAD_ALONE, ready=True),
    "10. Ready never returns": changed("samples", Step.DEAD_ALONE, 10, 20, ready=False),
    "10. a screen buries it": replaced(screens={"status": f"bot  Idle\n{OUTAGE}"}),
    "10. nobody is told": lambda seen: seen.notices.pop(1),
    "10. nobody is told of its end": lambda seen: seen.notices.pop(2),
    "10. a false alarm": changed("samples", Step.ALONE, outage="ClientsFailing"),
    "11. a key is stored": written("database", SECRETS["provider"]),
    "11. a judge gets half a key": written("judge", SECRETS["bearer"][:8]),
    "11. a token is logged": written("logs", "Bearer t0ken"),
    "11. viewers see an answer": written("Events", "harmless.card"),
    "11. nothing was captured": lambda seen: seen.texts.update(captures={"[]"}),
    "11. no log was read": lambda seen: seen.texts.pop("logs"),
    "Stored counts fall short": replaced(request_counts=[Count("requests", 90, 100, 5)]),
    "Stored counts are too high": replaced(request_counts=[Count("requests", 101, 100, 5)]),
    "Each outcome, but one twice": replaced(outcome_counts=[Count("outcomes", 101, 100)]),
}


def test_a_good_run_keeps_every_promise():
    findings = promises.check(good_run())
    assert not promises.broken(findings), "\n".join(promises.report(findings))


def test_a_run_that_saw_nothing_keeps_none():
    assert promises.broken(promises.check(Observations())) == list(promises.PROMISES)


@pytest.mark.parametrize("fault", DOCTORED)
def test_a_doctored_run_breaks_its_promise(fault):
    (promise,) = (name for name in promises.PROMISES if name.split()[0] == fault.split()[0])
    seen = good_run()
    DOCTORED[fault](seen)
    assert promises.broken(promises.check(seen, [promise])) == [promise]


def test_every_promise_is_doctored():
    assert {fault.split()[0] for fault in DOCTORED} == {p.split()[0] for p in promises.PROMISES}
