"""The scripts in flows/."""

import runpy
from pathlib import Path

import pytest

from svdstack.data.synthetic import make_shop

SCRIPTS = Path(__file__).parents[2] / "flows"


@pytest.mark.parametrize(
    "script", ["competition.py", "tuning_campaign.py", "blend_seeds.py", "own_metric.py"]
)
def test_a_script_ends_with_a_submission(script, run_script):
    assert run_script(SCRIPTS / script).startswith("user,item,rating")


def test_the_deployments_flow_runs_a_config(run_deployment):
    assert run_deployment(SCRIPTS / "deployment.py").is_file()


def test_the_deployment_reports_a_run_of_lists(scaled_down, capsys):
    make_shop(300, 200)[0].to_csv("bought.csv", index=False)
    Path("c.toml").write_text("train='bought.csv'\nmetric='map@5'\nmodels='popularity'")
    runpy.run_path(str(SCRIPTS / "deployment.py"))["competition"].fn("c.toml")
    assert capsys.readouterr().out.startswith("map@5 0.")
