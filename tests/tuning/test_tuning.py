import optuna
import pytest
from optuna.trial import TrialState

import svdstack
from svdstack import BiasedSVD, Member
from svdstack.jobs.job import curve_epochs, pruned_at, pruning_thresholds
from svdstack.metrics.metric import RMSE, MetricInfo
from svdstack.models.parameters import Choice, Integers, Uniform
from svdstack.services.sqlite_files import sqlite_uri
from svdstack.storage.records import Trial
from svdstack.storage.workspace import Workspace
from svdstack.tuning.studies import Study, open_storage

SPACE = {"x": Uniform(0.01, 10, log=True), "n": Integers(1, 9), "kind": Choice(("a", "b"))}


def stored_trials(run):
    storage = sqlite_uri(run.workspace.mlruns / "optuna.db")
    return optuna.load_study(study_name=run.models[0].study, storage=storage).trials


def tune(files, workspace, space, trials):
    member = Member("tuned", BiasedSVD(n_factors=4, n_epochs=16), space)
    return svdstack.tune(
        train=files.train, models=[member], trials=trials, folds=2, threads=1, workspace=workspace
    )


def search(folder, stops):
    for total in stops:
        with open_storage(Workspace.at(folder)) as storage:
            study = Study(storage, "toy", SPACE, 3, RMSE.info)
            while len(study.trials) < total:
                for params in study.propose({"x": 1.0, "n": 20, "kind": "b"}, total):
                    failed = params["x"] > 3
                    score = None if failed else abs(params["x"] - 0.5) + params["n"] / 9
                    state = "failed" if failed else "complete"
                    study.add(Trial(len(study.trials), params, state, score, [], 0.0))
    return study.trials


def test_stopping_anywhere_changes_no_trial(tmp_path):
    whole = search(tmp_path / "whole", [14])
    assert search(tmp_path / "pieces", [1, 3, 4, 6, 13, 14]) == whole
    assert len({trial.params["x"] for trial in whole}) == 14
    assert whole[0].params == {"x": 1.0, "n": 9, "kind": "b"}


def test_a_distributions_step_is_kept(files, workspace):
    space = {
        "reg": optuna.distributions.FloatDistribution(0.01, 0.31, step=0.1),
        "n_epochs": optuna.distributions.IntDistribution(3, 23, step=10),
    }
    trials = stored_trials(tune(files, workspace, space, 6))
    assert [trial.distributions for trial in trials] == [space] * 6
    assert trials[0].params["n_epochs"] == 13  # The nearest to its own 16.
    assert {round(trial.params["reg"], 9) for trial in trials} <= {0.01, 0.11, 0.21, 0.31}


def test_the_first_trial_is_the_defaults_and_pinned_parameters_are_not_searched(finished):
    first = stored_trials(finished)[0]
    assert first.params["reg"] == BiasedSVD().reg
    assert not first.params.keys() & {"n_factors", "n_epochs"}


def test_an_untuned_run_shares_its_fits_with_the_first_trial(files, workspace):
    tune(files, workspace, {"reg": (0.0, 1.0)}, trials=1)
    member = Member("untuned", BiasedSVD(n_factors=4, n_epochs=16), {})
    run = svdstack.run(train=files.train, models=[member], folds=2, workspace=workspace)
    assert (run.record.timings.reused_fits, run.record.timings.fits) == (2, 1)


def test_a_diverged_trial_is_one_failed_trial(files, workspace):
    run = tune(files, workspace, {"learning_rate": [0.01, 50.0]}, trials=6)
    states = {trial.params["learning_rate"]: trial.state for trial in stored_trials(run)}
    assert states == {0.01: TrialState.COMPLETE, 50.0: TrialState.FAIL}
    assert run.models[0].params["learning_rate"] == 0.01


def test_pruning_depends_neither_on_the_cache_nor_on_where_a_study_stopped(files, new_workspace):
    space, workspace = {"learning_rate": (1e-4, 0.03, True)}, new_workspace()
    whole = stored_trials(tune(files, workspace, space, trials=16))
    pruned = [trial for trial in whole if trial.state == TrialState.PRUNED]
    assert pruned
    assert all(trial.number >= 4 and 8 <= trial.last_step < 16 for trial in pruned)

    other = new_workspace()
    unpruned = Member("tuned", BiasedSVD(n_factors=4, n_epochs=16, **pruned[0].params), {})
    svdstack.run(train=files.train, models=[unpruned], folds=2, threads=1, workspace=other)
    tune(files, other, space, trials=5)
    pieces = stored_trials(tune(files, other, space, trials=16))
    assert [(t.params, t.state, t.value) for t in pieces] == [
        (t.params, t.state, t.value) for t in whole
    ]


@pytest.mark.parametrize(
    ("scores", "points"),
    [
        ([1.2, 1.1, 1.0, 0.95, 0.92, 0.91, 0.9, 0.9], None),
        ([1.3, 1.3, 1.3, 1.3, 1.3, 1.3, 1.3, 1.3], 4),
        ([2.0, 1.6, 1.3, 1.1, 1.0, 0.93, 0.89, 0.85], None),
        ([1.0, 0.9, 0.9, 0.9, 0.9, 1.0, 1.1, 1.2], 6),
    ],
    ids=["the median", "stuck", "slow starter", "overfits"],
)
@pytest.mark.parametrize("higher_is_better", [False, True])
def test_the_pruning_rule(scores, points, higher_is_better):
    def curve(errors):
        return [(n, 2 - error if higher_is_better else error) for n, error in enumerate(errors, 1)]

    median, info = (
        curve([1.2, 1.1, 1.0, 0.95, 0.92, 0.91, 0.9, 0.9]),
        MetricInfo("", higher_is_better),
    )
    bar = pruning_thresholds([Trial(n, {}, "complete", 0.9, median, 0.0) for n in range(4)], info)
    assert pruned_at(curve(scores), bar, info) == points


def test_a_curve_has_up_to_eight_points_and_ends_on_the_last_epoch():
    assert curve_epochs(3) == [1, 2, 3]
    assert curve_epochs(30) == [4, 8, 12, 15, 19, 23, 27, 30]


class Fragile(BiasedSVD):
    """Diverges on all the ratings with the penalty that scores best on half of them."""

    def fit(self, X, y):
        if self.reg < 1 and len(y) > 1_500:
            raise svdstack.DivergenceError("learning_rate is too high.")
        return super().fit(X, y)


def test_a_setting_that_diverges_later_gives_way_to_the_next_best(files, workspace):
    member = Member("fragile", Fragile(n_factors=4, reg=0.05), {"reg": [0.05, 5.0]})
    run = svdstack.run(train=files.train, models=[member], trials=6, folds=2, workspace=workspace)
    assert min(stored_trials(run), key=lambda trial: trial.value).params["reg"] == 0.05
    assert run.models[0].params["reg"] == 5.0
