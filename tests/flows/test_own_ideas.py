"""A user's own retriever, features and ranker, in runs on interactions."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression

import svdstack
from impressions import earlier_and_later, make_impressions
from sessions import cut_last, make_sessions
from svdstack import InputError, Member
from svdstack.data.synthetic import make_shop

TRAIN, TEST = (rows[["user", "item"]].astype(str) for rows in make_shop(150, 120))
TRAIN = TRAIN.drop_duplicates(ignore_index=True)
TREES = {"boosted": {"n_epochs": 1, "learning_rate": 0.2, "n_leaves": 4}}
QUICK = {"trials": 0, "threads": 1, "folds": 2}
LISTS = QUICK | {"train": TRAIN, "test": TEST, "metric": "map@10"}
KEYS = ["user", "item"]


def handed():
    """What the users' code was given. It is kept outside their globals, which are in the keys."""
    return vars(pytest).setdefault("handed", SimpleNamespace(fits=[], histories=[], features=[]))


def pairs_of(rows):
    return set(zip(rows["user"], rows["item"], strict=True))


class Popular(BaseEstimator):
    """The same order as `popularity`, unless `sign` turns it round."""

    def __init__(self, sign=1, shift=0.0):
        self.sign, self.shift = sign, shift

    def fit(self, interactions):
        handed().fits.append(pairs_of(interactions))
        self.scores = self.sign * interactions["item"].value_counts() + self.shift

    def retrieve(self, user, history, n):
        handed().histories.append(pairs_of(history))
        return self.scores


def counts(candidates, interactions):
    handed().features.append((pairs_of(candidates), pairs_of(interactions)))
    n = candidates["item"].map(interactions["item"].value_counts()).fillna(0)
    return candidates.assign(n=n).sort_values("n")


def with_mine(workspace, **changes):
    models = [Member("mine", Popular(shift=-1e4)), "popularity", "rp3beta", "boosted"]
    given = {"models": models, "set": TREES, "features": [counts], "workspace": workspace}
    return svdstack.run(**LISTS | given | changes)


@pytest.fixture(scope="module")
def spied(new_workspace):
    vars(pytest).pop("handed", None)
    return with_mine(new_workspace(), name="base"), vars(pytest).pop("handed")


@pytest.fixture(scope="module")
def run(spied):
    return spied[0]


@pytest.fixture(scope="module")
def frames(run):
    return run.candidates(features=[counts])


@pytest.fixture(scope="module")
def folds(run):
    return pd.read_csv(run.folds_file, dtype={"user": str, "item": str})


def by_name(run):
    return {member.name: member for member in run.models}


def test_a_retriever_with_only_negative_scores_does_as_well_as_ours(run):
    mine, ours = by_name(run)["mine"], by_name(run)["popularity"]
    for score in ("cv_score", "test_score", "candidate_recall"):
        assert getattr(mine, score) == getattr(ours, score) > 0
    assert run.model_file is None
    said = " ".join(run.record.notes)
    assert "No model file is saved: 'mine'" in said
    assert "cannot hold the functions" in said
    assert "the feature counts" in (run.folder / "competition.toml").read_text()


def test_no_answer_of_a_fold_is_handed_over(spied, folds):
    got, kept = spied[1], [pairs_of(folds[folds["fold"] != fold]) for fold in (0, 1, None)]
    assert got.fits == kept
    assert [known for _, known in got.features[:3]] == kept
    answers = [kept[2] - kept[0], kept[2] - kept[1]]
    assert all(got.features[fold][0] & answers[fold] for fold in (0, 1))
    asked = [history for history in got.histories if history]
    first_fold = asked[: len(spied[0].out_of_fold().query("fold == 0")["user"].unique()) - 5]
    assert set().union(*first_fold) <= kept[0]


def test_a_repeat_trains_nothing_and_an_edited_feature_only_the_trees(run):
    home = run.workspace.root
    again = with_mine(home, threads=2)
    assert again.record.timings.fits == 0
    assert again.submission.read_bytes() == run.submission.read_bytes()

    def edited(candidates, interactions):
        return counts(candidates, interactions)

    edited.__name__ = "counts"
    assert with_mine(home, features=edited).record.timings.fits == 3 + 1


def test_contributions_need_the_features_again(run):
    assert "run.contributions(features=" in run.report.read_text("utf-8")
    with pytest.raises(InputError, match="only your code knows"):
        run.contributions()
    lost = run.contributions(features=[counts]).set_index("model")["lost_without"]
    assert lost["boosted"] == pytest.approx(run.record.stages[-1].gain)
    with pytest.raises(InputError, match="only your code knows"):
        svdstack.blend(run).contributions()


def test_a_retriever_is_tuned(run):
    mine = Member("mine", Popular(sign=-1), {"sign": [-1, 1]})
    tuned = svdstack.run(**LISTS | {"trials": 4}, models=mine, workspace=run.workspace.root)
    assert tuned.models[0].params["sign"] == 1
    assert tuned.test_score == by_name(run)["popularity"].test_score


class Broken(Popular):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def retrieve(self, user, history, n):
        return self.how(self.scores)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (lambda scores: 1 / 0, r"raised ZeroDivisionError at .*test_own_ideas.py, line"),
        (lambda scores: scores.to_numpy(), "gave a ndarray"),
        (lambda scores: scores * np.nan, "gave NaN"),
        (lambda scores: {"nonesuch": 1.0}, "unknown item 'nonesuch'"),
        (lambda scores: pd.concat([scores, scores]), "twice"),
    ],
)
def test_a_broken_retriever_is_named(run, how, message):
    with pytest.raises(InputError, match=f"bad, fold 0: retrieve.*{message}"):
        svdstack.run(**LISTS, models=Member("bad", Broken(how)), workspace=run.workspace.root)


def test_finished_fits_outlive_a_broken_retriever_or_feature(run):
    given = LISTS | {"workspace": run.workspace.root, "set": TREES}
    with pytest.raises(InputError, match="bad, fold 0"):
        svdstack.run(**given, models=["item-knn", Member("bad", Broken(len)), "boosted"])
    with pytest.raises(InputError, match="The feature lambda raised KeyError"):
        svdstack.run(**given, models=["item-knn", "boosted"], features=lambda c, i: c["price"])
    assert svdstack.run(**given | {"set": None}, models="item-knn").record.timings.fits == 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda c, i: np.ones(3), "gave 3 rows for"),
        (lambda c, i: None, "no table"),
        (lambda c, i: np.full(len(c), np.nan), "NaN"),
        (lambda c, i: c.assign(item="nonesuch", n=1), "other items"),
        (lambda c, i: c.assign(n="text"), "does not hold numbers"),
        (lambda c, i: c.assign(**{f"n{len(c)}": 1}), "for some candidates"),
    ],
)
def test_a_broken_feature_is_named(run, function, message):
    with pytest.raises(InputError, match=f"The feature lambda .*{message}"):
        run.candidates(features=[function])


def test_features_need_trees_and_interactions(files, workspace):
    with pytest.raises(InputError, match="features= is not used by rp3beta"):
        svdstack.run(**LISTS, models="rp3beta", features=counts, workspace=workspace)
    with pytest.raises(InputError, match="features= is for interactions"):
        svdstack.run(train=files.train, features=counts, workspace=workspace)
    with pytest.raises(InputError, match="list of functions"):
        svdstack.run(**LISTS, features=["counts"], workspace=workspace)


def test_candidates_have_their_labels_and_features_without_the_answers(run, frames, folds):
    (held, test), stored = frames, run.out_of_fold()
    assert list(held) == [*KEYS, "group", "fold", "label", *list(test)[3:]]
    assert all(name.isidentifier() for name in held)
    assert held[KEYS].equals(stored[KEYS])
    assert held["label"].tolist() == stored["rating"].tolist()
    assert held["group"].is_monotonic_increasing
    assert held.groupby("group")["user"].nunique().max() == 1
    assert held.groupby("user")["fold"].nunique().max() == 1
    for fold in (0, 1):
        rows, known = held[stored["fold"] == fold], folds[folds["fold"] != fold]["item"]
        assert rows["counts_n"].tolist() == rows["item"].map(known.value_counts()).tolist()
    assert test["counts_n"].tolist() == test["item"].map(TRAIN["item"].value_counts()).tolist()
    assert test["member_rp3beta"].tolist() == run.test_predictions()["rp3beta"].tolist()


def ranked(held, test):
    """With the log odds of a model that never saw the row's fold."""
    X, y = held.filter(regex="^member_[^_]+$"), held["label"]
    scores = np.empty(len(held))
    for fold in range(3):
        out = held["fold"] == fold
        scores[out] = LogisticRegression().fit(X[~out], y[~out]).decision_function(X[out])
    asked = LogisticRegression().fit(X, y).decision_function(test[X.columns])
    return held.assign(score=scores), test.assign(score=asked)


def test_a_rankers_scores_come_back_in_any_order(run, frames, command, tmp_path):
    held, test = ranked(*frames)
    blended = svdstack.blend(run, members={"ranker": (held, test)})
    assert list(by_name(blended)) == [*by_name(run), "ranker"]
    own = svdstack.score(test[[*KEYS, "score"]], TEST, "map@10").score
    assert by_name(blended)["ranker"].test_score == pytest.approx(own, abs=0.002)
    paths = [tmp_path / "held.csv", tmp_path / "test.csv"]
    for rows, path in zip((held, test), paths, strict=True):
        rows.sample(frac=1, random_state=0).to_csv(path, index=False)
    flags = "--workspace", run.workspace.root, "--out", tmp_path / "out.csv"
    assert command("blend", "base", "--member", "ranker", *paths, *flags).status == 0
    assert (tmp_path / "out.csv").read_bytes() == blended.submission.read_bytes()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda held: held[1:], "Member bad: .* lacks 1 of"),
        (lambda held: held.assign(score=held["label"]), "bad would cut .* run.candidates"),
        (lambda held: held.assign(score=held["score"].shift()), "Member bad"),
        (lambda held: held.replace({"item": {"7": "nonesuch"}}), "Member bad: .*'nonesuch'"),
        (lambda held: held[[*KEYS, "score"]][::-1], "needs a column `fold`"),
    ],
)
def test_wrong_scores_are_refused(run, frames, edit, message):
    held, test = ranked(*frames)
    with pytest.raises(InputError, match=message):
        svdstack.blend(run, members={"bad": (edit(held), test)})


def test_outside_lists_join_the_candidates(run, folds):
    def lists(known, users):
        order = known["item"].value_counts().reindex(TRAIN["item"].unique()).dropna()
        items = order.sort_values(ascending=False, kind="stable").index[:70]
        return pd.DataFrame({"user": users.unique(), "items": " ".join(items)})

    held = [lists(folds[folds["fold"] != n], TRAIN["user"]).assign(fold=n) for n in (0, 1)]
    theirs = pd.concat(held), lists(TRAIN, TEST["user"])
    blended = svdstack.blend(run, models="rp3beta", members={"lists": theirs})
    mine, ours = by_name(blended)["lists"], by_name(run)["popularity"]
    assert (mine.cv_score, mine.test_score) == (ours.cv_score, ours.test_score)
    assert blended.record.candidate_recall > by_name(run)["rp3beta"].candidate_recall
    assert "lists" in blended.test_predictions()

    def in_rows(lists):
        rows = lists.assign(item=lists["items"].str.split()).drop(columns="items").explode("item")
        return rows.assign(rank=rows.groupby(level=0).cumcount() + 1)[::-1].reset_index(drop=True)

    by_rank = [in_rows(side.reset_index(drop=True)) for side in theirs]
    by_score = [rows.assign(score=-rows["rank"]).drop(columns="rank") for rows in by_rank]
    turned = [rows.assign(score=-rows["score"]) for rows in by_score]
    both = svdstack.blend(run, members={"turned": turned, "rank": by_rank, "score": by_score})
    assert "Left out boosted" in " ".join(both.record.notes)
    assert [member.cv_score for member in both.models[-2:]] == [ours.cv_score] * 2


def test_given_pairs(workspace):
    false = TEST.assign(item=np.random.default_rng(0).permutation(TEST["item"]), label=0)
    pairs = pd.concat([TEST.assign(label=1), false]).drop_duplicates(KEYS)
    pairs = pairs[~pairs.set_index(KEYS).index.isin(pairs_of(TRAIN))]
    run = with_mine(workspace, test=pairs, implicit=True, metric="auc")
    for rows in (run.out_of_fold().query("fold == 0"), run.test_predictions()):
        # Each user's scores are in the order of popularity, though all were negative.
        ranks = rows.groupby("user")[["mine", "popularity"]].rank()
        assert ranks["mine"].corr(ranks["popularity"]) > 0.999
    blended = svdstack.blend(run, members={"ranker": ranked(*run.candidates())})
    assert by_name(blended)["ranker"].cv_score > 0.5


def test_groups(workspace):
    def on_top(candidates, interactions):
        assert {"slot", "time", "group"} <= {*candidates}
        assert (interactions["value"] == 0).any()
        return {"top": candidates["slot"] == "top"}

    train, test = earlier_and_later(make_impressions(400))
    data = {"train": train, "candidates": test, "group": "impression", "metric": "ndcg@5"}
    models = [Member("mine", Popular()), "boosted"]
    run = svdstack.run(
        **data, **QUICK, models=models, set=TREES, features=on_top, workspace=workspace
    )
    assert any(name.startswith("on_top: top") for name in by_name(run)["boosted"].importances)
    held, asked = run.candidates([on_top])
    assert (held.groupby("group")["label"].sum() == 1).all()
    assert (asked["on_top_top"] == (asked["slot"] == "top")).all()
    assert set(asked["group"]) == set(test["impression"])
    theirs = [rows.assign(score=3 * rows["on_top_top"] - 1)[::-1] for rows in (held, asked)]
    blended = svdstack.blend(run, members={"top": theirs})
    assert ((blended.test_predictions()["top"] > 0.5) == (asked["slot"] == "top")).all()


class Successors:
    def fit(self, rows):
        rows = rows.sort_values("time")
        self.after = rows.groupby(rows.groupby("user")["item"].shift())["item"].value_counts()

    def retrieve(self, user, history, n):
        return dict(self.after.get(history["item"].iloc[-1], {}))


def test_sessions_are_asked_with_their_own_histories(workspace):
    def length(candidates, interactions, history):
        return candidates["user"].map(history["user"].value_counts()).rename("steps")

    histories, answers = cut_last(make_sessions(60, first=1000, seed=1))
    data = {"train": make_sessions(400), "test": answers, "test_history": histories}
    given = {"in_order": True, "metric": "hit@3", "trials": 0, "threads": 1, "workspace": workspace}
    run = svdstack.run(**data, **given, models=Member("mine", Successors()))
    assert 0.5 < run.cv_score < 0.92
    assert 0.5 < run.test_score < 0.92
    held, test = run.candidates([length])
    assert (test["length_steps"] == test["user"].map(histories["session"].value_counts())).all()
    assert (held["length_steps"] < held["user"].map(data["train"]["session"].value_counts())).all()
