"""What a model or a run is given is used, or refused."""

import numpy as np
import pandas as pd
import pytest

import svdstack
from svdstack import SLIM, BiasedSVD, InputError, Member
from svdstack.ensemble.members import Role
from svdstack.flows import api, preparing
from svdstack.flows.demo import demo
from svdstack.jobs.progress import Progress
from svdstack.models.registry import create, named
from svdstack.settings.settings import Settings

RNG = np.random.default_rng(0)
PAIRS = pd.DataFrame(np.column_stack(np.divmod(RNG.permutation(900), 30)), columns=["user", "item"])
ROWS = PAIRS[:300].assign(rating=RNG.integers(1, 6, 300))
HISTORY = PAIRS[300:450]
SIDES = {
    f"{side}_features": pd.DataFrame({side: range(30), "kind": ["a", "b"] * 15}) for side in PAIRS
}


def members(**settings):
    checked = Settings.of({"train": ROWS, "preset": "fast"}, settings)
    return [recipe.name for recipe in preparing.prepare("run", checked, Progress()).recipes]


@pytest.mark.parametrize("name", named(Role.SCORER, Role.RERANKER))
def test_an_estimator_changes_with_each_further_input_or_refuses_it(name, small):
    X = ROWS.assign(time=1.6e9 + 1e5 * ROWS.index)
    for keyword, given in {"history": HISTORY, **SIDES}.items():
        if not getattr(
            create(name), f"reads_{keyword if keyword == 'history' else 'side_features'}"
        ):
            with pytest.raises(InputError, match=f"does not use {keyword}="):
                create(name).fit(X, **{keyword: given})
        elif name != "boosted":  # Trees may find no use for a column of noise.
            told, blind = (small(name, n_epochs=4).fit(X, **{keyword: x}) for x in (given, None))
            asked = X.drop(columns="rating")
            assert not np.array_equal(told.predict(asked), blind.predict(asked))


def test_a_ranker_refuses_side_tables_and_a_factor_model_named_context():
    with pytest.raises(InputError, match=r"does not use item_features=.*Content"):
        SLIM().fit(PAIRS[:300], item_features=SIDES["item_features"])
    with pytest.raises(InputError, match="does not use context="):
        BiasedSVD().fit(ROWS.assign(place=["home", "work"] * 150), context="place")


def test_a_run_refuses_history_that_no_member_reads():
    class Own:
        def fit(self, X, y, history=None): ...
        def predict(self, X): ...

    with pytest.raises(InputError, match="--history is not used by biased-svd, knn, boosted"):
        members(models="biased-svd,knn,boosted", history=HISTORY)
    assert members(models="knn,asvd", history=HISTORY) == ["knn", "asvd"]
    assert members(models=[Member("own", Own())], history=HISTORY) == ["own"]
    marked = pd.concat([ROWS, HISTORY.assign(rating=0)])
    assert members(models="knn", train=marked, history_marker=0) == ["knn"]


def test_settings_bring_a_presets_member_into_the_run_or_are_refused():
    assert "boosted" not in members()
    assert "boosted" in members(set={"boosted.n_epochs": 1})
    assert "boosted" in members(search={"boosted.n_leaves": [4, 8]})
    for name, why in (("time-svdpp-dual", "a time"), ("text-ridge", "text")):
        with pytest.raises(InputError, match=f"{name} cannot be used: it needs .*{why}.*--set"):
            members(set={f"{name}.reg": 1.0})


def test_a_blend_keeps_the_model_of_a_member_that_had_no_use_for_history(workspace):
    data = {"train": ROWS, "test": PAIRS[450:500], "folds": 2, "threads": 1, "workspace": workspace}
    pins = {"n_factors": 4, "n_epochs": 4}
    api.train("biased-svd", pins, **data, save=workspace / "one.svdstack")
    api.train("svdpp", pins, **data, history=HISTORY, save=workspace / "other.svdstack")
    done = svdstack.blend(workspace=workspace)
    assert len(done.models) == 2
    predictions = svdstack.load(done.model_file).predict(data["test"])
    np.testing.assert_allclose(predictions, pd.read_csv(done.submission)["rating"], atol=1e-5)


def test_the_demo_leaves_out_its_history_for_a_member_that_reads_none(workspace):
    done, _ = demo(models="biased-svd", trials=0, folds=2, threads=1, workspace=workspace)
    assert done.submission.is_file()
    assert "history" not in done.record.settings
