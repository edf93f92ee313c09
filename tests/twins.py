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


def error(params, user, item, rating, effects=(), product=None):
    biases = params["bu"][user.number] + params["bi"][item]
    time = sum(weight * params["t"][at] for at, weight in effects)
    if product is None:
        product = params["q"][item] @ user_vector(params, user)
    return rating - biases - time - product


def directions(params, penalties, user, item, rating, effects=(), product=None):
    """{(name, row): what one step adds to that row, over its learning rate}"""
    e, q = error(params, user, item, rating, effects, product), params["q"][item]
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


def take_run(mine, shared_x, rates, penalties, user, steps):
    """A user's run of (item, rating, effects). Returns the factor that its penalty put on x and y.

    The user's side gets the penalty of all the steps first. Each inner product is two steps old.
    """

    def decay(name, row):
        return 1 / (1 + len(steps) * rates[name] * penalties[name][row])

    def left_out(item):
        return user.weights[item] * shared_x[item] if user.leave_out else 0

    def product(item):
        return mine["q"][item] @ (user_vector(mine, user) - left_out(item))

    for name in ("p", "bu"):
        mine[name][user.number] *= decay(name, user.number)
    for name in ("x", "y"):
        mine[name] *= decay(name, 0)
    later = penalties | {name: 0 * penalties[name] for name in ("p", "bu", "x", "y")}

    products = [product(item) for item, _, _ in steps[:2]]
    for n, (item, rating, effects) in enumerate(steps):
        products += [product(ahead) for ahead, _, _ in steps[n + 2 : n + 3]]
        step = item, rating, effects, products[n]
        changes, e = directions(mine, later, user, *step), error(mine, user, *step)
        if user.leave_out:
            # The private x_i takes the step, which it should not, so the shared one is debited.
            changes["q", item] -= e * left_out(item)
            shared_x[item] -= rates["x"] * user.weights[item] * e * mine["q"][item]
        for (name, row), change in changes.items():
            mine[name][row] += rates[name] * change
    return decay("y", 0)


def run_batch(params, rates, penalties, users, runs):
    """One batch. `runs` are (user, steps) in the order that they are taken.

    Each user works on a private copy of x and y. The copies are merged afterwards, user by user.
    """
    start, decay = deepcopy(params), dict.fromkeys(users, 1.0)
    private = {u: params | {"x": start["x"].copy(), "y": start["y"].copy()} for u in users}
    for u, steps in runs:
        decay[u] *= take_run(private[u], params["x"], rates, penalties, users[u], steps)

    def gained(u, name, j):
        return private[u][name][j] - decay[u] * start[name][j]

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
            params["y"][looked] = decay[u] * params["y"][looked] + (c[u] - excess) / np.sqrt(
                len(looked)
            )
    for u, user in users.items():
        for j in user.weights:
            params["x"][j] = decay[u] * params["x"][j] + gained(u, "x", j)
