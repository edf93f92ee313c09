"""`score` gives what the organiser's scorer gives."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import svdstack
from svdstack import InputError
from svdstack.io.loading import load_competition

RNG = np.random.default_rng(0)


def by_id(values, **more):
    return pd.DataFrame({"Id": range(len(values)), "target": values, **more})


def test_scores_are_in_double_precision_and_auc_takes_any_number(tmp_path):
    truth, sure = RNG.integers(2, size=200), 1 - RNG.random(200) * 1e-8
    by_id(sure).to_csv(path := tmp_path / "sure.csv", index=False)
    assert svdstack.score(path, by_id(truth), "auc").score == metrics.roc_auc_score(truth, sure)
    assert svdstack.score(path, by_id(truth), "logloss").score == pytest.approx(
        metrics.log_loss(truth, sure)
    )
    margins = RNG.normal(truth, 2)
    assert svdstack.score(by_id(margins), by_id(truth), "auc").score == metrics.roc_auc_score(
        truth, margins
    )
    with pytest.raises(InputError, match="needs a probability"):
        svdstack.score(by_id(margins), by_id(truth), "logloss")


def test_kappa_keeps_the_distances_between_levels():
    truth, guess = RNG.choice([0, 1, 4, 9], (2, 300))
    guess[:150] = truth[:150]
    expected = metrics.cohen_kappa_score(truth, guess, labels=range(10), weights="quadratic")
    assert svdstack.score(by_id(guess), by_id(truth), "qwk").score == pytest.approx(expected)


def test_usage_sets_the_leaderboards_apart():
    solution = by_id([1, 2, 3, 4, 5], Usage=["Public", "Private", "Private", "Ignored", "Ignored"])
    for guess in ([2, 2, 0, 9, 9], [2, 2, 0]):
        score = svdstack.score(by_id(guess), solution, "mae")
        assert (score.score, score.rows, score.parts) == (4 / 3, 3, {"public": 1, "private": 1.5})
    solution = pd.DataFrame(
        {
            "user": list("abc"),
            "items": ["1 2", "3", "4"],
            "Usage": solution["Usage"][[0, 1, 3]].array,
        }
    )
    score = svdstack.score(solution[["user"]].assign(items="1 9"), solution, "recall@2")
    assert (score.score, score.parts) == (0.25, {"public": 0.5, "private": 0})


@pytest.mark.parametrize("name", ["relevance", "rating"])
def test_graded_ndcg(name):
    grades, scores = RNG.choice(4, (30, 12), p=[0.55, 0.2, 0.15, 0.1]), RNG.random((30, 12))
    grades[:, 0] += 1
    pairs = pd.DataFrame(np.indices(grades.shape).reshape(2, -1).T, columns=["user", "item"])
    files = pairs.assign(proba=scores.ravel()), pairs.assign(**{name: grades.ravel()})
    score = svdstack.score(*files, "ndcg@5")
    assert score.score == pytest.approx(metrics.ndcg_score(2**grades - 1, scores, k=5))
    assert [*score.parts.values()] == pytest.approx([metrics.ndcg_score(grades, scores, k=5)])
    assert svdstack.score(*files, "ndcg@5", liked_from=1).score == pytest.approx(
        metrics.ndcg_score(grades > 0, scores, k=5)
    )
    best = grades[np.arange(30), scores.argmax(axis=1)]
    assert svdstack.score(*files, "hit@1").score == pytest.approx(np.mean(best > 0))


@pytest.mark.parametrize(
    "lines",
    [
        ["user,item,rating,prediction", "1,b,1,0.1", "1,a,0,0.9", "2,c,1,0.8", "2,d,0,0.3"],
        ["user,item,logit", "1,b,-3", "1,a,2", "2,d,0.99999998", "2,c,0.99999999"],
        ["user,item,rank", "1,b,2", "1,a,1", "2,d,2", "2,c,1"],
        ["1,a,1", "1,b,2", "2,c,1", "2,d,2"],
        ["1\ta,b", "2\tc,d"],
        [",user,item_id", "0,1,a b", "1,2,c d"],
        ["user,items", '1,"a x,y"', "2,c 'd"],
        ["user,items", "01,a b", "02,c d"],
    ],
)
def test_lists_are_put_in_order_by_the_right_thing(lines, save):
    assert (
        svdstack.score(save(lines), save(["user,item", "1,a", "2,c"], "s.csv"), "mrr@2").score == 1
    )


def test_numbers_that_may_be_ranks_or_scores_are_a_question(save):
    files = save(["1,b,2", "1,a,1", "2,d,2", "2,c,1"]), save(["user,item", "1,a", "2,c"], "s.csv")
    with pytest.raises(InputError, match="a rank or a score"):
        svdstack.score(*files, "mrr@2")
    assert svdstack.score(*files, "mrr@2", submission_columns="user,item,rank").score == 1


@pytest.mark.parametrize(
    ("submission", "solution"),
    [
        ("Id,p 1_a,.1 1_b,.9 2_c,.8 2_d,.2", "Id,label 1_a,1 1_b,0 2_c,1 2_d,0"),
        ("Id,p 4,.2 3,.8 2,.9 1,.1", "Id,user,item,y 1,1,a,1 2,1,b,0 3,2,c,1 4,2,d,0"),
        ("Id,items 8,b|a 9,c|d", "Id,user,item 8,1,a 9,1,c"),
        ("key,item 1_12,a 1_11,b 2_11,c 2_12,d", "user,item 1,a 2,c"),
        ("key,item 1_12,a 1_11,b 2_11,c 2_12,d", "key,item 1_11,a 1_12,x 2_11,y 2_12,c"),
        ("user,items 1,b|a 2,c|d", "user,item,gain 1,a,2 1,b,0 2,c,1"),
        ("user,items 1,b|a 2,c|d", "user,item,Usage 1,a,Public 2,c,Public 3,d,Ignored 4,,Public"),
    ],
)
def test_lists_are_matched_with_their_answers(submission, solution, save):
    files = save(submission.split()), save(solution.split(), "solution.csv")
    assert svdstack.score(*files, "mrr@2").score == 0.75


def test_zeros_that_may_be_a_relevance_are_a_question(save):
    files = save(["user,items", "1,b a"]), save(["user,item,n", "1,a,2", "1,b,0"], "solution.csv")
    with pytest.raises(InputError, match="--columns rating=n"):
        svdstack.score(*files, "mrr@2")
    assert svdstack.score(*files, "mrr@2", columns="rating=n").score == 0.5
    assert svdstack.score(*files, "mrr@2", columns="skip=n").score == 1


def test_usage_beside_any_name_and_ignored_rows_with_no_rating(save):
    solution = save(["Id,is_correct,Usage", "0,1,Public", "1,0,Private", "2,,Ignored"])
    assert svdstack.score(by_id([1, 1, 1]), solution, "accuracy").score == 0.5


def test_a_test_files_grades_are_kept_for_the_runs_own_score(train, save):
    test = save(["user,item,relevance", "8,31,0", "8,32,3", "7,31,1", "8,32,2"], "test.csv")
    data = load_competition(train, test, lists=2)
    users = data.users.decode(data.target_users.answers.users)
    assert dict(zip(users, data.target_users.grades, strict=True)) == {"7": 1, "8": 3}


def test_weights_are_not_ignored():
    solution = by_id([1.0, 2, 4], Weight=[1, 1, 5])
    with pytest.raises(InputError, match="skip=Weight"):
        svdstack.score(by_id([1.0, 2, 3]), solution, "mae")
    scored = svdstack.score(by_id([1.0, 2, 3]), solution, "mae", columns="skip=Weight")
    assert scored.score == pytest.approx(1 / 3)


def test_answers_with_no_ids_go_by_their_order_only_beside_lists_with_none(save):
    solution = save(["item", 7, 8, 9], "solution.csv")
    lists = save(["item_1,item_2", "7,1", "1,8", "1,2"], "lists.csv")
    assert svdstack.score(lists, solution, "mrr@2").score == 0.5
    with pytest.raises(InputError, match="whose each answer is"):
        svdstack.score(save(["user,items", "1,7 1", "2,1 8", "3,1 2"]), solution, "mrr@2")


def test_nested_answers_are_scored_row_by_row(save):
    nested = '{{"user": {}, "rated": [{{"item": 2, "rating": 4}}, {{"item": 3, "rating": 2}}]}}'
    solution = save(map(nested.format, range(3)), "solution.jsonl")
    flat = pd.DataFrame({"user": [0, 1, 2] * 2, "item": [3] * 3 + [2] * 3, "rating": 2.0})
    assert svdstack.score(flat, solution, "mae").score == 1
