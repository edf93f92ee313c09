"""What the command says of itself."""

import json
import re

from svdstack.jobs.progress import Pace
from svdstack.models.registry import MODELS


def test_models_lists_every_model_and_metric(command):
    listed = json.loads(command("models", "--json").stdout)
    purposes = {model["name"]: model["purpose"] for model in listed["models"]}
    assert list(purposes) == list(MODELS)
    assert len(set(filter(None, purposes.values()))) == len(purposes)
    shown = command("models").stdout
    assert all(words in shown for words in ("n_factors=64", "ndcg@K", "lower is better"))


def test_run_leads_with_five_flags_and_tune_offers_no_files(command):
    top, run, tune = (command(*words, "--help").stdout for words in ([], ["run"], ["tune"]))
    flags = re.findall(r"^│ (--[\w-]+)", run, re.MULTILINE)
    assert flags[:5] == ["--train", "--test", "--sample-submission", "--metric", "--preset"]
    assert run.index("─ Results") < run.index("--round-to-scale") < run.index("─ Machines")
    assert "<bool>" not in top + run
    assert ("--out" in run, "--out" in tune, "--save" in tune) == (True, False, False)


def test_the_time_left_forgets_a_slow_start():
    """Compiling makes the first of 100 fits take 30 seconds, and each other takes one."""
    pace, said = Pace(100, iter([0, *range(30, 130)]).__next__), []
    for _ in range(20):
        pace.advance(1)
        said.append(pace.time_left())
    assert list(filter(None, said)) == [f"about {left} s left" for left in range(85, 79, -1)]
