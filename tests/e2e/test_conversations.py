"""Conversations of the official client live through a whole rollout, on two routers."""

import asyncio
import random
from collections import Counter
from contextlib import closing
from time import monotonic

import openai
import uvloop

from rampgate.app.standalone import StandaloneSettings, standalone
from rampgate.router.settings import RouterSettings
from rampgate.router.supervisor import Supervisor
from tests.support.responses_api import ResponsesApi
from tests.support.sockets import Server
from tests.support.standalone import resources

CONVERSATIONS = 200
POLICY = {
    "unit": {"header": "x-user-id"},
    "protocol": "openai",
    "guardrails": [{"name": "errors", "errors": {}, "margin": "20pp"}],
    "stages": [
        {"shadow": {"percent": 100, "duration": "4s"}},
        {"canary": {"percent": 20, "duration": "3s"}},
        {"canary": {"percent": 50, "duration": "3s"}},
    ],
    "interval": "200ms",
}
LOOPBACK = ("127.0.0.1", 0)


class Conversation:
    def __init__(self, user):
        self.user, self.last, self.turns, self.models = str(user), openai.omit, 0, set()

    def go_on(self, client, stream):
        answer = client.responses.create(
            model="m",
            input="Hi",
            previous_response_id=self.last,
            stream=stream,
            extra_headers={"x-user-id": self.user},
        )
        if stream:
            answer = list(answer)[-1].response
        self.last, self.turns = answer.id, self.turns + 1
        self.models.add(answer.model)
        assert answer.output_text == f"Turn {self.turns}."


def converse(addresses, statuses):
    """The first conversations last from the shadow until after the promotion. Others begin all
    the while, or the candidate would have nobody to serve. Gives the turns at each stage."""
    clients = [openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) for url in addresses]
    chance, turns = random.Random(1), Counter()
    first = [Conversation(user) for user in range(CONVERSATIONS)]
    later = []

    def take_turn(conversation):
        status = statuses[-1]
        turns[
            "promoted" if status.phase == "Promoted" else status.stage and status.stage.index
        ] += 1
        assert status.phase != "RolledBack", status.message
        conversation.go_on(chance.choice(clients), stream=chance.random() < 0.5)

    for conversation in first:
        take_turn(conversation)
    deadline = monotonic() + 120
    while statuses[-1].phase != "Promoted":
        assert monotonic() < deadline, statuses[-1].message
        later.append(Conversation(CONVERSATIONS + len(later)))
        for conversation in (later[-1], chance.choice(later), chance.choice(first)):
            take_turn(conversation)
    for conversation in first + later[-100:]:
        take_turn(conversation)
        assert chance.choice(clients).responses.retrieve(conversation.last).id == conversation.last
    for client in clients:
        client.close()
    assert all(len(conversation.models) == 1 for conversation in first + later)
    assert any(conversation.models == {"v2"} for conversation in later)
    return turns


async def rollout(folder, stable, candidate):
    backends = {"stable": stable, "candidate": candidate}
    file = folder / "rollout.yaml"
    file.write_text(resources(POLICY, backends))
    settings = StandaloneSettings(file, LOOPBACK, LOOPBACK, f"sqlite:///{folder}/rampgate.db")
    async with standalone(settings) as first:
        source, statuses = first.source, []
        second = Supervisor(RouterSettings(key=source.key, listen=LOOPBACK, controller=first.admin))
        to_first = source._publish

        def publish(status):
            statuses.append(status)
            to_first(status)
            second.publish(status)

        source.follow(publish)
        async with second:
            while not statuses[-1].stage:
                await asyncio.sleep(0.05)
            addresses = [first.router, "http://{}:{}".format(*second.address)]
            return await asyncio.to_thread(converse, addresses, statuses)


def test_no_turn_fails_through_a_shadow_two_ramp_steps_and_a_promotion(tmp_path):
    with closing(Server(ResponsesApi("v1"))) as v1, closing(Server(ResponsesApi("v2"))) as v2:
        backends = {"name": "v1", "url": v1.url}, {"name": "v2", "url": v2.url}
        turns = uvloop.run(rollout(tmp_path, *backends))
    assert all(turns[stage] >= 30 for stage in (0, 1, 2, "promoted")), turns
