"""The named groups of arrays that the SGD kernels take."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from svdstack.features.ratings import Floats
from svdstack.models.kernels.sorting import Indices, Offsets
from svdstack.models.kernels.vectors import Width

ONE, ZERO = np.float32(1), np.float32(0)
LOOKAHEAD = 8
"""Kernels prefetch this many ratings ahead, so what they look into is that much longer."""
AHEAD = np.uint64(LOOKAHEAD)
TERMS = np.dtype([(name, np.float32) for name in ("bias", "bias_keep", "keep", "norm")], align=True)
"""A row's scalars. A step multiplies by a keep, 1 − ηλ. The norm is count^-½."""


class Team(NamedTuple):
    """One thread's place among those that run a kernel together."""

    thread: int
    size: int
    arrivals: NDArray[np.int64]


class Stream(NamedTuple):
    """The ratings, cell after cell. Users and items are numbered by their slots."""

    n_shards: int
    groups: Offsets
    """The first user of each (batch, group)."""
    cells: Offsets
    """The first rating of each (batch, shard, group)."""
    seats: NDArray[np.uint16]
    """Each rating's user, counted from the first user of its batch."""
    items: Indices
    values: Floats


class ItemSets(NamedTuple):
    """A set of items for each user, cut by shard."""

    starts: Offsets
    items: Indices
    crowding: Floats
    """For each batch, how many times over its users would make a change that they all want."""


class Side(NamedTuple):
    """The users' parameters, or the items'."""

    vectors: Floats
    terms: Any
    """An array of `TERMS`. Kernels read a record's fields as attributes, which no type says."""


class Step(NamedTuple):
    """What all the steps of an epoch share."""

    width: Width
    mean: np.float32
    inverse_scale: np.float32
    rate: np.float32
    bias_rate: np.float32
    implicit_rate: np.float32
    implicit_keep: np.float32


class Implicit(NamedTuple):
    """The factors behind the implicit sums, and room for one batch of those sums."""

    looked: ItemSets
    y: Floats
    x: Floats
    decays: Floats
    """aⁿ for each user."""
    parts: Floats
    """Each shard's part of each user's sum, in row `shard * seats + seat`."""
    part_gains: Floats
    weights: Floats
    """ASVD: w_j = |R(u)|^-½ (r_uj − b_uj) for each shard's ratings."""
    sums: Floats
    """Each user's sum, kept current as if every step wrote to x and y."""
    gains: Floats
    """The sum of its squared weights, which is how far a step moves it."""
    changes: Floats
    """The running c, once the batch's steps are over."""


class Effects(NamedTuple):
    """Linear terms that each belong to one user or one item: rating n adds weights · values."""

    columns: Indices
    """Longer than the data by `LOOKAHEAD`."""
    weights: Floats
    table: Floats
    """Each effect's value and its keep, side by side so that they share a cache line."""
    rate: np.float32
