"""Uses svdstack as a user of a release did. It runs on that release's source, in a workspace.

What it leaves in the folder, and its `offered.json`, are what later code is held to.
"""

import contextlib
import inspect
import io
import json
import pickle
import shutil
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
TUNED = "mlruns/runs/tuned/competition.toml"
COMMANDS = [
    f"run {TUNED}",
    f"tune {TUNED}",
    "train time-svdpp --train train.csv --test test.csv --factors 4 --epochs 3 --folds 2",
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
    }


def arguments(label, function):
    """Each argument's name, with its position where a caller may rely on that."""
    found = {label}
    with contextlib.suppress(TypeError, ValueError):
        for at, param in enumerate(inspect.signature(function).parameters.values()):
            if param.kind is param.POSITIONAL_OR_KEYWORD:
                found.add(f"{label}({at}: {param.name})")
            found.add(f"{label}({param.name})")
    return found


def python_names(*returned):
    """The public names, and the attributes of their classes and of the objects they return."""
    public = {name: getattr(svdstack, name) for name in svdstack.__all__}
    found = set().union(*(arguments(name, thing) for name, thing in public.items()))
    classes = {name: thing for name, thing in public.items() if inspect.isclass(thing)}
    for label, thing in [*classes.items(), *enumerate(returned)]:
        for name in dir(thing):
            if not name.startswith(("_", "model_")) or name == "model_file":
                found |= arguments(f"{label}.{name}", getattr(thing, name, None))
    return found


def offered():
    answers = {line.split()[0] + str(n): answer(line.split()) for n, line in enumerate(COMMANDS)}
    run = svdstack.blend("tuned")
    return {
        "flags": flags(),
        "json": key_paths(answers),
        "python": python_names(run, run.models[0], svdstack.load(run.model_file)),
    }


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
    shutil.copytree(".", "../stored")
    Path("../offered.json").write_text(json.dumps(offered(), default=sorted))
    print(svdstack.__file__)
