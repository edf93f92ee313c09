"""What a run trains: a preset's members, or the user's own, and the ranges to tune them in."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from svdstack.errors import InputError


@dataclass(frozen=True)
class Span:
    """A range to search. It holds integers if both ends do, unless the parameter is a float."""

    low: float
    high: float
    log: bool = False
    step: float | None = None


Ranges = dict[str, Span | list[Any]]


def parse_ranges(member: str, written: Mapping[str, Any]) -> Ranges:
    return {param: _parse(f"{member}.{param}", values) for param, values in written.items()}


def _parse(name: str, values: Any) -> Span | list[Any]:
    # Optuna's distributions are recognised by their attributes, to avoid importing it.
    if hasattr(values, "choices"):
        values = list(values.choices)
    elif hasattr(values, "low"):
        # Optuna gives whole numbers a step of 1 even on a log scale.
        values = values.low, values.high, values.log, None if values.log else values.step
    if isinstance(values, list):
        if values and all(isinstance(value, str | int | float | None) for value in values):
            return values
        raise InputError(f"The choices for {name} must be one or more numbers or words.")
    try:
        span = Span(**values) if isinstance(values, Mapping) else Span(*values)
        ordered = -math.inf < span.low <= span.high < math.inf
        steps = span.step is None or (0 < span.step < math.inf and not span.log)
    except TypeError:
        raise InputError(
            f"The range for {name} must be a list of choices, or have low, high and "
            f"optionally log or step. It is {values!r}."
        ) from None
    if not ordered or (span.log and span.low <= 0):
        raise InputError(f"The range for {name} needs low <= high, and with log also low > 0.")
    if not steps:
        raise InputError(f"The step for {name} must be above 0, and cannot go with log.")
    return span


@dataclass(frozen=True)
class Member:
    """A model of your own choice for the blend: one of svdstack's, or a regressor or a retriever.

    A regressor has `fit(X, y)` and `predict(X)`, for rows of user, item and any time. A retriever
    has `fit(interactions)` and `retrieve(user, history, n)`, which gives a Series or a dict of
    scores by item id: of its `n` best items, or of more.

    `search_space` maps a parameter to a `(low, high)` range, to `{"low":, "high":, "log":}` or to
    a list of choices. With None, one of svdstack's estimators is tuned in the parameters left at
    their defaults, and any other model is used as it is. With `{}` nothing is tuned.

    With `context=True` a regressor of your own also gets the rows' context columns.
    """

    name: str
    estimator: Any
    search_space: Mapping[str, Any] | None = None
    context: bool = False

    def __post_init__(self) -> None:
        check_name(self.name)
        answers = hasattr(self.estimator, "predict") or hasattr(self.estimator, "retrieve")
        if isinstance(self.estimator, type) or not (hasattr(self.estimator, "fit") and answers):
            raise InputError(
                f"Member {self.name} needs an object with fit(X, y) and predict(X), or for "
                "interactions with fit(interactions) and retrieve(user, history, n)."
            )
        self.ranges()

    def ranges(self) -> Ranges | None:
        return None if self.search_space is None else parse_ranges(self.name, self.search_space)


def check_name(name: str) -> str:
    """Refuse a name that could not be a file's name or an MLflow key."""
    if not isinstance(name, str) or not re.fullmatch(r"\w([\w.-]{0,78}\w)?", name):
        raise InputError(
            f"{name!r} cannot be a name. Use up to 80 letters and digits, with . - _ between them."
        )
    return name


Trait = Literal[
    "text",
    "several texts",
    "context",
    "times",
    "two levels",
    "levels to choose",
    "side tables",
    "new items",
    "vectors",
    "ratings",
    "repeats",
    "candidates",
    "labels",
]
"""A property of a competition that brings further members into a preset.

"levels to choose": there are few rating levels, and the metric does not ask for the mean.
"ratings": the interactions come with ratings. "repeats": a list may hold its history's items.
"new items": the items' side table has some that no row has. "vectors": the context has some.
"candidates": given ones are put in order. "labels": training rows say which shown ones were chosen.
"""


class Extra(NamedTuple):
    """A member that joins a preset if the competition has any of these traits."""

    when: tuple[Trait, ...]
    pins: Mapping[str, object] = {}


class TuningPolicy(NamedTuple):
    """From this many rows up, only the members whose trials gain most for the blend are tuned."""

    from_rows: int
    tuned: Mapping[str, Mapping[str, object]]
    """The members to tune, each with parameters that are pinned unless the user has set them."""
    unless: tuple[Trait, ...] = ()
    """With any of these traits, the policy does not apply."""


@dataclass(frozen=True)
class Preset:
    members: Mapping[str, Mapping[str, object]]
    """Each model's name, and the parameters that are pinned for it."""
    trials: int
    folds: int
    extras: Mapping[str, Extra] = field(default_factory=dict)
    probe_from: int | None = None
    """From this many rows up, one holdout replaces the folds."""
    probe_unless: tuple[Trait, ...] = ()
    """With any of these traits the folds stay, since trees learn from the held-out rows."""
    tuning_policies: tuple[TuningPolicy, ...] = ()
    """The last one that the data is large enough for applies. With none, all members are tuned."""


# Strong, cheap members come first: under a time limit they are tried in this order.
_SGD_AND_NEIGHBOURS: Mapping[str, Mapping[str, object]] = {
    "svdpp-dual": {},
    "knn": {},
    "asvd-dual": {},
    "svdpp": {},
    "asvd": {},
    "biased-svd": {},
    "rsvd": {},
    "svd": {},
    "time-svdpp-dual": {},
}
_UNTUNED_AUTOENCODER = {"n_factors": 128, "reg": 5.0, "decoder_reg": 35.0}
_DEFAULT_TREES = {"learning_rate": 0.08, "n_epochs": 4, "n_features": 48}
_WITH_TEXT = {
    "text-ridge": Extra(("text", "vectors")),
    "body-ridge": Extra(("several texts",), {"reg": 1.0, "bias_reg": 10.0}),
    "title-ridge": Extra(("several texts",), {"reg": 1.0, "bias_reg": 10.0}),
}
_UNTUNED_RIDGE = {"reg": 2.0, "bias_reg": 10.0, "vector_weight": 0.5}
_MORE_WITH_TEXT = {
    **_WITH_TEXT,
    "half-ridge": Extra(("text",), _UNTUNED_RIDGE),
    "low-ridge": Extra(("text",), _UNTUNED_RIDGE),
}

PRESETS = {
    "fast": Preset(
        {
            "svdpp-dual": {},
            "knn": {},
            "asvd-dual": {},
            "svdpp": {},
            "biased-svd": {},
            "time-svdpp-dual": {},
        },
        trials=0,
        folds=3,
        extras={
            "bayesian-probit": Extra(("two levels",), {"n_epochs": 40}),
            "bayesian-svdpp": Extra(("side tables",), {"n_epochs": 40}),
            **_WITH_TEXT,
            "boosted": Extra(("context",), {"learning_rate": 0.12, "n_epochs": 3}),
        },
    ),
    "default": Preset(
        {
            **_SGD_AND_NEIGHBOURS,
            "bayesian-svdpp": {"n_epochs": 100},
            "autoencoder-dual": _UNTUNED_AUTOENCODER,
        },
        trials=16,
        folds=5,
        extras={
            "bayesian-probit": Extra(("two levels", "levels to choose")),
            **_MORE_WITH_TEXT,
            "boosted": Extra(("context", "times"), _DEFAULT_TREES),
        },
        probe_from=500_000,
        probe_unless=("context", "times"),
        tuning_policies=(
            TuningPolicy(20_000, {"svdpp": {}, "svdpp-dual": {}, "knn": {}, "text-ridge": {}}),
            TuningPolicy(500_000, {"knn": {"n_factors": 64}}),
        ),
    ),
    "best": Preset(
        {
            **_SGD_AND_NEIGHBOURS,
            "bayesian-svdpp": {"n_epochs": 240},
            "autoencoder-dual": {},
            "bayesian-probit": {"n_epochs": 240},
            # This model is symmetric, so its dual is a second Gibbs chain, with more factors.
            "bayesian-svdpp-dual": {"n_factors": 63, "n_epochs": 120},
            "time-svdpp": {},
            "knn-dual": {},
            "autoencoder": _UNTUNED_AUTOENCODER,
            "boosted": {},
        },
        trials=16,
        folds=5,
        extras=_MORE_WITH_TEXT,
    ),
}

_WITH_INTERACTIONS = {
    "popularity": Extra(("times", "candidates")),
    "repeat": Extra(("repeats",)),
    "content": Extra(("side tables",)),
    "svdpp": Extra(("labels",)),
    "svdpp-dual": Extra(("labels",)),
}
_WITH_LISTS = {**_WITH_INTERACTIONS, "content-als": Extra(("new items",))}
_QUICK_TREES = Extra(("labels",), {"learning_rate": 0.2, "reg": 200.0, "n_epochs": 1})
_RETRIEVERS: Mapping[str, Mapping[str, object]] = {"slim": {}, "rp3beta": {}, "item-knn-dual": {}}
_UNTUNED_SOFTMAX = {"learning_rate": 0.5, "temperature": 0.1, "hidden": 0.5, "tied": False}

IMPLICIT_PRESETS = {
    "fast": Preset(
        {**_RETRIEVERS, "als": {"n_factors": 64}},
        trials=0,
        folds=3,
        extras={
            **_WITH_LISTS,
            "svdpp-dual": Extra(("ratings", "labels")),
            "boosted": _QUICK_TREES,
        },
        probe_from=50_000,
    ),
    "default": Preset(
        {
            **_RETRIEVERS,
            "als": {},
            "graph-svd": {"n_factors": 256},
            "svdpp-rank": _UNTUNED_SOFTMAX,
            "ease": {},
            "boosted": {"learning_rate": 0.15, "reg": 200.0, "n_epochs": 2},
        },
        trials=8,
        folds=5,
        extras={
            **_WITH_LISTS,
            "bayesian-svdpp": Extra(("ratings",)),
            "item-knn": Extra(("candidates",)),
        },
        probe_from=150_000,
        tuning_policies=(
            TuningPolicy(
                500_000,
                {"rp3beta": {}, "item-knn-dual": {}, "ease": {}, "content": {}, "content-als": {}},
                unless=("times", "repeats", "candidates"),
            ),
        ),
    ),
    "best": Preset(
        {
            **_RETRIEVERS,
            "als": {},
            "graph-svd": {"n_factors": 256},
            "svdpp-rank": {},
            "ease": {},
            "item-knn": {},
            "boosted": {"learning_rate": 0.08, "reg": 200.0, "n_epochs": 5},
        },
        trials=16,
        folds=5,
        extras={**_WITH_LISTS, "bayesian-svdpp": Extra(("ratings",))},
        probe_from=500_000,
    ),
}
"""For lists, and for given pairs under `--implicit`."""

_WITH_SEQUENCES = {**_WITH_INTERACTIONS, "basket-knn": Extra(("repeats",))}
_SEQUENCE_RETRIEVERS: Mapping[str, Mapping[str, object]] = {
    "sequence-ridge": {},
    "session-knn": {},
    "covisitation": {},
    "rp3beta": {},
}

SEQUENCE_PRESETS = {
    "fast": Preset(
        _SEQUENCE_RETRIEVERS, trials=0, folds=3, extras={**_WITH_SEQUENCES, "boosted": _QUICK_TREES}
    ),
    "default": Preset(
        {
            **_SEQUENCE_RETRIEVERS,
            "svdpp-next": {},
            "boosted": {"learning_rate": 0.15, "reg": 200.0, "n_epochs": 2},
        },
        trials=8,
        folds=5,
        extras=_WITH_SEQUENCES,
    ),
    "best": Preset(
        {
            **_SEQUENCE_RETRIEVERS,
            "svdpp-next": {},
            "sasrec": {},
            "slim": {},
            "boosted": {"learning_rate": 0.08, "reg": 200.0, "n_epochs": 5},
        },
        trials=16,
        folds=5,
        extras=_WITH_SEQUENCES,
    ),
}
"""For lists of what comes next: with `--split next` or `--test-history`."""
