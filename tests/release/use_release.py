"""Uses svdstack as a user of a release did. It runs on that release's source, in a workspace.

Later code must open what it leaves in the folder, and offer the documented part of `offered.json`.
"""

import contextlib
import io
import json
import pickle
import re
import shutil
import sys
from pathlib import Path

import pandas as pd
import typer

import svdstack
from svdstack.cli.main import app

SMALL = {"n_factors": 4, "n_epochs": 8}
# Between them, these hold every type that a model file or a pickle can name.
MODELS = {
    "time-svdpp": svdstack.TimeSVDPlusPlus(**SMALL),
    "knn": svdstack.Neighbours(**SMALL),
    "bayesian-probit": svdstack.BayesianSVDPlusPlus(**SMALL, ordered_probit=True),
}
RUN = (
    "run --train train.csv --test test.csv --trials 2 --folds 2 --threads 1 --name tuned "
    f"--models {','.join(MODELS)} "
    + " ".join(f"--set {model}.{name}={size}" for model in MODELS for name, size in SMALL.items())
)
TASKS = {
    "reviews": "--models text-ridge,boosted --trials 0 --folds 2 --set boosted.n_epochs=1",
    "lists": "--models popularity,slim,boosted --metric map@5 --trials 1 --set boosted.n_epochs=1",
    "pairs": "--models popularity,slim --implicit --metric auc --trials 0",
}
"""Those that the first release could not do."""
NAMED = (
    "train text-ridge --train reviews/train.csv --test reviews/test.csv --workspace reviews "
    "--out reviews/mine.csv --save reviews/mine.svdstack"
)
TUNED = "mlruns/runs/tuned/competition.toml"
COMMANDS = [
    f"run {TUNED}",
    f"tune {TUNED}",
    "train time-svdpp --train train.csv --test test.csv --factors 4 --set n_epochs=3 --folds 2",
    "demo --models time-svdpp --trials 0 --workspace .",
    "blend tuned train-4",
    "leaderboard",
    "leaderboard tuned",
    "compare tuned train-4",
    "cache",
    "inspect train.csv",
    "split train.csv --force",
    "score submissions/tuned.csv test.csv",
    "predict models/tuned.svdstack test.csv --out predicted.csv",
    "recommend models/tuned.svdstack --user 1",
]


def answer(words):
    with contextlib.redirect_stdout(printed := io.StringIO()):
        app([*words, "--json"], standalone_mode=False)
    return json.loads(printed.getvalue())


def key_paths(value, path=""):
    if isinstance(value, list):
        return {found for part in value for found in key_paths(part, path)}
    if not isinstance(value, dict) or path.endswith(".differences"):  # Its keys are data.
        return {path}
    return {path}.union(*(key_paths(part, f"{path}.{key}") for key, part in value.items()))


def flags():
    return {
        f"{name} {spelling}"
        for name, command in typer.main.get_command(app).commands.items()
        for param in command.params
        for spelling in [*param.opts, *param.secondary_opts]
        if spelling.startswith("-")
    }


def offered():
    answers = {line.split()[0] + str(n): answer(line.split()) for n, line in enumerate(COMMANDS)}
    return {"flags": flags(), "json": key_paths(answers)}


def documented(offered, manual):
    """The flags that the manual spells out, and the keys that it names where it says `--json`."""
    spellings = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", manual))
    on_json = " ".join(part for part in manual.split("\n\n") if "--json" in part)
    keys = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", on_json))))
    return {
        "flags": {flag for flag in offered["flags"] if flag.split()[1] in spellings},
        "json": {path for path in offered["json"] if path.rpartition(".")[2] in keys},
    }


def served(model, name):
    """What a model gives for the test file of the task of this name."""
    asked = pd.read_csv(f"{name}/test.csv")
    if name == "lists":
        return model.recommend(asked["user"].unique(), 5)["item"].astype(int).tolist()
    return model.predict(asked.drop(columns="rating", errors="ignore")).tolist()


def store_tasks():
    """A workspace in each task's folder. Its files were named by the user, or else by the run."""
    for name, flags in TASKS.items():
        shutil.copytree("../empty", name, dirs_exist_ok=True)
        files = f"--train {name}/train.csv --test {name}/test.csv --workspace {name}"
        answer(f"run {files} {flags} --threads 1 --name old".split())
        blend = svdstack.load(f"{name}/models/old.svdstack")
        train = pd.read_csv(f"{name}/train.csv")
        if name == "reviews":
            alone = svdstack.BoostedTrees(n_epochs=1).fit(
                train.drop(columns="rating"), train["rating"]
            )
        else:
            alone = svdstack.SLIM().fit(train[["user", "item"]])
        models = {"blend": blend, "alone": alone}
        expected = {kind: served(model, name) for kind, model in models.items()}
        Path(name, "fitted.pickle").write_bytes(pickle.dumps(models))
        Path(name, "expected.json").write_text(json.dumps(expected))
    answer(NAMED.split())


def store():
    assert answer(RUN.split())["name"] == "tuned"
    train, test = (pd.read_csv(f"{name}.csv") for name in ("train", "test"))
    columns = ["user", "item", "timestamp"]
    pickled = {"blend": svdstack.load("models/tuned.svdstack")}
    for name, model in MODELS.items():
        pickled[name] = model.fit(train[columns], train["rating"])
    expected = {}
    for name, model in pickled.items():
        expected[name] = model.predict(test[columns])
        model.recommend(1)  # What it has worked out on the way is pickled too.
    Path("fitted.pickle").write_bytes(pickle.dumps(pickled))
    pd.DataFrame(expected).to_csv("expected.csv", index=False)


if __name__ == "__main__":
    store()
    if Path("reviews").exists():
        store_tasks()
    shutil.copytree(".", "../stored")
    if "--offered" in sys.argv:
        Path("../offered.json").write_text(json.dumps(offered(), default=sorted))
    print(svdstack.__file__)
