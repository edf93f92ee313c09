"""What a run, a model and the other commands give in Python."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import root_mean_squared_error as rmse

import svdstack
from svdstack import InputError
from svdstack.models.registry import create


def test_the_table_is_the_terminals(finished, command):
    table = finished.table()
    shown = command("leaderboard", "first", "--workspace", finished.workspace.root).stdout
    header, _, *lines = shown.splitlines()[: len(table) + 2]
    assert header.split() == " ".join(table.columns).split()
    expected = [[name, f"{score:.4f}"] for name, score in table[["model", "CV RMSE"]].to_numpy()]
    assert [line.split()[:2] for line in lines] == expected
    assert expected[-1] == ["blend", f"{finished.cv_rmse:.4f}"]


def test_predictions_come_by_id(finished, files):
    held, asked = finished.out_of_fold(), finished.test_predictions()
    names = [member.name for member in finished.models]
    assert list(held) == ["user", "item", "fold", "rating", *names, "blend"]
    assert list(asked) == ["user", "item", *names, "blend"]
    ids = {"user": str, "item": str}
    for path in (files.train, finished.folds_file):
        assert len(held.merge(pd.read_csv(path, dtype=ids))) == len(held)
    scores = [rmse(held["rating"], held[name]) for name in (*names, "blend")]
    assert scores == pytest.approx([one.cv_rmse for one in (*finished.models, finished)])
    submitted = pd.read_csv(finished.submission, dtype=ids).merge(asked)
    assert len(submitted) == len(asked)
    np.testing.assert_allclose(submitted["rating"], submitted["blend"], rtol=1e-5)


def test_studies_say_what_they_are_and_are_copies(finished):
    member, study = finished.models[0], finished.studies()["biased-svd"]
    assert study.best_params.items() < member.params.items()
    assert member.tuning_gain == pytest.approx(study.trials[0].value - study.best_value)
    assert (study.user_attrs["model"], study.user_attrs["metric"]) == ("biased-svd", "rmse")
    assert study.user_attrs["train"].endswith("train.csv")
    study.optimize(lambda trial: 0.0, n_trials=1)
    assert len(finished.studies()["biased-svd"].trials) == 2


@pytest.mark.parametrize(
    "name", ["svd", "biased-svd", "asvd", "svdpp-dual", "bayesian-svdpp", "autoencoder", "als"]
)
def test_factors_give_the_predictions_by_their_formula(name, small_demo):
    train, asked = small_demo.train, small_demo.train[["user", "item"]].sample(200, random_state=0)
    model = create(name).set_params(n_factors=8).fit(train[["user", "item"]], train["rating"])
    users = model.user_factors().loc[asked["user"].astype(str)]
    items = model.item_factors().loc[asked["item"].astype(str)]
    u, i = users.to_numpy(), items.to_numpy()
    by_formula = u[:, 0] + i[:, 0] + (u[:, 1:] * i[:, 1:]).sum(axis=1)
    np.testing.assert_allclose(
        by_formula.clip(*model.model_.scale), model.predict(asked), atol=1e-4
    )
    assert list(users)[:2] == ["bias", "factor_0"]


def test_a_blend_gives_the_factors_of_the_member_that_is_named(finished):
    blend = svdstack.load(finished.model_file)
    assert blend.item_factors(member="svdpp").shape == (len(blend.items), 1 + 4)
    with pytest.raises(InputError, match="one of biased-svd, svdpp, svdpp-dual"):
        blend.user_factors()


def test_the_leaderboard_and_a_comparison(used, tmp_path):
    alone = svdstack.blend("first", models="biased-svd", name="alone", workspace=used)
    board = svdstack.leaderboard(used).set_index("name")
    assert board["cv_score"].is_monotonic_increasing
    assert board["members"].to_dict() == {"first": 3, "alone": 1}
    found = svdstack.compare("first", alone)
    assert found.cv.gap == pytest.approx(alone.cv_score - board["cv_score"]["first"], abs=1e-6)
    assert repr(found).startswith("CV: alone is")
    assert svdstack.leaderboard(tmp_path / "none").empty


def test_inspect_split_and_score_take_frames(small_demo, tmp_path):
    rows = small_demo.train
    assert svdstack.inspect(rows, ignore_times=True).rows == len(rows)
    made = svdstack.split(rows, tmp_path, by="user-latest").paths
    solution = pd.read_csv(made["solution"])
    off = svdstack.score(solution.assign(rating=solution["rating"] + 0.25), made["solution"], "mae")
    assert (off.score, off.rows) == (0.25, len(solution))
    with pytest.raises(InputError, match="Did you mean 'encoding'"):
        svdstack.inspect(rows, encodng="utf-8")


def test_inspect_describes_a_model_file(finished, command):
    facts = json.loads(command("inspect", finished.model_file, "--json").stdout)
    assert facts["members"] == [member.name for member in finished.models]
    assert (facts["gives"], facts["columns"]) == ("ratings", ["user", "item"])
    assert "biased-svd, svdpp, svdpp-dual" in command("inspect", finished.model_file).stdout
