"""The commands inspect, split and score."""

import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from svdstack.cli.main import app
from svdstack.data.synthetic import make_demo
from svdstack.errors import InputError


def invoke(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def ratings(tmp_path):
    make_demo(60, 40, ratings_per_user=10).train.to_csv(tmp_path / "all.csv", index=False)
    return tmp_path / "all.csv"


def test_inspect_counts_and_shows_names_as_typed(tmp_path):
    path = tmp_path / "[bold]a.csv"
    path.write_text("[red]Movie;User;Score\n31;7;1,5\n31;7;4\n32;8;4\n33;8;0\n")
    flags = ["--columns", "item,user,rating", "--history-marker", 0]
    facts = json.loads(invoke("inspect", path, "--json", *flags))
    expected = {"rows": 3, "users": 2, "items": 2, "duplicates": 1, "has_time": False}
    expected |= {"rating_min": 1.5, "rating_max": 4, "rating_mean": 9.5 / 3, "sparsity": 0.5}
    assert {name: facts[name] for name in expected} == expected
    assert facts["histogram"] == {"1.5": 1, "4": 2}
    shown = invoke("inspect", path, *flags)
    assert "[bold]a.csv: 4 rows; semicolons, a header; item = '[red]Movie'" in shown
    assert "  4  2  " + "#" * 40 in shown


@pytest.mark.parametrize(
    "text", ["7,31,2005-09-06\n", "user,item,rating,date\n7,31,?,2005-09-06\n"]
)
def test_inspect_takes_a_file_of_pairs(text, tmp_path):
    (tmp_path / "test.csv").write_text(text)
    facts = json.loads(invoke("inspect", tmp_path / "test.csv", "--json"))
    assert (facts["rating_mean"], facts["first_time"]) == (None, "2005-09-06 00:00:00")
    assert "ratings     none" in invoke("inspect", tmp_path / "test.csv")


def test_inspect_bins_a_wide_scale(tmp_path):
    (tmp_path / "a.csv").write_text("".join(f"{n},{n},{n}\n" for n in range(101)))
    histogram = json.loads(invoke("inspect", tmp_path / "a.csv", "--json"))["histogram"]
    assert (len(histogram), histogram["0 to 10"], sum(histogram.values())) == (10, 10, 101)


def test_the_default_split_is_the_published_recipe(ratings, tmp_path):
    written = json.loads(invoke("split", ratings, "--out", tmp_path / "local", "--json"))
    frame = pd.read_csv(ratings)
    order = np.arange(len(frame))
    np.random.RandomState(1234).shuffle(order)
    test_rows = np.sort(order[: len(frame) // 10])
    expected = {
        "train": frame.drop(index=test_rows),
        "test": frame.loc[test_rows, ["user", "item", "timestamp"]],
        "solution": frame.loc[test_rows, ["user", "item", "rating"]],
    }
    for name, table in expected.items():
        assert pd.read_csv(written[name]).equals(table.reset_index(drop=True))
    assert written["test_rows"] == len(test_rows)


@pytest.mark.parametrize("by", ["latest", "user-latest", "new-users"])
def test_a_split_can_be_scored(by, ratings, tmp_path):
    invoke("split", ratings, "--out", tmp_path, "--by", by, "--test-share", 0.2)
    sample, solution = tmp_path / "sample_submission.csv", tmp_path / "solution.csv"
    errors = pd.read_csv(sample)["rating"] - pd.read_csv(solution)["rating"]
    rmse, mae = np.sqrt((errors**2).mean()), errors.abs().mean()
    scored = json.loads(invoke("score", sample, solution, "--json"))
    assert scored == {
        "metric": "rmse",
        "score": pytest.approx(rmse),
        "rows": len(errors),
        "parts": {},
    }
    assert f"RMSE  {rmse:.5f}\nMAE   {mae:.5f}" in invoke("score", sample, solution)
    assert len(errors) == pytest.approx(0.2 * len(pd.read_csv(ratings)), rel=0.15)
    with pytest.raises(InputError, match="submission comes first"):
        invoke("score", solution, sample)


def test_split_replaces_nothing_unless_forced_and_never_its_input(ratings, tmp_path):
    (tmp_path / "test.csv").write_text("mine")
    with pytest.raises(InputError, match="--force"):
        invoke("split", ratings, "--out", tmp_path)
    assert not (tmp_path / "train.csv").exists()
    invoke("split", ratings, "--out", tmp_path, "--force")
    with pytest.raises(InputError, match="one of the input files"):
        invoke("split", tmp_path / "train.csv", "--out", tmp_path, "--force")


def test_context_goes_from_the_flags_to_the_model_file(command, files, workspace, tmp_path):
    def with_weather(path):
        rows = pd.read_csv(path)
        rows.assign(weather=rows.index % 3, shop=rows.index % 2).to_csv(tmp_path / path.name)
        return tmp_path / path.name

    train, test, model = with_weather(files.train), with_weather(files.test), tmp_path / "model"
    arguments = "train", "boosted", "--set", "n_epochs=1", "--train", train, "--test", test
    arguments += "--workspace", workspace, "--save", model, "--context", "weather"
    assert "contradict" in command(*arguments, "--no-context").stderr
    assert "Context: 'weather' (number)\n" in command(*arguments).stderr
    for pairs, status in ((test, 0), (files.test, 2)):
        said = command("predict", model, pairs, "--out", tmp_path / "out.csv")
        assert (said.status, "trained with 'weather'" in said.stderr) == (status, status == 2)
    assert "Context" not in command(*arguments[:-2], "--no-context").stderr
