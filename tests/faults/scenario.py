"""What happens in a fault run. It only acts and waits: `promises.py` does all the judging.

Run 1 meets most of the drawn faults, and is rolled back by a person during an outage.
Run 2 wins, hangs, and is rolled back by a guardrail. Then backups are restored.
Run 3 is vetoed, and gives way to a push.
Run 4 dies while the controllers are down.
Run 5 is promoted, and dies in its bake.
Last, a new stable version goes away, and the one before it dies.
"""

import contextlib
import time
from functools import partial

from rampgate.routing import routing_of
from rampgate.spec.reasons import Reason
from tests.faults import audit
from tests.faults.application import Application
from tests.faults.clients import Clients
from tests.faults.injector import FaultInjector, between
from tests.faults.models import Models
from tests.faults.observations import Observations, Step
from tests.faults.promises import SLOW
from tests.faults.watcher import StatusWatcher, is_ready, measure_until
from tests.support.processes import eventually

SECONDS_A_ROUND = 15
WINDOW = 3
BUSY_AGAIN = 8
"""A router's loss is reckoned from its recent traffic, which an audit interrupts."""
SHADOW, FIRST_CANARY, VERDICT, APPROVAL = range(4)


def policy(hypothesis, seconds):
    duration = f"{seconds:g}s"
    sales = {"event": "sale", "window": f"{WINDOW}s", "aggregate": "any"}
    judge = {"question": "Is it polite?", "sample": 3}
    return {
        "hypothesis": hypothesis,
        "unit": {"header": "x-user-id"},
        "primary": {"name": "sales", "outcome": sales, "better": "higher", "effect": "15pp"},
        "guardrails": [
            {"name": "errors", "errors": {}, "margin": "10pp"},
            {"name": "polite", "judge": judge, "margin": "40pp", "action": "warn"},
        ],
        "stages": [
            {"shadow": {"percent": 100, "duration": duration}},
            {"canary": {"percent": 20, "duration": duration}},
            {"canary": {"percent": 50, "duration": duration}},
            {"approval": {}},
        ],
        "capture": {"redact": ["$.metadata.name"]},
        "interval": "500ms",
    }


class Scenario:
    def __init__(self, installation, stack, seed, minutes, say):
        self.installation = installation
        self.seen = seen = Observations()
        self.application = stack.enter_context(Application(installation, seed))
        self.models = Models(stack, self.application, seen.calls)
        self.clients = Clients(installation.routers, seed, seen.answers)
        self.faults = FaultInjector(
            installation, self.clients, self.application, seen.periods, seed, say
        )
        self.run_began = 0.0
        self._tenant = installation.tenant
        self._stack = stack
        self._say = say
        stack.enter_context(StatusWatcher(installation, seen))
        rounds = max(round(minutes * 60 / SECONDS_A_ROUND), 1)
        self._rounds = [len(range(place, rounds, 4)) for place in (2, 1, 0, 3)]
        """In the first run's three stages, and in the last run."""
        self._policy = policy("As planned", max(20, SECONDS_A_ROUND * rounds // 4))
        self._candidate = {"body": {"temperature": 0}}
        self._until_retry = contextlib.ExitStack()

    def run(self):
        self._begin()
        self._crowd_a_shadow_that_hangs()
        self._ramp_through_faults()
        self._lose_a_router_in_an_outage()
        self._roll_back_in_an_outage()
        self._retry()
        self._restore(*self._hang_a_winner())
        self._retry()
        self._push_past_a_veto()
        self._die_with_no_controller()
        self._retry()
        self._promote()
        self._die_in_the_bake()
        self._lose_a_new_stable()
        self._lose_the_last_version()
        audit.read_history(self.installation, self.seen)
        audit.read_stored_texts(self.installation, self.seen)
        audit.read_sent_texts(self.installation, self.seen)

    def _begin(self):
        self.faults.wrong_clocks()
        self._apply()
        for process in self.installation.processes:
            process.launch()
        for process in self.installation.processes:
            process.await_ready()
        self._await_run(1)
        self._stack.enter_context(self.clients)

    def _crowd_a_shadow_that_hangs(self):
        faults = self.faults
        one, other = self.installation.routers
        with (
            faults.idle_connections(other),
            faults.large_bodies(one),
            self._hung(Step.HUNG_IN_SHADOW),
        ):
            time.sleep(2 * SLOW)

    def _ramp_through_faults(self):
        self.faults.run_rounds(self._rounds[SHADOW])
        self._reach(FIRST_CANARY)
        with self.faults.period(Step.EDITED, "policy"):
            self._policy = policy("As edited", 3)
            self._apply()
            self.faults.run_rounds(self._rounds[FIRST_CANARY])
            self._reach(VERDICT)
            time.sleep(1)
        self.faults.run_rounds(self._rounds[VERDICT])
        audit.audit_counts(self)
        time.sleep(BUSY_AGAIN)
        self.faults.kill_a_router()

    def _lose_a_router_in_an_outage(self):
        self._say("A router dies with evidence that it could not deliver, and all else is down")
        faults = self.faults
        routers = self.installation.routers
        time.sleep(BUSY_AGAIN)
        with faults.cut(routers, "controllers", "refusing"), faults.database_killed():
            time.sleep(6)
            with faults.cut(routers, "API server", "refusing"):
                with faults.killed(routers[0]):
                    pass
                with faults.period(Step.ALONE, routers[0].name):
                    self._start_a_router_with_no_cache()
                    self._serve(100)
        audit.audit_counts(self)
        self._wait(lambda status: "is missing" in status.message)

    def _start_a_router_with_no_cache(self):
        fresh = self.installation.router("router-3")
        fresh.links["API server"].set("refusing")
        fresh.launch()
        self.seen.health_with_no_routing = eventually(fresh.health)
        fresh.kill()

    def _roll_back_in_an_outage(self):
        faults = self.faults
        leader = self.installation.leader()
        follower = next(each for each in self.installation.controllers if each is not leader)
        with faults.logs_stalled(), faults.database_paused(), faults.period(Step.DRILL, "v2"):
            with faults.killed(follower), faults.paused(leader):
                time.sleep(1)
                self._tenant.command(rollback={"reason": "a drill"})
                self._keep_out()
                time.sleep(3)
            self._wait(lambda status: status.phase == "RolledBack")
        self._tenant.apply(self._policy, stable=self._backend("v2", "candidate") | self._candidate)
        self._tenant.until(saying="which was rolled back")
        time.sleep(1)
        self._apply()
        self._tenant.until()

    def _hang_a_winner(self):
        """Gives backups of the database and the status, from before its rollback."""
        self._reach(APPROVAL)
        self._tenant.command(pause={})
        self._apply(timeout="1s")
        status = self._tenant.until(commands=None)
        dump = self.installation.dump_database()
        with self.faults.backfill("beside a rollback"), self._hung(Step.HUNG_IN_CANARY):
            self._wait(lambda status: status.phase == "RolledBack", 90)
            self._keep_out()
        self._apply()
        self._tenant.until()
        return dump, status

    def _restore(self, dump, status):
        installation = self.installation
        with self.faults.period("restored from a backup", "PostgreSQL"), self._no_controller():
            installation.restore_database(dump)
        self.application.send_all_again()
        audit.read_history(installation, self.seen)
        one, other = installation.controllers
        with self.faults.period("restored from a backup", "status"):
            with self.faults.paused(one), self.faults.paused(other):
                installation.restore_status(status)
                self._serve(150)
            self._until(lambda status: status.phase == "RolledBack")

    def _push_past_a_veto(self):
        """Run 2's pause still stands, so run 3 has not begun its first stage."""
        self._tenant.command(veto={"reason": "not today"}, resume={})
        self._tenant.until(commands=None)
        with self.faults.period(Step.VETOED, "v2"):
            self._candidate = {"body": {"temperature": 1}}
            self._apply()
            self._until(lambda status: status.run == 4)
            self._serve(200)
        self._tenant.command(veto={"lift": True})
        self._await_run(4)
        self._reach(FIRST_CANARY)
        self._send_stale(rollback={"id": "of-run-3", "run": 3, "version": "v2"})

    def _die_with_no_controller(self):
        self._reach(VERDICT)
        with self.faults.period(Step.DEAD_UNWATCHED, "v2"):
            with self._no_controller():
                self.models.dead.add("v2")
                self._serve(600)
            self._wait(lambda status: status.phase == "RolledBack")
            self._keep_out()
        self.models.dead.clear()
        time.sleep(2)
        self.application.reporting = False

    def _promote(self):
        self._reach(VERDICT)
        with self.faults.period(Step.NO_OUTCOMES, "application"):
            time.sleep(3 * WINDOW)
        self.application.reporting = True
        self.faults.run_rounds(self._rounds[-1])
        self._reach(APPROVAL)
        audit.audit_counts(self)
        self._send_stale(approve={"id": "of-run-2", "run": 2, "stage": APPROVAL})
        self._tenant.command(approve={"run": 5, "stage": APPROVAL})
        self._until(lambda status: status.phase == "Promoted")
        time.sleep(1)
        with self.faults.period(Step.PROMOTED, "v2"):
            self._serve(300)

    def _die_in_the_bake(self):
        with self._dead(Step.DEAD_IN_BAKE, "v2"):
            self._serve(300)
            self._wait(lambda status: status.phase == "RolledBack")
            self._keep_out()

    def _lose_a_new_stable(self):
        link = self.installation.network.link(lambda: [self.models.ports["v3"]])
        self._serve_alone(self._backend("v3", "stable", link.port))
        with self.clients.resting():
            link.set("refusing")
            self.clients.give_up_conversations("v3")
        with self.faults.period(Step.GONE, "v3"):
            self._serve(200)
            self._wait(partial(_is_announced, Reason.FAILED_OVER))

    def _lose_the_last_version(self):
        self._serve_alone(self._backend("v1", "stable"))
        with self._dead(Step.DEAD_ALONE, "v1"):
            self._wait(partial(_is_announced, Reason.CLIENTS_FAILING))
            audit.read_screens(self.installation, self.seen)
        self._wait(is_ready, 120)
        self._serve(100)

    def _serve_alone(self, stable):
        self._tenant.apply(self._policy, stable=stable)
        self._tenant.until(serving=stable["name"])
        self._wait(is_ready, 120)
        self._serve(100)

    def _keep_out(self):
        """v2 has just been rolled back."""
        self._until_retry.enter_context(self.faults.period(Step.OUT, "v2"))

    def _retry(self):
        self._serve(100)
        with self.clients.resting():
            self._until_retry.close()
            run = self.installation.status().run
            self.run_began = time.time()
            self.application.new_run()
            self.clients.give_up_conversations("v2")
            self._tenant.command(retry={"run": run})
            self._await_run(run + 1)

    def _send_stale(self, **command):
        self.seen.stale_commands += [each["id"] for each in command.values()]
        self._tenant.command(**command)
        self._tenant.until(commands=None)

    def _await_run(self, number):
        """Until both routers follow it, so that every request from here on is this run's."""
        self._say(f"Run {number}")
        installation = self.installation

        def has_begun(status):
            return status.run == number and (status.state.run.entered_at or status.state.run.paused)

        revision = routing_of(self._until(has_begun)).revision
        eventually(
            lambda: installation.store.evidence.confirmed(installation.key, revision, time.time())
        )
        time.sleep(1)

    def _reach(self, stage):
        status = self._until(lambda status: status.state.run and status.stage.index >= stage)
        self._say(status.message)

    def _until(self, condition):
        """For what the rest of the scenario needs."""

        def met():
            status = self.installation.status()
            assert condition(status), f"the scenario is stuck at: {status.message}"
            return status

        return eventually(met, timeout=180, interval=0.2)

    def _wait(self, condition, timeout=45):
        """For what a check will miss if it does not come. The watcher has seen it too."""
        measure_until(self.installation.status, condition, timeout)
        now = time.time()
        eventually(lambda: self.seen.samples[-1].asked > now)

    def _serve(self, requests):
        """By count and not by time, so that a slow machine leaves the checks as much to see."""
        enough = len(self.seen.answers) + requests
        eventually(lambda: len(self.seen.answers) >= enough, timeout=120)

    def _backend(self, name, secret, port=None):
        headers = {"x-team": {"env": secret.upper()}}
        url = f"http://127.0.0.1:{port or self.models.ports[name]}"
        return {"name": name, "url": url, "headers": headers}

    def _apply(self, **options):
        candidate = self._backend("v2", "candidate") | self._candidate | options
        self._tenant.apply(self._policy, stable=self._backend("v1", "stable"), candidate=candidate)

    def _hung(self, step):
        awake = self.models.awake
        return self.faults.period(step, "v2", between(awake.clear, awake.set))

    def _dead(self, step, model):
        dead = self.models.dead
        return self.faults.period(step, model, between(partial(dead.add, model), dead.clear))

    @contextlib.contextmanager
    def _no_controller(self):
        one, other = self.installation.controllers
        with self.faults.killed(one), self.faults.killed(other):
            yield


def _is_announced(reason, status):
    return status.state.journal[-1].reason == reason
