"""Interleaving against a split test, under clicks that favour the top of a list.

    python -m benchmarks.interleaving

A ranker orders ten items by their appeal plus noise; the better one has less. The candidate's
noise is its own, as for a new model, or mostly stable's, as for a revision. A user looks at
position k with chance 1/k, and clicks by the item's appeal and by their own readiness to click,
which differs a great deal between users. Lists are merged by the router's own team draft.
"""

import random as draft_coins

import numpy as np

from rampgate.responses.interleave import team_draft
from rampgate.routing import stage_cohort
from rampgate.stats.accumulate import add_units
from rampgate.stats.estimate import compare
from rampgate.stats.sequential import log_likelihood_ratio, win_level
from rampgate.stats.sums import Sums
from tests.support.decisions import SimulatedService, canary, plan_of

ITEMS, SHOWN, QUERIES, LISTS = 30, 10, 3, 150_000
ATTENTION = 1 / np.arange(1, SHOWN + 1)
SHARED_NOISE = {"a new model": 0.0, "a revision": 0.9, "a small revision": 0.99}
PLAN = plan_of({"interleave": {"percent": 50, "jsonPath": "$.items"}}, canary(50))


def lists(random, noise, shared):
    """The appeal at each position of stable's, the candidate's and the merged list, and whose
    item is there in the merged one: -1 for stable's, 1 for the candidate's."""
    quality = random.normal(size=(LISTS, ITEMS))
    appeal = 1 / (1 + np.exp(2 - quality))
    errors, own = random.normal(size=(2, LISTS, ITEMS))
    scores = quality + errors, quality + noise * (shared * errors + np.sqrt(1 - shared**2) * own)
    orders = [np.argsort(-score)[:, :SHOWN] for score in scores]
    coins = draft_coins.Random(0)
    drafts = [team_draft(a, b, coins) for a, b in zip(*(o.tolist() for o in orders), strict=True)]
    merged = np.array([[item for item, _ in draft] for draft in drafts])
    teams = np.array([[0 if arm is None else 2 * arm - 1 for _, arm in d] for d in drafts])
    return [np.take_along_axis(appeal, order, axis=1) for order in (*orders, merged)], teams


def clicks(random, appeal, users, teams=None):
    """Each user's clicks, or with `teams`, how many more went to the candidate's items."""
    asks = random.geometric(1 / QUERIES, users)
    user, shown = np.repeat(np.arange(users), asks), random.integers(0, LISTS, asks.sum())
    chance = appeal[shown] * ATTENTION * random.beta(1, 1.5, users)[user, None]
    clicked = random.random(chance.shape) < chance
    return np.bincount(
        user, (clicked if teams is None else clicked * teams[shown]).sum(axis=1)
    ), asks


def users_to_win_interleaved(random, merged, teams, most):
    service = SimulatedService(PLAN)
    votes = np.zeros(2, int)
    users = 0
    stage = service.look().run
    while users < most:
        batch = max(users // 20, 50)
        leads = clicks(random, merged, batch, teams)[0]
        users += batch
        votes += (leads < 0).sum(), (leads > 0).sum()
        service.know(votes={stage_cohort(0): tuple(votes.tolist())})
        service.run = stage
        if "it won" in service.look().message:
            return users
    return np.inf


def users_to_win_split(random, stable, candidate):
    """On clicks per query, and sized for the very effect that there is, which flatters it."""
    effect = 0.4 * ((candidate - stable) @ ATTENTION).mean()
    arms = (Sums(), Sums())
    users = 0
    while True:
        batch = max(users // 40, 100)
        for sums, appeal in zip(arms, (stable, candidate), strict=True):
            total, asks = clicks(random, appeal, batch)
            add_units(sums, asks.astype(float), total)
        estimate = compare(*arms)
        users += 2 * batch
        if log_likelihood_ratio(estimate.difference, estimate.variance, effect) >= win_level(0.05):
            return users


def against_a_split(name, runs=100):
    random = np.random.default_rng(9)
    (stable, candidate, merged), teams = lists(random, 0.85, SHARED_NOISE[name])
    gain = (candidate @ ATTENTION).mean() / (stable @ ATTENTION).mean() - 1
    ours = np.median([users_to_win_interleaved(random, merged, teams, 1e6) for _ in range(runs)])
    split = np.median([users_to_win_split(random, stable, candidate) for _ in range(runs)])
    print(
        f"{name}, clicks {gain:+.1%}: median users to win, {ours:,.0f} interleaved and "
        f"{split:,.0f} split, {split / ours:.1f}x"
    )


def main():
    random = np.random.default_rng(8)
    runs = 1000
    (_, _, merged), teams = lists(random, 1.0, 0.0)
    wins = sum(users_to_win_interleaved(random, merged, teams, 5000) < np.inf for _ in range(runs))
    print(f"equal rankers, up to 5,000 users: false wins in {wins / runs:.1%} of {runs} runs")
    for name in SHARED_NOISE:
        against_a_split(name)


if __name__ == "__main__":
    main()
