"""A whole competition, with a regressor of your own in the blend. Copy it and edit it.

python flows/competition.py TRAIN TEST
"""

import sys

import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin

import svdstack
from svdstack import Member, SVDPlusPlus


class ItemMean(RegressorMixin, BaseEstimator):
    """An item's mean rating, pulled towards the mean of all. X holds user, item and any time."""

    def __init__(self, shrinkage=10.0):
        self.shrinkage = shrinkage

    def fit(self, X, y):
        self.mean_ = y.mean()
        residuals = pd.Series(y - self.mean_).groupby(X["item"].to_numpy())
        self.offsets_ = residuals.sum() / (residuals.count() + self.shrinkage)
        return self

    def predict(self, X):
        return self.mean_ + X["item"].map(self.offsets_).fillna(0).to_numpy()


MODELS = [
    "svdpp",
    "svdpp-dual",
    # The parameters that you set are kept, and the others are tuned.
    Member("small-svdpp", SVDPlusPlus(n_factors=8)),
    Member("item-mean", ItemMean(), search_space={"shrinkage": (0, 100)}),
]

if __name__ == "__main__":
    train, test = sys.argv[1:]
    result = svdstack.run(train=train, test=test, models=MODELS, trials=8)
    for member in result.models:
        print(f"{member.name:<12} RMSE {member.cv_rmse:.4f}  weight {member.weight:5.2f}")
    print(f"{'blend':<12} RMSE {result.cv_rmse:.4f}  {result.submission}")
