"""The measurements behind some design choices. All use only a task's training file.

python benchmarks/choices.py FOLDER [--parts fold-in leave-out refit optimism trees]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.metrics import root_mean_squared_error as rmse
from sklearn.model_selection import KFold, train_test_split

import svdstack
from svdstack.io.loading import load_competition
from svdstack.models.registry import create
from tasks import files_of, print_header, print_row

PAIR = ["user", "item"]
SMALL_TASKS = ["ml-100k", "baidu", "movietweetings"]


def ratings_of(folder: Path, task: str) -> pd.DataFrame:
    ratings = load_competition(files_of(folder, task)["train"]).ratings
    pairs = ratings.pairs
    return pd.DataFrame({"user": pairs.users, "item": pairs.items, "rating": ratings.values})


def predictions(model, train: pd.DataFrame, asked: pd.DataFrame, history=None) -> np.ndarray:
    return model.fit(train[PAIR], train["rating"], history=history).predict(asked[PAIR])


def fold_in(folder: Path) -> None:
    """A fifth of the users with 30 ratings or more are held out, and 20 of each are given."""
    ratings = ratings_of(folder, "ml-100k").sample(frac=1, random_state=0)
    by_user = ratings.groupby("user")
    new = (ratings["user"] % 5 == 0) & (by_user["item"].transform("size") >= 30)
    given = new & (by_user.cumcount() < 20)
    asked = ratings[new & ~given]
    print_header("model", "unknown user", "folded in", "trained again", "gap")
    for name in [
        "svd",
        "rsvd",
        "biased-svd",
        "asvd",
        "asvd-dual",
        "svdpp",
        "svdpp-dual",
        "bayesian-svdpp",
        "bayesian-probit",
        "knn",
        "autoencoder-dual",
    ]:
        model = create(name)
        cold = predictions(model, ratings[~new], asked)
        folded = model.fold_in(ratings[given][PAIR], ratings[given]["rating"]).predict(asked[PAIR])
        again = predictions(model, ratings[~new | given], asked)
        scores = [rmse(asked["rating"], p) for p in (cold, folded, again)]
        print_row(
            f"`{name}`", *(f"{score:.4f}" for score in scores), f"{scores[1] - scores[2]:+.4f}"
        )


def leave_out(folder: Path) -> None:
    print_header("task", "`asvd`", "with j = i in", "`asvd-dual`", "with j = i in")
    for task in [*SMALL_TASKS, "ml-1m"]:
        train, held = train_test_split(ratings_of(folder, task), test_size=0.2, random_state=0)
        models = [
            svdstack.AsymmetricSVD(dual=dual, leave_out=on)
            for dual in (False, True)
            for on in (True, False)
        ]
        print_row(
            task,
            *(
                f"{rmse(held['rating'], predictions(m, train, held, held[PAIR])):.4f}"
                for m in models
            ),
        )


def refit(folder: Path) -> None:
    print_header(
        "task", "model", "refit", "five fold models averaged", "five seeds' refits averaged"
    )
    for task in SMALL_TASKS[:2]:
        train, held = train_test_split(ratings_of(folder, task), test_size=0.2, random_state=0)
        history = pd.concat([train, held])[PAIR]
        folds = [
            train.iloc[rows] for rows, _ in KFold(5, shuffle=True, random_state=0).split(train)
        ]
        for name in ("svdpp-dual", "bayesian-svdpp"):
            seeded = [clone(create(name)).set_params(random_state=seed) for seed in range(5)]
            refits = [predictions(model, train, held, history) for model in seeded]
            by_fold = [
                predictions(m, fold, held, history) for m, fold in zip(seeded, folds, strict=True)
            ]
            ways = refits[0], np.mean(by_fold, axis=0), np.mean(refits, axis=0)
            print_row(task, f"`{name}`", *(f"{rmse(held['rating'], way):.4f}" for way in ways))


def optimism(folder: Path) -> None:
    """How much more tuning seems to gain in cross-validation than it gains on unseen rows."""
    print_header(
        "task", "CV gain from tuning", "gain on an outer holdout", "optimism", "CV − holdout RMSE"
    )
    for task in SMALL_TASKS:
        train, held = train_test_split(ratings_of(folder, task), test_size=0.2, random_state=0)
        settings = {"models": ["biased-svd", "svdpp", "svdpp-dual"], "split": "random"}
        with tempfile.TemporaryDirectory() as workspace:
            plain, tuned = (
                svdstack.run(train=train, test=held, trials=trials, workspace=workspace, **settings)
                for trials in (0, 16)
            )
        seen, real = plain.cv_rmse - tuned.cv_rmse, plain.test_rmse - tuned.test_rmse
        print_row(
            task,
            *(f"{gap:+.4f}" for gap in (seen, real, seen - real, tuned.cv_rmse - tuned.test_rmse)),
        )


def trees(folder: Path) -> None:
    """The same for what boosted trees add to a blend. Each row keeps all its columns."""
    print_header("task", "CV gain from the trees", "gain on an outer holdout", "optimism")
    for task, reading, target, metric in [
        ("ml-100k", {}, "rating", "rmse"),
        ("csc311", {}, "is_correct", "logloss"),
        ("frappe", {"sep": None, "engine": "python"}, "cnt", "rmsle"),
    ]:
        rows = pd.read_csv(files_of(folder, task)["train"], **reading)
        train, held = train_test_split(rows, test_size=0.2, random_state=0)
        settings = {"train": train, "test": held, "metric": metric, "trials": 0}
        settings["columns"], lower = f"rating={target}", ["biased-svd", "svdpp-dual", "knn"]
        with tempfile.TemporaryDirectory() as workspace:
            both = svdstack.run(**settings, models=[*lower, "boosted"], workspace=workspace)
            plain = svdstack.blend(both, models=lower)
        seen, real = plain.cv_score - both.cv_score, plain.test_score - both.test_score
        print_row(f"{task}, {metric}", *(f"{gap:+.4f}" for gap in (seen, real, seen - real)))


def main() -> None:
    parts = {"fold-in": fold_in, "leave-out": leave_out, "refit": refit, "optimism": optimism}
    parts["trees"] = trees
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=list(parts))
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options.folder)


if __name__ == "__main__":
    main()
