"""A metric of your own, and features of your own. Copy it and edit it.

python flows/own_metric.py TRAIN TEST
"""

import sys

import numpy as np
import pandas as pd

import svdstack


def caution(truth, submitted, sample_weight=None):
    """An absolute error in which promising too much costs three times as much as too little."""
    excess = submitted - truth
    return np.average(np.maximum(3 * excess, -excess), weights=sample_weight)


# Tuning, stacking and the choice of what to submit all follow it.
CAUTION = svdstack.Metric("caution", caution, higher_is_better=False, submits="number")


def with_features(train, test):
    """Add a column to both frames, which makes it context. It must not use the ratings.

    svdstack adds their target encodings itself, out of fold.
    """
    both = pd.concat([train, test], keys=["train", "test"])
    popularity = both.groupby("item")["user"].transform("size")
    taste = np.log(popularity).groupby(both["user"]).transform("mean")
    features = pd.DataFrame({"nicheness": taste - np.log(popularity)})
    return train.join(features.loc["train"]), test.join(features.loc["test"])


if __name__ == "__main__":
    train, test = with_features(
        *(pd.read_csv(p, dtype={"user": str, "item": str}) for p in sys.argv[1:])
    )
    result = svdstack.run(train=train, test=test, metric=CAUTION, models=["svdpp", "boosted"])
    for feature, share in list(result.models[-1].importances.items())[:5]:
        print(f"{share:4.0%}  {feature}")
    print(f"{result.metric} {result.cv_score:.4f}: {result.submission}")
