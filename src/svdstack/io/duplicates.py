"""Settling the pairs that a file rates more than once."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from svdstack.errors import InputError
from svdstack.features.ratings import Pairs, Ratings
from svdstack.features.repeats import among, find_repeats, pair_keys
from svdstack.io.formats.sheet import shown
from svdstack.io.options import Duplicates
from svdstack.io.training_file import TrainingFile, check_ratings
from svdstack.plurals import counted

_NOTABLE_SHARE = 0.05
_STRAY_ROWS = 4
_OUTCOMES = {
    "last": "the later rating wins",
    "first": "the earlier rating wins",
    "mean": "their mean is used",
    "keep": "all are kept",
}


@dataclass(frozen=True, eq=False)
class Settled:
    ratings: Ratings
    has_repeats: bool = False
    test_repeats: bool = False
    """Whether the test pairs, too, repeat training pairs."""
    note: str | None = None


def settle_repeats(rated: TrainingFile, test: Pairs | None, rule: Duplicates | None) -> Settled:
    """With no `rule`, repeats are kept if the test file asks for more of them."""
    ratings = rated.ratings
    rows, starts = find_repeats(ratings.pairs)
    if not len(rows):
        return Settled(ratings)
    if rule == "error":
        user = rated.users.labels[ratings.pairs.users[rows[0]]]
        item = rated.items.labels[ratings.pairs.items[rows[0]]]
        raise InputError(
            f"{rated.name} has {counted(len(starts), 'pair')} rated more than once, such as user "
            f"{shown(user)} and item {shown(item)}. Choose another rule with --duplicates."
        )
    share = _share_repeated(test, ratings.pairs) if test and rule in (None, "keep") else 0
    rule = rule or ("keep" if share else "last")
    note = f"{counted(len(starts), 'pair')} rated more than once, in {len(rows):,} rows: "
    note += f"{_OUTCOMES[rule]} (--duplicates)"
    if share:
        note += f", and folds go by row, since {share:.0%} of the test rows repeat a training pair"
    ratings = merge_repeats(ratings, rows, starts, rule)
    check_ratings(rated.name, ratings, implicit=rated.implicit)
    return Settled(ratings, rule == "keep", share > 0, note)


def _share_repeated(test: Pairs, rated: Pairs) -> float:
    """The share of the test rows whose pair is rated, or 0 if those are a stray few."""
    known, asked = pair_keys(rated.users, rated.items), pair_keys(test.users, test.items)
    known.sort()
    count = np.count_nonzero(among(asked, known))
    return float(count / len(test)) if count > max(_STRAY_ROWS, _NOTABLE_SHARE * len(test)) else 0


def merge_repeats(
    ratings: Ratings, rows: NDArray[np.intp], starts: NDArray[np.intp], rule: Duplicates
) -> Ratings:
    """One rating for each pair, given what `find_repeats` found."""
    if not len(rows) or rule == "keep":
        return ratings
    ends = np.append(starts[1:], len(rows))
    winners = rows[starts if rule == "first" else ends - 1]
    if rule == "mean":
        values = ratings.values.copy()
        values[winners] = np.add.reduceat(values[rows], starts, dtype=float) / (ends - starts)
        ratings = Ratings(ratings.pairs, values)
    kept = np.ones(len(ratings), bool)
    kept[rows] = False
    kept[winners] = True
    return ratings.take(kept)
