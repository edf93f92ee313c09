"""Small models that between them hold the parts which tests/formats/ has no file of."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from svdstack import BoostedTrees, TextRidge
from svdstack.data.columns import Column, estimate_column
from svdstack.ensemble.class_probabilities import fit_class_probabilities
from svdstack.ensemble.ensemble import Ensemble
from svdstack.ensemble.members import AveragedScorer
from svdstack.ensemble.output import Output
from svdstack.ensemble.stacker import fit_stacker
from svdstack.features.rating_statistics import Histograms, Profiles
from svdstack.io.estimator_input import encode_training
from svdstack.io.options import ReadOptions
from svdstack.metrics.decision_rules import Calibration, Cuts, Median, Mode, PiecewiseLinear
from svdstack.metrics.metric import RMSE, rmse
from svdstack.metrics.registry import METRICS
from svdstack.models.registry import create

RETRIEVERS = {name: {} for name in ("popularity", "slim", "slim-dual", "rp3beta", "content")}
RETRIEVERS |= {"als": {"n_factors": 16}, "graph-svd": {"n_factors": 16}}
RETRIEVERS |= {"content-als": {"n_factors": 16}}
RETRIEVERS |= {"session-knn": {}, "basket-knn": {}}
LEVELS = np.arange(1, 6, dtype=np.float32)


def rows_with_context(pairs):
    """Rows of user and item, with a time and a further column of each kind."""
    n = np.arange(len(pairs))
    return pd.DataFrame(pairs, columns=["user", "item"]).assign(
        time=1.65e9 + 4e4 * n,
        place=np.where(n % 3, "home", "work"),
        price=n % 7 / 2,
        opened=[f"2020-01-{13 + at % 5}" for at in n],
        tags=np.where(n % 4, "a|b", "c"),
        emb=[[0.1 + at % 3, 0.3 + at % 5] for at in n],
        review=[f"it is worth {'a lot' if at % 2 else 'little'}, says no. {at}" for at in n],
    )


def specimens():
    """Ensembles by name. They are put together by hand, since a run would choose its own parts."""
    rows = rows_with_context([(user, item) for user in range(10) for item in range(12)])
    truth = LEVELS[rows.index % 2 * 2 + rows["user"] % 3]
    about = pd.DataFrame({"item": range(12), "genre": ["a", "b"] * 6})
    about["emb"] = [[0.1 + item / 7, 0.3 * (item % 4)] for item in range(12)]
    users, items, data, layout = encode_training(
        rows, truth, None, None, about, ReadOptions(context=True)
    )
    ratings, pairs, parts = data.ratings, data.ratings.pairs, np.arange(len(rows)) % 3

    text = TextRidge().train(data, metric=METRICS["rmsle"])
    estimates = text.predict(pairs)
    told = pairs.with_columns({estimate_column("text"): Column("estimate", estimates)})
    trees = BoostedTrees(n_epochs=1, n_leaves=3, dual=True).train(
        replace(data, ratings=replace(ratings, pairs=told))
    )
    both, meta = (
        np.column_stack([estimates, trees.predict(told)]),
        Profiles.of(ratings).lookup(pairs),
    )
    stacker = fit_stacker(both, meta, truth, parts, text.scale, RMSE, partial(rmse, truth)).stacker
    members = {"text": text, "trees": trees}
    stacked = Ensemble(users, items, ratings, members, stacker, layout, {"trees": ("text",)})

    alone = Ensemble(
        users, items, ratings, {"text": AveragedScorer(text.scale, (text, text))}, None, layout
    )
    probabilities, _ = fit_class_probabilities(
        LEVELS, estimates, Histograms(ratings, LEVELS).lookup(pairs), truth, parts
    )
    outputs = {
        "cuts": Output("level", Cuts.nearest(LEVELS)),
        "bend": Output("number", PiecewiseLinear(np.array([1.0, 3, 5]), np.array([1.0, 2, 5]))),
        "calibration": Output("probability", Calibration(1.0, 5.0)),
        "median": Output("level", Median(LEVELS), probabilities),
        "mode": Output("level", Mode(LEVELS, np.ones(len(LEVELS))), probabilities),
    }
    some = rows.loc[rows.index % 5 < 2, ["user", "item"]]
    timed = some.assign(time=rows["time"])
    retrievers = {
        name: create(name)
        .set_params(**pins)
        .fit(
            timed if name.endswith("-knn") else some,
            item_features=about if "content" in name else None,
        )
        .model_
        for name, pins in RETRIEVERS.items()
    }
    return retrievers | {
        "trees": stacked,
        "folded": stacked.fold_in(rows[:4].assign(user="newcomer"), truth[:4]),
        **{name: replace(alone, output=output) for name, output in outputs.items()},
    }
