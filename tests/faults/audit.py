"""Reads what Rampgate has kept: its counts, its history, and each text that could hold a secret."""

import json
import re
import time

from sqlalchemy import MetaData, func, select

from rampgate.routing import CANARY
from rampgate.spec.state import CANDIDATE
from rampgate.store.tables import OutcomeRow
from tests.faults.observations import Count
from tests.faults.watcher import measure_until
from tests.support.tenant import NAME


def audit_counts(scenario):
    """With the clients at rest, so that both sides stand still."""
    with scenario.clients.resting():
        scenario.application.note("nobody", time.time(), 0)  # The feed is alive.
        status = scenario.installation.status()
        requests, outcomes = measure_until(
            lambda: _counts(scenario, status),
            lambda kinds: all(count.right for counts in kinds for count in counts),
        )
    scenario.seen.request_counts += requests
    scenario.seen.outcome_counts += outcomes
    read_stored_texts(scenario.installation, scenario.seen)


def _counts(scenario, status):
    installation = scenario.installation
    application = scenario.application
    evidence = installation.store.evidence.gather(installation.key, status.state.run, time.time())
    calls = [call for call in scenario.seen.calls if call.time >= scenario.run_began]
    live = [call for call in calls if call.first and not call.mirrored]
    lost = evidence.coverage.lost
    canary = evidence.cohorts[CANARY]
    of_run = f"of run {status.run}"
    to_v2 = [call for call in live if call.model == "v2"]
    users = {call.user for call in to_v2}
    requests = [
        Count(f"requests {of_run}", evidence.coverage.matched, len(live), lost),
        Count(f"calls to v2 {of_run}", canary.endings[CANDIDATE].total, len(to_v2), lost),
        Count(f"users of v2 {of_run}", canary.enrolled[CANDIDATE], len(users), lost),
    ]

    with installation.store.database.read() as connection:
        rows = connection.scalar(select(func.count()).select_from(OutcomeRow))
    sales = sum(sale.model == "v2" for sale in application.sales)
    missing = max(len(live) - evidence.coverage.matched, 0)
    bought = round(canary.metrics[0].arm(CANDIDATE).total)
    outcomes = [
        Count("acknowledged outcomes", rows, len(application.acknowledged)),
        Count(f"buyers from v2 {of_run}", bought, sales, min(missing, lost)),
    ]
    return requests, outcomes


def read_history(installation, seen):
    """Once it has caught up with the status, and its notices have had time to come."""
    last = installation.status().state.journal[-1]
    read = installation.store.history.read
    seen.history = measure_until(lambda: read(installation.key), lambda lines: last in lines)
    due = {line.id for line in seen.history if line.kind == "transition" or line.alert}
    # A sender that dies keeps its claim on a notice for a minute.
    seen.notices = measure_until(
        lambda: [request.headers["webhook-id"] for request in installation.webhook.received],
        due.issubset,
        timeout=90,
    )


def read_screens(installation, seen):
    for command in ("status", NAME), ("list",):
        seen.screens[f"rampgate {command[0]}"] = installation.tenant.cli(*command).stdout
    for page in "/", f"/rollouts/{installation.key}":
        main = installation.get(page).partition("<main")[2]
        seen.screens[f"the dashboard's {page}"] = re.sub("<[^>]*>", " ", main)


def read_stored_texts(installation, seen):
    """Newer captures push older ones out, so this is done several times."""
    with installation.store.database.read() as connection:
        tables = MetaData()
        tables.reflect(connection)
        for table in tables.sorted_tables:
            rows = connection.execute(select(table))
            seen.texts["database"].add("\n".join(repr(tuple(row)) for row in rows))
    for path in ("captures", "history", "report", "report?format=markdown"):
        seen.texts[path.partition("?")[0]].add(installation.get(f"{installation.api}/{path}"))


def read_sent_texts(installation, seen):
    seen.texts["Events"].add(json.dumps(installation.tenant.events()))
    for place, server in {"judge": installation.judge, "notices": installation.webhook}.items():
        seen.texts[place].update(request.body.decode() for request in server.received)
    seen.texts["logs"].update(process.log.text for process in installation.processes)
    seen.texts["routers' caches"].update(f.read_text() for f in installation.caches.iterdir())
    seen.credentials = installation.credentials
