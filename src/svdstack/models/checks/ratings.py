"""Checks of the rows, and of the models of ratings and their stacker."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from svdstack.features.arrays import Layout
from svdstack.features.columns import Column
from svdstack.features.meta import N_PROFILE_COLUMNS, Profiles
from svdstack.features.ratings import Pairs, Ratings
from svdstack.features.times import Drift, TimeEffects, Windows
from svdstack.models.blend import Blend
from svdstack.models.checks.rules import require, shaped, within
from svdstack.models.kernels.vectors import LANES
from svdstack.models.stacker import RidgeStacker
from svdstack.models.trained.embedding import Embedding
from svdstack.models.trained.factors import Factors
from svdstack.models.trained.links import Link, OrderedLink
from svdstack.models.trained.neighbourhood import Neighbourhood

_LARGEST = 1e6  # of a weight in standard units. Training stops as diverged well before that.


def _pairs(pairs: Pairs, blend: Blend) -> None:
    columns = [column.values for column in pairs.context.values()]
    shaped("the rows' columns", (len(pairs),), pairs.users, pairs.items, pairs.times, *columns)
    within("the users", 0, len(blend.users) - 1, pairs.users)
    within("the items", 0, len(blend.items) - 1, pairs.items)


def _ratings(ratings: Ratings, blend: Blend) -> None:
    require(len(ratings.pairs), "there are no ratings")
    shaped("the ratings", (len(ratings.pairs),), ratings.values)


def _column(column: Column, blend: Blend) -> None:
    is_text = isinstance(column.values, pd.Categorical)
    fits = column.values.dtype.kind == "f" if column.kind in ("number", "date") else is_text
    if column.kind == "part":
        fits = column.values.dtype == np.int16
    require(fits, f"a column does not hold values of the kind {column.kind!r}")


def _layout(layout: Layout, blend: Blend) -> None:
    require(len(layout.marks) in (0, len(layout.context)), "the context lacks its marks")


def _profiles(profiles: Profiles, blend: Blend) -> None:
    _cover_the_ratings("profiles", len(profiles.users), len(profiles.items), blend)
    for side in (profiles.users, profiles.items):
        shaped("the profiles", (len(side), N_PROFILE_COLUMNS), side)


def _cover_the_ratings(what: str, n_users: int, n_items: int, blend: Blend) -> None:
    """A table's last row is for unknown codes. Fold-in adds rows for users, but not for items."""
    fit = blend.ratings.pairs.users.max() < n_users - 1 and n_items > 1
    require(fit, f"there are too few {what}")


def _embedding(side: Embedding, blend: Blend) -> None:
    width = side.vectors.shape[-1]
    require(side.vectors.dtype == np.float32 and not width % LANES, "the factors are not lines")
    shaped("the factors", (len(side), width), side.vectors, side.looked, side.rated)
    shaped("the biases", (len(side),), side.biases)
    shaped("the variances", (len(side), 2), side.variances)
    within("the factors", -_LARGEST, _LARGEST, side.vectors, side.biases, side.looked, side.rated)
    within("the variances", 0, np.inf, side.variances)


def _factors(factors: Factors, blend: Blend) -> None:
    users, items = factors.users, factors.items
    require(users.vectors.shape[1] == items.vectors.shape[1], "the factors differ in width")
    _cover_the_ratings("factors", len(users), len(items), blend)


def _link(link: Link, blend: Blend) -> None:
    require(link.slope > 0, "a link does not rise")


def _ordered_link(link: OrderedLink, blend: Blend) -> None:
    shaped("the levels", (len(link.cuts) + 1,), link.levels)
    shaped("the cuts", (len(link.cuts),), link.cuts)
    for steps in (link.levels, link.cuts):
        within("the steps between levels", 0, np.inf, np.diff(steps))


def _time_effects(times: TimeEffects, blend: Blend) -> None:
    require(len(times.terms) == len(times.values), "the time effects do not match their terms")
    for term, values in zip(times.terms, times.values, strict=True):
        require(len(term), "a time term is empty")
        shaped("the time effects", (len(term),), values)
        within("the time effects", -_LARGEST, _LARGEST, values)


def _drift(drift: Drift, blend: Blend) -> None:
    shaped("the mean times", (len(drift),), drift.centres)
    require(drift.unit > 0, "a drift has no unit")


def _windows(windows: Windows, blend: Blend) -> None:
    shaped("the windows of time", (len(windows),), windows.keys)
    in_order = (windows.keys[:-1] < windows.keys[1:]).all()
    require(in_order and windows.seconds >= 1, "the windows of time are out of order")


def _neighbourhood(model: Neighbourhood, blend: Blend) -> None:
    n_rows, pairs = len(model.neighbours), model.residuals.pairs
    codes = pairs.users if model.between_users else pairs.items
    shape = n_rows, model.neighbours.shape[-1]
    shaped("the neighbours", shape, model.neighbours, model.similarities)
    within("the neighbours", 0, n_rows - 1, model.neighbours, codes)
    within("the similarities", 0, _LARGEST, model.similarities)
    require(model.damping > 0, "the neighbours have no damping")


def _ridge(stacker: RidgeStacker, blend: Blend) -> None:
    n_meta = 2 * N_PROFILE_COLUMNS
    shaped("the meta-features' units", (n_meta,), stacker.meta_centre, stacker.meta_unit)
    shaped("the stacker's weights", (n_meta + 2, len(blend.members) + 2), stacker.coefficients)
    shaped("the members' shares", (len(blend.members),), stacker.shares)
    require(stacker.spread > 0 and stacker.meta_unit.min() > 0, "the stacker has no units")


CHECKS: dict[type, Callable[[Any, Blend], None] | None] = {
    Layout: _layout,
    Pairs: _pairs,
    Ratings: _ratings,
    Column: _column,
    Profiles: _profiles,
    Embedding: _embedding,
    Factors: _factors,
    Link: _link,
    OrderedLink: _ordered_link,
    TimeEffects: _time_effects,
    Drift: _drift,
    Windows: _windows,
    Neighbourhood: _neighbourhood,
    RidgeStacker: _ridge,
}
