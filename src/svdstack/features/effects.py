"""One effect for each group of many crosses, fitted together so that they add up to the rating.

The mean of a cross mixes up all that its rows share. Here each effect has only what the others
leave, which trees could not work out from the means.
"""

from collections.abc import Iterator
from itertools import combinations, islice

import numpy as np

from svdstack.features.crosses import ITEM, USER, Cross, Groups, Keyring
from svdstack.features.ratings import Floats, Ratings

MAX_TERMS = 128
_MOST_CELLS = 100_000_000  # terms × rows
_SWEEPS = 12


class Effects:
    def __init__(self, known: Ratings, crosses: dict[Cross, Groups], keys: Keyring) -> None:
        room = max(0, min(MAX_TERMS, _MOST_CELLS // len(known)) - len(crosses))
        deeper = islice(_deeper(list(crosses)), room)
        self._groups = crosses | {cross: Groups(keys.of(cross)) for cross in deeper}
        self._effects = {cross: np.zeros_like(one.counts) for cross, one in self._groups.items()}
        self._mean = known.values.mean()
        # The more terms could explain a rating, the less each one should.
        residuals, penalty = known.values - self._mean, 2 + len(self._groups) / 10
        for _ in range(_SWEEPS):
            for cross, groups in self._groups.items():
                effects = self._effects[cross]
                step = (groups.sums(residuals) - penalty * effects) / (groups.counts + penalty)
                residuals -= step[groups.codes]
                effects += step

    def describe(self, keys: Keyring, expected: Floats) -> Iterator[tuple[str, Floats]]:
        sums = {owner: np.zeros_like(expected) for owner in ("user", "item", "pair", "context")}
        for cross, groups in self._groups.items():
            sums[_owner(cross)] += self._effects[cross][groups.find(keys.of(cross))]
        yield "effects: all", sum(sums.values(), self._mean - expected)
        for owner, total in sums.items():
            yield f"effects: {owner}", total


def columns_in(crosses: list[Cross]) -> list[str]:
    return [name for name, *others in crosses if not others and name not in (USER, ITEM)]


def _deeper(crosses: list[Cross]) -> Iterator[Cross]:
    """The user with all columns but one, and then the user and the pair with any two."""
    names = columns_in(crosses)
    owners: list[Cross] = [(USER,), (USER, ITEM)] if (USER, ITEM) in crosses else [(USER,)]
    if len(names) > 3:
        yield from ((USER, *rest) for rest in islice(combinations(names, len(names) - 1), 12))
    yield from ((*owner, *two) for two in combinations(names, 2) for owner in owners)


def _owner(cross: Cross) -> str:
    return ("context", "user", "item", "pair")[(USER in cross) + 2 * (ITEM in cross)]
