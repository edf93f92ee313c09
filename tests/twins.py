"""Slow, obvious float64 twins of the SGD kernels, written from the formulas."""

from copy import deepcopy
from dataclasses import dataclass

import numpy as np


@dataclass
class User:
    """What a step needs to know of the user: R(u) with each w_j held fixed, and N(u)."""

    number: int
    weights: dict
    looked: list
    leave_out: bool = False


def user_vector(params, user):
    z = params["p"][user.number].copy()
    for j in user.looked:
        z += params["y"][j] / np.sqrt(len(user.looked))
    for j, weight in user.weights.items():
        z += weight * params["x"][j]
    return z


def error(params, user, item, rating, effects=()):
    biases = params["bu"][user.number] + params["bi"][item]
    time = sum(weight * params["t"][at] for at, weight in effects)
    return rating - biases - time - params["q"][item] @ user_vector(params, user)


def directions(params, penalties, user, item, rating, effects=()):
    """{(name, row): what one step adds to that row, over its learning rate}"""
    e, q = error(params, user, item, rating, effects), params["q"][item]
    pulls = {
        ("bu", user.number): e,
        ("bi", item): e,
        ("p", user.number): e * q,
        ("q", item): e * user_vector(params, user),
    }
    for j in user.looked:
        pulls["y", j] = e * q / np.sqrt(len(user.looked))
    for j, weight in user.weights.items():
        pulls["x", j] = e * q * weight
    for at, weight in effects:
        pulls["t", at] = e * weight
    return {
        (name, row): pull - penalties[name][row] * params[name][row]
        for (name, row), pull in pulls.items()
    }


def run_batch(params, rates, penalties, users, steps, written):
    """One batch. `steps` are (user, item, rating, effects) in the order that they are taken.

    Each user works on a private copy of x and y. The copies are merged afterwards: y user by user,
    and x in the order of the (user, item) pairs in `written`.
    """
    start = deepcopy(params)
    private = {u: params | {"x": start["x"].copy(), "y": start["y"].copy()} for u in users}
    for u, item, rating, effects in steps:
        user, mine = users[u], private[u]
        if user.leave_out:
            # What is left out is the shared x_i, and the step that x_i should not take is debited
            # there. The private copy takes it. ASVD has no p_u, so that can carry the term.
            own, mine["p"][u] = user.weights[item], -user.weights[item] * params["x"][item]
            pull = error(mine, user, item, rating) * mine["q"][item]
            params["x"][item] -= rates["x"] * own * pull
        for (name, row), change in directions(mine, penalties, user, item, rating, effects).items():
            mine[name][row] += rates[name] * change
        if user.leave_out:
            mine["p"][u] = 0

    def decay(u):
        return (1 - rates["y"] * penalties["y"][0]) ** sum(step[0] == u for step in steps)

    def gained(u, name, j):
        return private[u][name][j] - decay(u) * start[name][j]

    sets = {u: user.looked for u, user in users.items() if user.looked}
    if sets:
        c = {u: gained(u, "y", looked[0]) * np.sqrt(len(looked)) for u, looked in sets.items()}
        rows = [
            np.isin(range(len(start["y"])), looked) / np.sqrt(len(looked))
            for looked in sets.values()
        ]
        crowding = np.sum(np.sum(rows, axis=0) ** 2) / len(sets)
        excess = (1 - 1 / crowding) * np.mean(list(c.values()), axis=0)
        for u, looked in sets.items():
            params["y"][looked] = decay(u) * params["y"][looked] + (c[u] - excess) / np.sqrt(
                len(looked)
            )
    for u, j in written:
        if users[u].weights:
            params["x"][j] = decay(u) * params["x"][j] + gained(u, "x", j)
