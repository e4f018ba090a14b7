"""Three runs of one candidate: rolled back by chosen, rolled back by a guardrail, and promoted."""

import time

from rampgate.routing import routing_of
from tests.faults import promises
from tests.faults.audit import audit
from tests.faults.injector import FaultInjector
from tests.faults.load import Application, Clients, Models
from tests.faults.observations import CheckResults, StatusWatcher, measure_until
from tests.faults.promises import COUNTS, EVIDENCE, FIXED_PLAN, GUARDRAILS, ROLLBACK, SERVING
from tests.support.processes import eventually

SECONDS_A_ROUND = 15
WINDOW = 3
BUSY_AGAIN = 8
"""A router's loss is reckoned from its recent traffic, which an audit interrupts."""
SHADOW, FIRST_CANARY, VERDICT, APPROVAL = range(4)


def policy(hypothesis, seconds):
    duration = f"{seconds:g}s"
    sales = {"event": "sale", "window": f"{WINDOW}s", "aggregate": "any"}
    return {
        "hypothesis": hypothesis,
        "unit": {"header": "x-user-id"},
        "primary": {"name": "sales", "outcome": sales, "better": "higher", "effect": "15pp"},
        "guardrails": [{"name": "errors", "errors": {}, "margin": "10pp"}],
        "stages": [
            {"shadow": {"percent": 100, "duration": duration}},
            {"canary": {"percent": 20, "duration": duration}},
            {"canary": {"percent": 50, "duration": duration}},
            {"approval": {}},
        ],
        "interval": "500ms",
    }


class Scenario:
    def __init__(self, installation, stack, seed, minutes, say):
        self.installation = installation
        self.results = CheckResults()
        self._stack = stack
        self._say = say
        self.faults = FaultInjector(installation, seed, say)
        self.application = stack.enter_context(Application(installation, seed))
        self.models = Models(stack, self.application)
        self.clients = Clients(installation.routers, seed)
        self.watcher = stack.enter_context(StatusWatcher(installation))
        rounds = max(round(minutes * 60 / SECONDS_A_ROUND), 1)
        self._rounds = [len(range(place, rounds, 4)) for place in (2, 1, 0, 3)]
        """In the first run's three stages, and in the last run."""
        self._policy = policy("As planned", max(10, SECONDS_A_ROUND * rounds // 4))
        self.run_began = 0.0

    def run(self):
        self._begin()
        self._first_run()
        self._lose_a_router_in_an_outage()
        rolled_back = self._roll_back_in_an_outage()
        self._retry(rolled_back)
        self._retry(self._hang_the_candidate())
        self._last_run()
        for check in promises.AFTERWARDS:
            check(self)

    def _begin(self):
        self.faults.wrong_clocks()
        self._apply()
        processes = self.installation.controllers + self.installation.routers
        for process in processes:
            process.launch()
        for process in processes:
            process.await_ready()
        self._await_run(1)
        self._stack.enter_context(self.clients)

    def _first_run(self):
        with self._hung("hung in shadow"):
            time.sleep(2 * promises.SLOW)
        self.faults.run_rounds(self._rounds[SHADOW])
        self._reach(FIRST_CANARY)
        self._policy = policy("As edited", 3)
        self._apply()
        self.faults.run_rounds(self._rounds[FIRST_CANARY])
        self._reach(VERDICT)
        said = " ".join(self.installation.status().warnings)
        self.results.record(FIXED_PLAN, "next run" in said, f"after an edit, status says: {said}")
        self.faults.run_rounds(self._rounds[VERDICT])
        audit(self)
        time.sleep(BUSY_AGAIN)
        self.faults.kill_a_router()

    def _lose_a_router_in_an_outage(self):
        self._say("A router dies with evidence that it could not deliver, and all else is down")
        installation = self.installation
        faults = self.faults
        router = self.installation.routers[0]
        time.sleep(BUSY_AGAIN)
        with faults.cut(installation.routers, "controllers", "refusing"), faults.database_killed():
            time.sleep(6)
            with faults.cut(installation.routers, "API server", "refusing"):
                with faults.killed(router):
                    pass
                self._serves_from_its_cache(router)
        count = audit(self)
        self.results.record(COUNTS, count.stored < count.seen, "the killed router lost evidence")
        status = measure_until(installation.status, lambda status: "is missing" in status.message)
        self.results.record(COUNTS, "is missing" in status.message, f"status: {status.message}")

    def _serves_from_its_cache(self, router):
        began = time.time()
        fresh = self.installation.router("router-3")
        fresh.links["API server"].set("refusing")
        fresh.launch()
        code = eventually(fresh.health)
        fresh.kill()
        self.results.record(SERVING, code == 503, f"a router with no routing answers {code}")
        models = {a.model for a in self._answers_since(began) if a.router == router.name}
        text = f"a router that restarted alone served {sorted(filter(None, models))}"
        self.results.record(SERVING, models >= {"v1", "v2"}, text)

    def _roll_back_in_an_outage(self):
        self._say("A rollback, with no controller and no database")
        installation = self.installation
        faults = self.faults
        leader = installation.leader()
        follower = next(process for process in installation.controllers if process is not leader)
        with faults.database_paused():
            with faults.killed(follower), faults.paused(leader):
                time.sleep(1)
                sent = time.time()
                installation.tenant.command(rollback={"reason": "a drill"})
                time.sleep(3)
            status = measure_until(installation.status, lambda status: status.phase == "RolledBack")
        text = f"with the database frozen, status said: {status.message}"
        self.results.record(ROLLBACK, status.phase == "RolledBack", text)
        self._apply(stable="v2", candidate=None)
        installation.tenant.until(saying="which was rolled back")
        time.sleep(1)
        self._apply()
        installation.tenant.until()
        return sent

    def _hang_the_candidate(self):
        self._say("The candidate wins, the run is paused, and the candidate hangs")
        self._reach(APPROVAL)
        self.installation.tenant.command(pause={})
        self._apply(timeout="1s")
        self.installation.tenant.until(commands=None)
        with self._hung("hung in canary"):
            began = time.time()
            status = measure_until(
                self.installation.status, lambda status: status.phase == "RolledBack", 90
            )
        text = f"paused, after {time.time() - began:.0f} s: {status.message}"
        self.results.record(GUARDRAILS, status.phase == "RolledBack" and "errors" in text, text)
        ended = time.time()
        self._apply()
        time.sleep(2)
        self.application.reporting = False
        return ended

    def _last_run(self):
        self._say("No outcome is reported")
        self._reach(VERDICT)
        time.sleep(3 * WINDOW)
        status = self.installation.status()
        held = status.state.run.stage == VERDICT and not status.state.run.won
        self.results.record(EVIDENCE, held, f"with no outcomes, past its time: {status.message}")
        self.application.reporting = True
        self.faults.run_rounds(self._rounds[-1])
        self._reach(APPROVAL)
        audit(self)
        self.installation.tenant.command(approve={"run": 3})
        status = self._until(lambda status: status.phase == "Promoted")
        won = status.metrics[0].verdict == "won"
        self.results.record(EVIDENCE, won, status.message)
        time.sleep(1)
        began = time.time()
        time.sleep(2)
        answers = self._answers_since(began)
        old = [answer for answer in answers if answer.model != "v2"]
        self.results.none_of(EVIDENCE, old, answers, "answers after the promotion were not v2's")

    def _retry(self, rolled_back):
        """Until now, v2 must have had no call since the rollback."""
        with self.clients.resting():
            last = max(call.time for call in self.models.calls if call.model == "v2")
            late = max(last - rolled_back, 0)
            text = f"v2's last call came {late:.2f} s after a rollback"
            self.results.record(ROLLBACK, late < 1, text)
            run = self.installation.status().run
            self.run_began = time.time()
            self.application.new_run()
            self.installation.tenant.command(retry={"run": run})
            self._await_run(run + 1)

    def _await_run(self, number):
        """Until both routers follow it, so that every request from here on is this run's."""
        self._say(f"Run {number}")
        installation = self.installation
        self._until(lambda status: status.run == number and status.state.run.entered_at)
        revision = routing_of(installation.status()).revision
        eventually(
            lambda: installation.store.evidence.confirmed(installation.key, revision, time.time())
        )
        time.sleep(1)

    def _reach(self, stage):
        status = self._until(lambda status: status.state.run and status.stage.index >= stage)
        self._say(status.message)

    def _until(self, condition):
        def met():
            status = self.installation.status()
            assert condition(status), f"the scenario is stuck at: {status.message}"
            return status

        return eventually(met, timeout=120, interval=0.2)

    def _apply(self, stable="v1", candidate="v2", **options):
        backends = {"stable": {"name": stable, "url": self.models.urls[stable]}}
        if candidate:
            backends["candidate"] = {
                "name": candidate,
                "url": self.models.urls[candidate],
            } | options
        self.installation.tenant.apply(self._policy, **backends)

    def _hung(self, what):
        return self.faults.period(what, "v2", self.models.awake.clear, self.models.awake.set)

    def _answers_since(self, moment):
        return [answer for answer in self.clients.answers if answer.began >= moment]
