"""The scripts in flows/, with smaller models and fewer trials than they ask for."""

import runpy
import sys
from pathlib import Path

import pytest

import svdstack
from svdstack.flows.config.presets import PRESETS, Preset

SCRIPTS = Path(__file__).parents[2] / "flows"


@pytest.fixture(autouse=True)
def scaled_down(workspace, monkeypatch):
    def capped(flow):
        return lambda *args, **given: flow(*args, **given | {"trials": 1, "threads": 1})

    small = {"n_factors": 4, "n_epochs": 4}
    names = ["biased-svd", "asvd", "asvd-dual", "svdpp", "svdpp-dual"]
    monkeypatch.setitem(PRESETS, "default", Preset(dict.fromkeys(names, small), 1, 2))
    monkeypatch.setitem(PRESETS, "fast", Preset({"svdpp": small}, 0, 2))
    monkeypatch.setitem(vars(svdstack), "run", capped(svdstack.run))
    monkeypatch.setitem(vars(svdstack), "tune", capped(svdstack.tune))
    monkeypatch.chdir(workspace)


@pytest.mark.parametrize("script", ["competition.py", "tuning_campaign.py", "blend_seeds.py"])
def test_a_script_ends_with_a_submission(script, files, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, str(files.train), str(files.test)])
    runpy.run_path(str(SCRIPTS / script), run_name="__main__")
    assert Path(capsys.readouterr().out.split()[-1]).read_text().startswith("user,item,rating")


def test_the_deployments_flow_runs_a_config(files, workspace, prefect_api):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    (workspace / "c.toml").write_text(f"train='{files.train}'\ntest='{files.test}'\npreset='fast'")
    with temporary_settings({PREFECT_API_URL: prefect_api.url}):
        runpy.run_path(str(SCRIPTS / "deployment.py"))["competition"]("c.toml")
    assert (workspace / "submissions" / "fast-1.csv").is_file()
