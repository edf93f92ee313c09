"""The scripts in flows/."""

from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "flows"


@pytest.mark.parametrize(
    "script", ["competition.py", "tuning_campaign.py", "blend_seeds.py", "own_metric.py"]
)
def test_a_script_ends_with_a_submission(script, run_script):
    assert run_script(SCRIPTS / script).startswith("user,item,rating")


def test_the_deployments_flow_runs_a_config(run_deployment):
    assert run_deployment(SCRIPTS / "deployment.py").is_file()
