import numpy as np
import pandas as pd
import pytest

import svdstack
from svdstack import InputError
from svdstack.flows.api import train
from svdstack.storage.workspace import Workspace


def train_member(quick, workspace, **settings):
    data = {key: quick[key] for key in ("train", "test", "history", "folds", "threads")}
    return train("svdpp", {"n_factors": 8}, workspace=workspace, **data | settings)


def test_blending_one_run_repeats_it_without_the_cache(finished, used):
    for path in Workspace.at(used).cached_files():
        path.unlink()
    again = svdstack.blend("first", workspace=used)
    assert again.record.timings.fits == 0
    assert again.submission.read_bytes() == finished.submission.read_bytes()
    assert again.model_file.read_bytes() == finished.model_file.read_bytes()


def test_members_of_several_runs_are_stacked(quick, files, used, tmp_path):
    train_member(quick, used, fold_seed=1, name="elsewhere")
    train_member(quick, used, seed=1, name="second", save=tmp_path / "second.svdstack")
    blended = svdstack.blend(workspace=used)
    names = {member.name for member in blended.models}
    assert names == {"biased-svd", "first.svdpp", "svdpp-dual", "second.svdpp"}
    predictions = svdstack.load(blended.model_file).predict(pd.read_csv(files.test))
    np.testing.assert_allclose(predictions, pd.read_csv(blended.submission)["rating"], atol=1e-5)

    with pytest.raises(InputError, match="first and elsewhere have different folds"):
        svdstack.blend("first", "elsewhere", workspace=used)
    train_member(quick, used, seed=2, folds=None, name="third", save=tmp_path / "second.svdstack")
    assert svdstack.blend("first", "second", workspace=used).model_file is None
    with pytest.raises(InputError, match="third has no out-of-fold predictions"):
        svdstack.blend("first", "third", workspace=used)


def test_the_samples_layout_wins_whatever_the_order_of_the_runs(quick, files, used, tmp_path):
    pairs = pd.read_csv(files.test)
    ids = pairs["user"].astype(str) + "_" + pairs["item"].astype(str)
    pd.DataFrame({"Id": ids, "Stars": 3}).to_csv(sample := tmp_path / "sample.csv", index=False)
    train_member(quick, used, sample_submission=None, name="plain")
    train_member(quick, used, sample_submission=sample, seed=1, name="shaped")
    blended = svdstack.blend("plain", "shaped", workspace=used)
    assert blended.submission.read_text().startswith("Id,Stars\n")
    assert "The submission is laid out like that of shaped." in blended.record.notes
    assert blended.record.settings["sample_submission"] == str(sample)
    assert "preset" not in blended.record.settings


def test_a_shared_member_is_taken_from_the_run_that_saved_it(quick, used):
    unsaved = svdstack.run(**quick, workspace=used, save_model=False)
    assert svdstack.blend(unsaved, "first").model_file.is_file()


def test_another_tools_predictions_are_matched_by_id(finished, files, used):
    rng = np.random.default_rng(0)
    out_of_fold = pd.read_csv(finished.folds_file)
    truth = pd.read_csv(files.train)["rating"]
    out_of_fold["rating"] = truth + rng.normal(0, 0.1, len(truth))
    theirs = out_of_fold.sample(frac=1, random_state=0), pd.read_csv(files.solution)[::-1]
    with pytest.raises(InputError, match=r"own training rows.*--trust-members"):
        svdstack.blend("first", members={"oracle": theirs}, workspace=used)
    blended = svdstack.blend(
        "first", members={"oracle": theirs}, trust_members=True, workspace=used
    )
    assert blended.models[-1].weight > 0.8
    assert blended.model_file is None
    errors = pd.read_csv(blended.submission)["rating"] - pd.read_csv(files.solution)["rating"]
    assert errors.abs().mean() < 0.1

    shuffled = out_of_fold.assign(fold=rng.permutation(out_of_fold["fold"]))
    with pytest.raises(InputError, match="other folds"):
        svdstack.blend(members={"oracle": (shuffled, theirs[1])}, workspace=used)


def test_missing_runs_are_named(used, workspace):
    with pytest.raises(InputError, match="Did you mean 'first'"):
        svdstack.blend("frist", workspace=used)
    with pytest.raises(InputError, match="nothing to blend"):
        svdstack.blend(workspace=workspace)
