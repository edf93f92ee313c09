"""What a limit decides. The limits are far from any boundary, so no clock can fail a test."""

import numpy as np
import pandas as pd

import svdstack
from svdstack import BiasedSVD, Member


def test_a_limit_that_is_already_over_still_gives_a_submission(finished, quick, workspace):
    run = svdstack.run(**quick, time_limit=0.001, workspace=workspace)
    assert len(run.models) == 1
    assert np.isfinite(pd.read_csv(run.submission)["rating"]).all()
    assert any("cut the training" in note for note in run.record.notes)
    # Nothing unfinished was cached or stored as a trial.
    later = svdstack.run(**quick, workspace=workspace)
    assert later.submission.read_bytes() == finished.submission.read_bytes()


def test_an_ample_limit_changes_nothing(finished, quick, workspace):
    run = svdstack.run(**quick, time_limit="10h", workspace=workspace)
    assert run.submission.read_bytes() == finished.submission.read_bytes()


def test_a_member_that_cannot_finish_is_given_up_at_once(files, workspace):
    endless = Member("endless", BiasedSVD(n_factors=16, n_epochs=1_000_000), {})
    brief = Member("brief", BiasedSVD(n_factors=4, n_epochs=8), {})
    settings = {"train": files.train, "folds": 20, "threads": 1, "workspace": workspace}
    run = svdstack.run(models=[endless, brief], time_limit="60s", **settings)
    assert [member.name for member in run.models] == ["brief"]
    assert "The time limit leaves no room for endless." in run.record.notes
