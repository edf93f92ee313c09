"""The scales on which members can train. Outside a fit or a stacker, all is in ratings."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING:  # `--help` imports this module, and pandas is slow to load.
    from svdstack.features.ratings import Dataset, Pairs, Ratings

TrainingScale = Literal["linear", "log1p"]
_LARGEST_LOG = 80.0  # float32 overflows soon after


def to_scale(ratings: Any, scale: TrainingScale) -> Any:
    return np.log1p(np.maximum(ratings, 0)) if scale == "log1p" else ratings


def from_scale(values: Any, scale: TrainingScale) -> Any:
    return np.expm1(np.minimum(values, _LARGEST_LOG)) if scale == "log1p" else values


def pairs_on(pairs: Pairs, scale: TrainingScale) -> Pairs:
    """With any members' predictions on that scale."""
    estimates = {name: c for name, c in pairs.context.items() if c.kind == "estimate"}
    return pairs.with_columns(
        {name: replace(c, values=to_scale(c.values, scale)) for name, c in estimates.items()}
    )


def ratings_on(ratings: Ratings, scale: TrainingScale) -> Ratings:
    return replace(
        ratings, pairs=pairs_on(ratings.pairs, scale), values=to_scale(ratings.values, scale)
    )


def dataset_on(data: Dataset, scale: TrainingScale) -> Dataset:
    return replace(data, ratings=ratings_on(data.ratings, scale))
