"""Meta-features: how much, and what, is known about a pair's user and item."""

from dataclasses import dataclass

import numpy as np

from svdstack.arrays import Codes, Floats
from svdstack.data.ids import known_or_last, rows_to_grow
from svdstack.data.interactions import Pairs, Ratings
from svdstack.data.stored import (
    Sizes,
    shaped,
    stored,
)

_PRIOR_COUNT = 3  # imagined ratings of the overall mean and spread, which steady small samples
N_PROFILE_COLUMNS = 4
COLD_COLUMNS = (0, N_PROFILE_COLUMNS)
"""The meta-features that are 1 for a user, or an item, without ratings."""


@stored("Profiles")
@dataclass(frozen=True, eq=False)
class Profiles:
    """For each user and item: whether it is cold, its log count, its mean and its spread."""

    users: Floats
    items: Floats

    @staticmethod
    def of(ratings: Ratings) -> "Profiles":
        values = _standard(ratings.values, ratings.values)
        return Profiles(
            _profile(ratings.pairs.users, values), _profile(ratings.pairs.items, values)
        )

    def fold_in(self, new: Ratings, trained_on: Ratings) -> "Profiles":
        """With the rows of the users in `new` taken from it. As in the members, no other moves."""
        theirs = _profile(new.pairs.users, _standard(new.values, trained_on.values))
        users = self.users[rows_to_grow(len(self.users), len(theirs))]
        users[new.pairs.users] = theirs[new.pairs.users]
        return Profiles(users, self.items)

    def lookup(self, pairs: Pairs) -> Floats:
        users = self.users[known_or_last(pairs.users, len(self.users))]
        return np.hstack([users, self.items[known_or_last(pairs.items, len(self.items))]])

    def check(self, sizes: Sizes) -> None:
        sizes.check_tables("profiles", len(self.users), len(self.items))
        for side in (self.users, self.items):
            shaped("the profiles", (len(side), N_PROFILE_COLUMNS), side)


def meta_features(ratings: Ratings, pairs: Pairs) -> Floats:
    """One row for each pair. For a fold's pairs, give the ratings without that fold."""
    return Profiles.of(ratings).lookup(pairs)


def _standard(values: Floats, among: Floats) -> Floats:
    return np.asarray((values - among.mean()) / (among.std() or 1))


def _profile(codes: Codes, values: Floats) -> Floats:
    counts, sums, squares = np.zeros((3, codes.max() + 2))
    np.add.at(counts, codes, 1.0)
    for start in range(0, len(codes), 2**20):  # in pieces, to bound the 64-bit temporaries
        piece, at = values[start : start + 2**20].astype(np.float64), codes[start : start + 2**20]
        np.add.at(sums, at, piece)
        np.add.at(squares, at, piece * piece)
    scatter = (squares - sums * sums / counts.clip(min=1)).clip(min=0)
    spread = np.sqrt((scatter + _PRIOR_COUNT) / ((counts - 1).clip(min=0) + _PRIOR_COUNT))
    columns = [counts == 0, np.log1p(counts), sums / (counts + _PRIOR_COUNT), spread]
    return np.column_stack(columns).astype(np.float32)
