"""What is stored of a model holds none of the training rows' text."""

import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import svdstack
from svdstack import BoostedTrees, TextRidge, load

FORMATS = Path(__file__).parents[1] / "formats"
SECRETS = "gallbladder", "zebrowski", "elmstreet", "cardiology"


def private_rows(size=240):
    """A review, short notes that are read as categories, and lists. Few rows hold each secret."""
    rng, n = np.random.default_rng(0), np.arange(size)
    good = rng.random(size) < 0.5
    filler = [" ".join(words) for words in rng.choice([f"w{k}" for k in range(40)], (size, 4))]
    rows = pd.DataFrame(
        {
            "user": n // 12,
            "item": n % 12 + n // 60,
            "review": filler + np.where(good, " was fine", " was poor").astype(object),
            "note": np.where(n % 2, "gift", "own"),
            "tags": np.where(n % 3, "a|b", "c"),
            "rating": 2 + 2 * good + n % 2,
        }
    )
    rows.loc[3, "review"] += " after my gallbladder surgery"
    rows.loc[[5, 9], "review"] += " says zebrowski"
    rows.loc[7, "note"], rows.loc[8, "tags"] = "elmstreet", "a|cardiology"
    return rows


def assert_private(content):
    assert [word for word in SECRETS if word.encode() in content] == []


def unpacked(path):
    with zipfile.ZipFile(path) as file:
        return b"".join(map(file.read, file.namelist()))


@pytest.mark.parametrize("model", [TextRidge(), BoostedTrees(n_epochs=1)], ids=["ridge", "trees"])
def test_an_estimator_stores_no_text_and_predicts_the_same(model, tmp_path):
    rows = private_rows()
    model.fit(rows)
    news = rows[:12].assign(user="new")
    asked = pd.concat([rows, news])
    for each in (model, model.fold_in(news)):
        expected = each.predict(asked)
        each.recommend(0, allow_missing_columns=True)  # What is cached must not be stored either.
        each.save(tmp_path / "model")
        assert_private(unpacked(tmp_path / "model"))
        assert_private(pickled := pickle.dumps(each))
        assert_private(unpacked(io.BytesIO(pickled)))
        for stored in (load(tmp_path / "model"), pickle.loads(pickled)):
            assert np.array_equal(stored.predict(asked), expected)
            folded = stored.fold_in(news)
            assert np.array_equal(folded.predict(asked), model.fold_in(news).predict(asked))


def test_a_run_stores_no_text_even_of_dropped_rows(workspace):
    rows = private_rows()
    repeated = pd.concat([rows, rows[3:4].assign(review="nothing more to say")])
    run = svdstack.run(
        train=repeated,
        test=rows[:30].drop(columns="rating").assign(item=lambda rows: rows["item"] + 12),
        models="text-ridge,boosted",
        set={"boosted.n_epochs": 1},
        trials=0,
        folds=2,
        workspace=workspace,
    )
    assert_private(unpacked(run.model_file))
    assert b"nothing more" not in unpacked(run.model_file)


def test_an_older_file_predicts_as_it_did_and_loses_its_text_when_saved(tmp_path):
    rows, old = pd.read_csv(FORMATS / "text-2.csv"), FORMATS / "text-2.svdstack"
    assert all(word.encode() in unpacked(old) for word in SECRETS)
    load(old).save(tmp_path / "again")
    assert_private(unpacked(tmp_path / "again"))
    assert_private(unpacked(io.BytesIO(pickle.dumps(load(old)))))
    for path in (old, tmp_path / "again"):
        np.testing.assert_allclose(load(path).predict(rows), rows["prediction"], atol=1e-5)
