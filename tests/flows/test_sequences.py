"""Whole runs on sessions that training has never seen, and on next items."""

import io

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest

import svdstack
from sessions import cut_last, make_sessions
from svdstack import InputError

TRAIN = make_sessions(2_500)
HISTORY, ANSWERS = cut_last(make_sessions(300, first=9_000, seed=1))
QUICK = {
    "metric": "mrr@5",
    "in_order": True,
    "models": ["covisitation", "rp3beta", "popularity", "boosted"],
    "set": {"boosted": {"n_epochs": 1, "learning_rate": 0.1, "n_leaves": 6}},
    "trials": 0,
    "threads": 1,
}


def lists_in(run):
    lists = pd.read_csv(run.submission, dtype=str)
    return dict(zip(lists.iloc[:, 0], lists.iloc[:, 1].str.split(), strict=True))


def lists_of(frame):
    return frame.astype({"item": str}).groupby("user", sort=False)["item"].agg(list).to_dict()


@pytest.fixture(scope="module")
def run(new_workspace):
    data = {"train": TRAIN, "test_history": HISTORY, "test": ANSWERS}
    return svdstack.run(**data, **QUICK, workspace=new_workspace())


@pytest.fixture(scope="module")
def model(run):
    return svdstack.load(run.model_file)


def test_new_sessions_get_their_next_items_and_validation_foretells_the_score(run):
    members = {member.name: member.test_score for member in run.models}
    assert run.test_score > 0.5 > 1.2 * members["rp3beta"] > 5 * members["popularity"]
    assert run.cv_score == pytest.approx(run.test_score, abs=0.07)
    assert list(lists_in(run)) == ANSWERS["session"].tolist()
    assert any("sessions are new" in note for note in run.record.notes)


def test_the_mlflow_model_answers_histories_if_it_is_told_that_they_are(run, model):
    served = mlflow.pyfunc.load_model(str(run.mlflow_model))
    assert lists_of(served.predict(HISTORY, params={"history": True})) == lists_in(run)
    first = HISTORY[:1]
    assert served.predict(first).equals(model.recommend(first["session"], 5, fallback=True))


def test_the_history_alone_names_the_users_and_is_never_trained_on(run):
    backwards = HISTORY.iloc[np.argsort(-pd.factorize(HISTORY["session"])[0], kind="stable")]
    again = svdstack.run(train=TRAIN, test_history=backwards, **QUICK, workspace=run.workspace.root)
    assert (again.record.timings.fits, again.test_score) == (0, None)
    assert list(lists_in(again)) == list(lists_in(run))[::-1]
    assert lists_in(again) == lists_in(run)


def test_the_saved_model_and_the_command_give_the_runs_lists(run, model, command, save):
    assert lists_of(model.recommend(history=HISTORY, n=5)) == lists_in(run)
    said = command(
        "recommend", run.model_file, "--history", save(HISTORY.to_csv(index=False)), "-n", 5
    )
    assert lists_of(pd.read_csv(io.StringIO(said.stdout))) == lists_in(run)
    assert svdstack.blend(run).submission.read_bytes() == run.submission.read_bytes()


def test_the_model_does_not_pass_a_test_session_off_as_known(model):
    with pytest.raises(InputError, match="does not know user 's9000'"):
        model.recommend("s9000")


def test_its_own_folds_file_gives_the_same_holdout(run, workspace):
    data = {"train": TRAIN, "test_history": HISTORY, "test": ANSWERS}
    again = svdstack.run(**data, **QUICK, fold_file=run.folds_file, workspace=run.workspace.root)
    assert (again.cv_score, again.record.timings.fits) == (run.cv_score, 0)

    settings = QUICK | {"models": "covisitation", "set": {}, "split": "next"}
    first = svdstack.run(train=TRAIN, **settings, workspace=workspace)
    again = svdstack.run(train=TRAIN, **settings, fold_file=first.folds_file, workspace=workspace)
    assert (again.cv_score, again.record.timings.fits) == (first.cv_score, 0)
    starts = TRAIN.assign(fold=np.where(TRAIN["session"].duplicated(), -1, 0))
    with pytest.raises(InputError, match="last steps or of whole sessions"):
        svdstack.run(train=TRAIN, **settings, fold_file=starts, workspace=workspace)


def test_lines_with_no_ids_get_the_same_lists(run, command, save, workspace):
    def lines(rows):
        items = rows.astype(str).groupby("session", sort=False)["item"]
        return "\n".join(items.agg(" ".join)) + "\n"

    train, history = save(lines(TRAIN), "train.txt"), save(lines(HISTORY), "history.txt")
    files = {"train": train, "test_history": history, "columns": "items", "workspace": workspace}
    done = svdstack.run(**files, **QUICK)
    assert list(lists_in(done)) == [str(line) for line in range(1, 301)]
    assert list(lists_in(done).values()) == list(lists_in(run).values())
    said = command("recommend", done.model_file, "--history", history, "-n", 5)
    served = lists_of(pd.read_csv(io.StringIO(said.stdout)))
    assert list(served.values()) == list(lists_in(run).values())


def test_a_list_does_not_depend_on_the_other_queries(run, model):
    """Beside each history stands one that goes on to its answer, as in the published splits."""
    some = HISTORY[HISTORY["session"] < "s9020"]
    longer = pd.concat([some, ANSWERS[:20]]).assign(session=lambda rows: rows["session"] + "+")
    together = model.recommend(history=pd.concat([longer, some]), n=5)
    for session, rows in some.groupby("session"):
        alone = model.recommend(history=rows, n=5)
        pd.testing.assert_frame_equal(
            alone, together[together["user"] == session].reset_index(drop=True)
        )
        assert alone["item"].tolist() == lists_in(run)[session]


def test_an_empty_history_unknown_items_and_a_session_in_both_files(model, workspace):
    known = TRAIN[TRAIN["session"] == "s7"]
    odd = pd.DataFrame({"session": "odd", "item": [7_001, 7_002]})
    history = pd.concat([HISTORY, odd, known[-1:]])
    test = pd.DataFrame({"session": [*history["session"].unique(), "silent"]})
    settings = QUICK | {"models": "covisitation", "set": {}, "workspace": workspace}
    done = svdstack.run(train=TRAIN, test=test, test_history=history, **settings)
    lists, counts = lists_in(done), TRAIN["item"].astype(str).value_counts()
    assert lists["odd"] == lists["silent"]
    assert counts[lists["odd"]].tolist() == counts[:5].tolist()
    assert done.cold_rows == 2
    twin = svdstack.load(done.model_file).recommend(history=known.assign(session="twin"), n=5)
    assert lists["s7"] == twin["item"].tolist()

    assert len(model.recommend(history=odd, n=5)) == 5
    with pytest.raises(InputError, match="no rows"):
        model.recommend(history=odd[:0])
    with pytest.raises(InputError, match="not both"):
        model.recommend("s7", history=odd)


def test_a_history_holds_no_training_row_that_is_later():
    rows = TRAIN.assign(timestamp=1.6e9 + 60.0 * np.arange(len(TRAIN)))
    model, whole = svdstack.Covisitation().fit(rows), rows[rows["session"] == "s7"]
    own = model.recommend(history=whole[:2], n=5)["item"]
    assert (
        own.tolist() == model.recommend(history=whole[:2].assign(session="x"), n=5)["item"].tolist()
    )
    assert own.tolist() != model.recommend("s7", n=5)["item"].tolist()


def test_shuffled_sequences_score_no_better_than_an_order_blind_member(workspace):
    def shuffled(rows):
        return rows.sample(frac=1, random_state=0).sort_values("session", kind="stable")

    history, answers = cut_last(shuffled(make_sessions(2_500, first=9_000, seed=2)))
    data = {"train": shuffled(TRAIN), "test_history": history, "test": answers}
    done = svdstack.run(**data, **QUICK, workspace=workspace)
    members = {member.name: member for member in done.models}
    assert members["covisitation"].test_score < members["rp3beta"].test_score + 0.02
    assert done.test_score < members["rp3beta"].test_score + 0.04
    assert done.cv_score < members["rp3beta"].cv_score + 0.04


def test_known_users_get_their_next_item_with_the_preset(workspace):
    train, answers = cut_last(make_sessions(1_500))
    settings = {"metric": "mrr@5", "split": "next", "in_order": True, "preset": "fast"}
    done = svdstack.run(train=train, test=answers, **settings, workspace=workspace)
    assert done.test_score > 0.5
    saved = svdstack.load(done.model_file).recommend(answers["session"], n=5)
    assert lists_of(saved) == lists_in(done)


def test_a_model_of_ratings_folds_a_history_in(small_demo):
    rows = small_demo.train[["user", "item", "rating"]]
    model = svdstack.BiasedSVD(n_factors=8, n_epochs=5).fit(rows[["user", "item"]], rows["rating"])
    history = rows[:15].assign(user="new")
    pd.testing.assert_frame_equal(
        model.recommend(history=history), model.fold_in(history).recommend("new")
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"in_order": False}, "Give --in-order"),
        ({"metric": "auc", "implicit": True}, "is for lists"),
        ({"test": pd.DataFrame({"session": ["s1", "s2"]})}, "none of the users"),
        ({"test_history": HISTORY.assign(item="x")}, "No user and no item"),
    ],
)
def test_a_history_that_cannot_be_used_is_refused(settings, message, workspace):
    with pytest.raises(InputError, match=message):
        svdstack.run(
            **{"train": TRAIN, "test_history": HISTORY} | QUICK | settings, workspace=workspace
        )
