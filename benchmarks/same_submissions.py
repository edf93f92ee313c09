"""Whether a change to the code changes any result: small runs of every kind, compared by bytes.

    python benchmarks/same_submissions.py FOLDER [RUN ...]

The first call makes the data in FOLDER and records each run there. Later calls, on other code,
say what differs: the submission, a score, or what the saved model predicts and recommends.
"""

import hashlib
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import svdstack
from svdstack.data.synthetic import make_demo, make_shop
from svdstack.models.registry import create

SMALL = {"n_factors": 8, "n_epochs": 6}
RETRIEVERS = ["slim", "item-knn-dual", "als", "graph-svd", "svdpp-rank", "ease", "popularity"]
RUNS = {
    "ratings": {
        "data": "ratings",
        "models": ["svdpp-dual", "asvd", "time-svdpp", "knn", "bayesian-svdpp", "boosted"],
        "trials": 2,
    },
    "levels": {"data": "ratings", "models": ["biased-svd", "autoencoder"], "metric": "mae"},
    "labels": {"data": "labels", "models": ["bayesian-probit", "svd"], "metric": "logloss"},
    "text": {"data": "text", "models": ["biased-svd", "text-ridge", "boosted"], "seeds": 2},
    "lists": {"data": "shop", "models": [*RETRIEVERS, "boosted"], "metric": "ndcg@10", "trials": 2},
    "one-list": {"data": "shop", "models": ["als"], "metric": "map@5", "seeds": 2},
    "repeats": {"data": "again", "models": ["repeat", "rp3beta", "boosted"], "metric": "recall@10"},
    "liked": {
        "data": "ratings",
        "models": ["slim-dual", "als", "content", "svdpp", "boosted"],
        "metric": "ndcg@10",
        "liked_from": 4,
    },
    "pairs": {
        "data": "pairs",
        "models": ["slim", "als", "boosted"],
        "metric": "auc",
        "implicit": True,
        "seeds": 2,
    },
    "halves": {
        "data": "pairs",
        "models": ["rp3beta", "ease"],
        "metric": "accuracy",
        "implicit": True,
        "positive_share": 0.5,
    },
}


def write_data(folder):
    files = make_demo(400, 150, ratings_per_user=30).write(folder / "ratings")
    train, test = pd.read_csv(files.train), pd.read_csv(files.test)
    test["rating"] = pd.read_csv(files.solution)["rating"]
    rng, both = np.random.default_rng(0), (train, test)
    words = np.array(["awful", "poor", "fine", "good", "superb", "superb"])
    padding = [f"word{n}" for n in range(300)]

    def reviews(rows):
        hints = words[(rows["rating"] - 1 + rng.random(len(rows))).astype(int)]
        return [f"{' '.join(rng.choice(padding, 12))}. It is {hint}." for hint in hints]

    bought, later = make_shop(600, 400)
    true = later[["user", "item"]].assign(label=1)
    false = true.assign(item=rng.permutation(true["item"]), label=0)
    pairs = pd.concat([true, false]).drop_duplicates(["user", "item"]).sort_values(["user", "item"])
    tables = {
        "ratings": both,
        "labels": [rows.assign(rating=(rows["rating"] > 3) * 1) for rows in both],
        "text": [rows[:3000].assign(review=reviews(rows[:3000])) for rows in both],
        "shop": (bought, later),
        "again": make_shop(600, 400, again=0.4),
        "pairs": (bought, pairs),
    }
    for name, (train, test) in tables.items():
        train.to_csv(folder / f"{name}-train.csv", index=False)
        test.to_csv(folder / f"{name}-test.csv", index=False)
    genres = pd.DataFrame({"item": both[0]["item"].unique()})
    genres.assign(genre=rng.choice(list("abcde"), len(genres))).to_csv(
        folder / "items.csv", index=False
    )


def digest(content):
    text = content if isinstance(content, str) else content.to_csv()
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def results_of(folder, workspace, data, models, trials=0, **settings):
    train, test = (folder / f"{data}-{part}.csv" for part in ("train", "test"))
    if "content" in models:
        settings["item_features"] = folder / "items.csv"
    known = {name: create(name).get_params() for name in models}
    pins = {name: SMALL for name in models if known[name]["n_epochs"] > 8}
    pins |= {name: {"n_epochs": 1} for name in models if name == "boosted"}
    settings |= {"models": models, "set": pins, "trials": trials, "folds": 2, "threads": 1}
    run = svdstack.run(train=train, test=test, workspace=workspace, **settings)
    model, rows = svdstack.load(run.model_file), pd.read_csv(test)
    history = pd.read_csv(train)[:12].assign(user="somebody")
    folded = model.fold_in(history) if "rating" not in history else model
    return {
        "submission": digest(run.submission.read_text()),
        "scores": [run.cv_score, run.test_score],
        "members": [[member.name, member.cv_score, member.test_score] for member in run.models],
        "out of fold": digest(run.out_of_fold()),
        "test predictions": digest(run.test_predictions()),
        "predict": digest(pd.Series(model.predict(rows))),
        "recommend": digest(folded.recommend(n=5, allow_missing_columns=True)),
    }


def main(folder, *names):
    folder = Path(folder).resolve()
    if not folder.exists():
        write_data(folder)
    differing = 0
    with tempfile.TemporaryDirectory() as workspace:
        for name in names or RUNS:
            started, path = time.time(), folder / f"{name}.json"
            now = results_of(folder, workspace, **RUNS[name])
            if not path.exists():
                path.write_text(json.dumps(now))
            before = json.loads(path.read_text())
            changed = [key for key in now if now[key] != before[key]]
            print(f"{name}, {time.time() - started:.0f} s: {', '.join(changed) or 'the same'}")
            for key in {"scores", "members"} & set(changed):
                print(f"  {before[key]}\n  {now[key]}")
            differing += bool(changed)
    return differing


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
