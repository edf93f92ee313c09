"""The scripts in flows/."""

import io
import runpy
from pathlib import Path

import pandas as pd
import pytest

from svdstack.data.synthetic import make_shop
from svdstack.settings.members import PRESETS

SCRIPTS = Path(__file__).parents[2] / "flows"
SHIPPED_PRESET = PRESETS["default"]


@pytest.mark.parametrize("script", ["competition.py", "tuning_campaign.py", "own_metric.py"])
def test_a_script_submits_every_pair_and_beats_the_mean(script, run_script, files, monkeypatch):
    monkeypatch.setitem(PRESETS, "default", SHIPPED_PRESET)
    submitted = pd.read_csv(io.StringIO(run_script(SCRIPTS / script)))
    solution, train = pd.read_csv(files.solution), pd.read_csv(files.train)
    assert list(submitted) == ["user", "item", "rating"]
    assert submitted[["user", "item"]].equals(solution[["user", "item"]])
    assert submitted["rating"].between(train["rating"].min(), train["rating"].max()).all()
    # Errors about their own mean, since own_metric.py predicts low on purpose.
    assert (submitted["rating"] - solution["rating"]).std() < 0.95 * solution["rating"].std()


def test_the_deployments_flow_runs_a_config(run_deployment):
    assert run_deployment(SCRIPTS / "deployment.py").is_file()


def test_the_deployment_reports_a_run_of_lists(scaled_down, capsys):
    make_shop(300, 200)[0].to_csv("bought.csv", index=False)
    Path("c.toml").write_text("train='bought.csv'\nmetric='map@5'\nmodels='popularity'")
    runpy.run_path(str(SCRIPTS / "deployment.py"))["competition"].fn("c.toml")
    assert capsys.readouterr().out.startswith("map@5 0.")
