"""Writing, checking and scoring submissions, and reading other tools' predictions."""

import numpy as np
import pandas as pd
import pytest

from svdstack.errors import InputError
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions
from svdstack.io.scoring import read_predictions, score_submission
from svdstack.io.submission import RatingScale


@pytest.fixture
def template(train, save):
    sample = save(["Id,rating", "7_31,3", "8_32,3"], "sample.csv")
    return load_competition(train, None, sample).template


@pytest.mark.parametrize("predictions", [[3], [3, 3, 3], [3, np.nan], [np.inf, 3], [3, 5.01]])
def test_bad_predictions_leave_the_old_file_alone(predictions, template, save):
    path = save("old", "out/submission.csv")
    with pytest.raises(InputError, match="prediction"):
        template.write(predictions, path)
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_an_unwritable_path_gets_a_message(template, train):
    with pytest.raises(InputError, match="cannot be written"):
        template.write([3, 3], train / "submission.csv")


@pytest.mark.parametrize(
    ("ratings", "predictions", "rounded"),
    [
        ([1, 2, 5], [1.4, 3.4, 3.6], [1, 3, 4]),
        ([0.5, 1, 5], [0.7, 3.3, 4.9], [0.5, 3.5, 5]),
        ([-1, -0.9, 1], [-0.26, 0.04, 0.99], [-0.3, 0, 1]),
        ([1, 3, 10], [1.9, 6, 7], [1, 3, 10]),
        (range(5000), [4321.4], [4321]),
    ],
)
def test_rounding_to_the_scales_steps(ratings, predictions, rounded):
    scale = RatingScale.of(np.array(ratings, np.float32), rounded=True)
    assert scale.snap(np.float32(predictions)).tolist() == np.float32(rounded).tolist()


def test_rounding_is_an_option_for_scales_with_steps(train, save, tmp_path):
    test, options = save(["7,31"], "test.csv"), ReadOptions(round_to_scale=True)
    template = load_competition(train, test, options=options).template
    assert template.write([3.6], tmp_path / "out.csv").read_text().endswith("7,31,4\n")
    with pytest.raises(InputError, match="--round-to-scale"):
        RatingScale.of(np.random.default_rng(0).random(500, np.float32), rounded=True)


def test_scores_match_rows_by_id(save):
    solution = save(["user,item,rating,Usage", "7,31,4,Public", "8,32,1,Private"], "solution.csv")
    score = score_submission(save(["Id,Prediction", "r8_c32,4", "r7_c31,3"]), solution)
    assert (score.rmse, score.mae, score.rows) == (pytest.approx(5**0.5), 2, 2)
    both = save(["user,item,rating,prediction", "7,31,4,3", "8,32,1,4"])
    assert score_submission(both, both).mae == 2


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["7,31,3"], "lacks 1 of the 2 rows.* user '8', item '32'"),
        (["7,31,3", "7,31,3"], "lacks 1 of the 2 rows"),
        (["7,31,3", "8,32,3", "9,32,3"], "has 3 rows"),
        (["7,31,3", "8,32,nan"], "line 3: the rating 'nan'"),
    ],
)
def test_an_incomplete_submission_is_not_scored(rows, message, save):
    solution = save(["user,item,rating", "7,31,4", "8,32,1"], "solution.csv")
    with pytest.raises(InputError, match=message):
        score_submission(save(["user,item,rating", *rows]), solution)


def test_another_tools_predictions_are_aligned_and_their_folds_checked(train):
    competition = load_competition(train)
    pairs, folds = competition.ratings.pairs, np.arange(12) % 3
    frame = pd.read_csv(train).assign(prediction=np.arange(12), fold=folds + 1)[::-1]
    assert read_predictions(frame, competition, pairs, folds=folds).tolist() == list(range(12))
    with pytest.raises(InputError, match="other folds"):
        read_predictions(frame, competition, pairs, folds=np.arange(12) // 4)
    with pytest.raises(InputError, match=r"lacks 1 of the 12 rows.*user '9', item '60'"):
        read_predictions(frame[1:], competition, pairs)
