"""kubectl's current context, as the scenario's steps use it."""

import json
import subprocess
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import eventually, rampgate
from tests.support.programs import program

HERE = Path(__file__).parent
PATIENCE = 300


def say(text):
    print(f"{time.strftime('%T')} {text}", flush=True)


def run(*command, stdin=None, check=True, env=None):
    words = list(map(str, command))
    done = subprocess.run(words, input=stdin, env=env, capture_output=True, text=True)
    assert not (check and done.returncode), f"{' '.join(words)}: {done.stdout}{done.stderr}"
    return done.stdout


def kubectl(*arguments, **options):
    return run("kubectl", *arguments, **options)


def as_list(*items):
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items})


def wait_for(condition):
    return eventually(condition, PATIENCE, 1)


class Namespace:
    """Each holds at most one rollout, `bot`."""

    def __init__(self, name):
        self.name = name

    def create(self, pod_security="restricted"):
        kubectl("create", "namespace", self.name)
        level = f"pod-security.kubernetes.io/enforce={pod_security}"
        kubectl("label", "namespace", self.name, level)
        self.kubectl("create", "configmap", "code", f"--from-file={HERE / 'pod.py'}")

    def delete(self):
        """Its pods go first, or Kubernetes would sit out half of the routers' grace period."""
        self.kubectl("delete", "mr/bot", "--wait=false", check=False)
        unblock = '-p={"metadata":{"finalizers":null}}'
        self.kubectl("patch", "mr/bot", "--type=merge", unblock, check=False)
        self.kubectl("delete", "deployments,pods", "--all", "--wait=false")
        wait_for(lambda: not self.items("pods"))
        kubectl("delete", "namespace", self.name, "--ignore-not-found", "--wait=false")

    def await_deletion(self):
        kubectl("wait", "--for=delete", f"namespace/{self.name}", f"--timeout={PATIENCE}s")

    def kubectl(self, *arguments, **options):
        return kubectl("-n", self.name, *arguments, **options)

    def helm(self, *arguments, **options):
        return run(program("helm"), "-n", self.name, *arguments, **options)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "-o=json"))

    def items(self, *what):
        return self.get(*what)["items"]

    def cli(self, verb, *arguments, status=0):
        done = rampgate(verb, "bot", *arguments, "-n", self.name, timeout=PATIENCE)
        assert done.returncode == status, f"rampgate {verb}: {done.stdout}{done.stderr}"
        return done.stdout + done.stderr

    def status(self):
        """With each condition's truth under its type."""
        rollout = self.get("modelrollout/bot")
        status = rollout["status"]
        current = status["observedGeneration"] == rollout["metadata"]["generation"]
        conditions = status.get("conditions", ())
        return status | {each["type"]: current and each["status"] == "True" for each in conditions}

    def until(self, **fields):
        def matching():
            status = self.status()
            shown = {name: status.get(name) for name in (*fields, "message", "warnings")}
            assert all(shown[name] == value for name, value in fields.items()), shown
            return status

        return wait_for(matching)

    def rolled_out(self, deployment):
        """Until the new pods are ready, and the old ones are gone."""
        self.kubectl("rollout", "status", f"deploy/{deployment}", f"--timeout={PATIENCE}s")
        wait_for(lambda: "deletionTimestamp" not in self.kubectl("get", "pods", "-o=json"))

    def start(self, name, image, replicas, *arguments, **environment):
        """A Deployment of pod.py."""
        container = {
            "name": "main",
            "image": image,
            "command": ["python", "/code/pod.py", *arguments],
            "env": [{"name": name, "value": value} for name, value in environment.items()],
            "volumeMounts": [{"name": "code", "mountPath": "/code"}],
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            },
        }
        if arguments[0] == "model":
            container["readinessProbe"] = {"tcpSocket": {"port": 8000}, "periodSeconds": 1}
        pod = {
            "containers": [container],
            "volumes": [{"name": "code", "configMap": {"name": "code"}}],
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        }
        labels = {"app": name}
        template = {"metadata": {"labels": labels}, "spec": pod}
        spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
        body = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}}
        self.kubectl("apply", "-f-", stdin=json.dumps(body | {"spec": spec}))
        self.rolled_out(name)

    @contextmanager
    def counting_pods(self, selector):
        """Gives the number of pods after each change. One that is stopping still counts."""
        columns = '-o=jsonpath={.type} {.object.metadata.name} {.object.status.phase}{"\\n"}'
        command = ("get", "pods", "-l", selector, "--watch", "--output-watch-events", columns)
        counts, pods = [], set()

        def follow():
            for event, name, *phase in map(str.split, watch.stdout):
                has_ended = event == "DELETED" or phase in (["Succeeded"], ["Failed"])
                (pods.discard if has_ended else pods.add)(name)
                counts.append(len(pods))

        words = ["kubectl", "-n", self.name, *command]
        with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as watch:
            follower = threading.Thread(target=follow)
            follower.start()
            try:
                wait_for(lambda: counts)
                yield counts
                assert watch.poll() is None, "the watch of the pods ended early"
            finally:
                watch.terminate()
                follower.join()


SYSTEM = Namespace("rampgate-system")
CLIENTS = Namespace("rampgate-scenario-clients")


class Clients:
    """The load on one namespace's Service `bot`, from a pod in another."""

    def __init__(self, served):
        self._name, self._host = served.name, f"bot.{served.name}"

    def start(self, image, *more_ports):
        time.sleep(3)  # For a new Service to reach the nodes.
        CLIENTS.start(self._name, image, 1, "load", self._host, *more_ports)
        wait_for(self.result)

    def stop(self):
        self.check()
        say(f"Requests: {self.result()['counts']}")
        CLIENTS.kubectl("delete", f"deploy/{self._name}")

    def result(self):
        return json.loads(CLIENTS.kubectl("logs", f"deploy/{self._name}", "--tail=1") or "{}")

    def check(self):
        """That they are still being answered, and that no request has failed."""
        before = self.result()["counts"]["answered"]
        eventually(lambda: self.result()["counts"]["answered"] > before, 30, 0.5)
        result = self.result()
        assert not result["failures"], json.dumps(result, indent=1)
        [pod] = CLIENTS.items("pods", f"-l=app={self._name}")
        assert not pod["status"]["containerStatuses"][0]["restartCount"], "the counts began again"

    def answers(self, namespace=None):
        """What forty users get, here or from another namespace's Service."""
        host = f"bot.{namespace.name}" if namespace else self._host
        command = ("python", "/code/pod.py", "arms", host)
        return json.loads(CLIENTS.kubectl("exec", f"deploy/{self._name}", "--", *command))

    def all_get(self, namespace=None, **fields):
        def matching():
            answers = self.answers(namespace)
            assert not (others := [each for each in answers if each | fields != each]), others[0]
            return answers[0]

        return eventually(matching, 60, 1)
