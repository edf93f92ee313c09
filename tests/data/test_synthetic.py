import numpy as np
import pandas as pd
import pytest

from svdstack.data.synthetic import make_demo, make_sessions
from svdstack.io.loading import load_competition
from svdstack.io.scoring import score_submission


def test_the_demo_is_a_whole_competition(tmp_path):
    demo = make_demo()
    files = demo.write(tmp_path)
    competition = load_competition(files.train, files.test, files.sample_submission, files.history)
    assert 30_000 < len(competition.ratings) < 50_000
    assert 0.01 < competition.cold_rows / len(competition.test) < 0.05
    assert competition.test.times is not None
    assert demo.noise_floor == pytest.approx(0.5, abs=0.03)
    assert score_submission(files.sample_submission, files.solution).rmse > 1.5 * demo.noise_floor
    assert demo.history.merge(pd.concat([demo.train, demo.test])).empty
    assert make_demo().train.equals(demo.train)
    assert not make_demo(seed=1).train.equals(demo.train)


def test_the_demos_days_matter(small_demo):
    train = small_demo.train
    days = train.groupby(train["timestamp"] // 86_400)["rating"].agg(["mean", "sem"]).dropna()
    assert np.mean(((days["mean"] - train["rating"].mean()) / days["sem"]) ** 2) > 2


def test_the_test_sessions_are_new_and_each_has_one_answer():
    train, history, answers = make_sessions(300)
    assert list(answers["session"]) == list(history["session"].unique())
    assert train["session"].max() < history["session"].min()
