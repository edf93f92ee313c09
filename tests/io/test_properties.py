"""Generated files: any ids survive the trip to a submission, and no bytes give a traceback."""

import csv
import io
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from reading import read
from svdstack.data import archive
from svdstack.errors import InputError
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions
from svdstack.io.scoring import score_submission
from svdstack.results.inspection import inspect_file
from svdstack.storage.predictions import read_competition

# Prefect's threads, left by other tests, use `random` while Hypothesis watches it.
pytestmark = pytest.mark.filterwarnings("error", "ignore:Do not use the `random` module")
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)

ids = st.lists(
    st.text("07aNAé映_-,;|:'\" ", min_size=1, max_size=6).map(str.strip).filter(bool),
    min_size=4,
    max_size=5,
    unique=True,
)
FRAGMENTS = [
    *("user", "item", "rating", "Id", "time", "fold", "user,item,rating,date\n", "7,31,4\n"),
    *("7", "31:", "4.5", "1,250", "7_31", "r7_c31", "nan", "1e999", "1260759144", "9" * 30),
    *("2005-09-06", "1/2/2005", "31 Feb 2005", "é", "\ufeff", "\x1f", "\x85", "²", "#"),
    *('{"user":', '"rating":4}', "[", "]", "# ", "%%MatrixMarket matrix coordinate real general\n"),
    *(",", ",", ",", ";", "\t", "::", " ", '"', "\n", "\n", "\n", "\r"),
]
fragments = st.sampled_from(FRAGMENTS)
scrambled = st.lists(fragments, max_size=30).map("".join)
tables = st.builds(
    lambda header, rows, sep: "\n".join(sep.join(row[: len(header)]) for row in [header, *rows]),
    st.lists(st.sampled_from(FRAGMENTS[:6] + FRAGMENTS[8:10]), min_size=1, max_size=4),
    st.lists(st.lists(st.sampled_from(FRAGMENTS[8:]), min_size=4, max_size=4), max_size=3),
    st.sampled_from(",;\t "),
)


@seeded
@given(
    users=ids,
    items=ids,
    sep=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    order=st.permutations(range(3)),
    seed=st.integers(0, 99),
)
def test_round_trip(users, items, sep, ending, quoting, order, seed, save, tmp_path):
    def saved(rows, name):
        file = io.StringIO()
        writer = csv.writer(file, delimiter=sep, lineterminator=ending, quoting=quoting)
        writer.writerows([row[at] for at in order] for row in [("user", "item", "rating"), *rows])
        return save(file.getvalue(), name)

    pairs = [(user, item) for user in users for item in items]
    values = np.random.default_rng(seed).normal(0, 5, len(pairs)).astype(np.float32)
    train = saved([(*pair, r) for pair, r in zip(pairs, values, strict=True)], "train.csv")
    sample = saved([(*pair, 0) for pair in reversed(pairs)], "sample.csv")
    competition = load_competition(train, None, sample)
    assert competition.ratings.values.tolist() == values.tolist()

    submission = competition.template.write(values[::-1], tmp_path / "out.csv")
    rows = csv.DictReader(io.StringIO(submission.read_text("utf-8")), delimiter=sep)
    assert [(row["user"], row["item"]) for row in rows] == pairs[::-1]
    assert score_submission(submission, train).rmse == 0


@settings(seeded, max_examples=150)
@given(
    content=st.one_of(st.binary(max_size=60), scrambled, tables, tables),
    suffix=st.sampled_from([".csv"] * 9 + [".gz", ".zip", ".parquet", ".npz", ".xlsx"]),
)
def test_any_content_is_read_or_refused(content, suffix, save, train):
    path = save(content, "any" + suffix)
    with suppress(InputError):
        assert np.isfinite(read(path, "train").ratings).all()
    with suppress(InputError):
        assert inspect_file(path).rows > 0
    with suppress(InputError):
        assert inspect_file(path, ReadOptions(grid=True)).rows > 0
    with suppress(InputError):
        assert score_submission(path, path).rows > 0
    for role in ("test", "sample_submission", "user_features"):
        with suppress(InputError):
            assert len(load_competition(train, **{role: path}).ratings) == 12


CELLS = [
    *("", "NA", "7", "007", "-1.5", "1,200", "1.200", "1e999", "1e300", "9" * 30, "$3", "٣"),
    *("2005-09-06", "1/2/2005", "19/9/2005", "9999-99-99", "0001-01-01", "6 Sep 2005", "18:30"),
    *("a", "a b", "a, b", "a|b", "|", ";", "[]", "[1, 2]", "['a' 'b']", "(", "yes", "\u200b"),
    *("one two three four", "映" * 9, '"', "# a", "a\nb"),
]
columns = st.lists(st.sampled_from(CELLS), min_size=1, max_size=3)


@settings(seeded, max_examples=30)
@given(ours=columns, theirs=columns, name=st.sampled_from(["x", "date", "score", "x_id"]))
def test_any_further_column_is_read_or_refused(ours, theirs, name, tmp_path):
    n = np.arange(24)
    ids = pd.DataFrame({"user": n // 4, "item": n % 4, "timestamp": 10**9 + n // 2})
    train = ids.assign(rating=n % 5, **{name: np.resize(ours, 24)})
    test = ids.assign(**{name: np.resize(theirs, 24)})
    about = pd.DataFrame({"item": n % 16, name: np.resize(ours + theirs, 24)})
    with suppress(InputError):
        competition = load_competition(train, test, item_features=about)
        archive.write(tmp_path / "saved", competition)
        assert read_competition(tmp_path / "saved").fit_digest == competition.fit_digest
        assert competition.test.context.keys() == competition.ratings.pairs.context.keys()
        features = competition.item_features
        assert features is None or np.isfinite(features.matrix.data).all()
