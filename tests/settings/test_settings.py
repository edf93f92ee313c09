import optuna
import pytest

from svdstack import EASE, InputError, Member, SVDPlusPlus
from svdstack.data.synthetic import make_shop
from svdstack.io.loading import load_competition
from svdstack.jobs.recipes import applicable, recipes_for
from svdstack.metrics.metric import RMSE
from svdstack.metrics.registry import find_metric
from svdstack.models.parameters import Choice, Integers, Uniform
from svdstack.settings.members import IMPLICIT_PRESETS, PRESETS, SEQUENCE_PRESETS
from svdstack.settings.settings import Settings
from svdstack.settings.toml_file import read_config, to_toml
from svdstack.tasks.task import make_task


def recipes(**settings):
    return recipes_for(Settings.of(settings), use_preset=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trails": 3}, "no setting 'trails'. Did you mean 'trials'"),
        ({"metric": len}, "svdstack.Metric"),
        ({"seeds": 0}, "--seeds"),
        ({"folds": 1}, "--folds cannot be '1'"),
        ({"preset": "quick"}, "the presets are fast"),
        ({"time_limit": "soon"}, "such as 90s"),
        ({"time_limit": "0s"}, "--time-limit"),
        ({"name": "../up"}, "cannot be a name"),
        ({"train": 3}, "a path or a DataFrame"),
        ({"duplicates": "some"}, "--duplicates"),
        ({"encoding": "klingon"}, "--encoding"),
        ({"fold_file": "folds.csv", "folds": 3}, "--fold-file"),
        ({"models": ""}, "--models"),
        ({"models": [SVDPlusPlus()]}, "names or Members"),
        ({"models": "svdp"}, "Did you mean 'svdpp'"),
        ({"models": "svd,svd"}, "twice"),
        ({"set": {"reg": 1}}, "needs a model's name"),
        ({"set": {"svdpp.n_factor": 8}}, "Did you mean 'n_factors'"),
        ({"set": {"svdpp.n_factors": 0}}, "svdpp: n_factors=0"),
        ({"set": {"svdpp.reg": 1}, "models": "svd"}, "not among this run's models"),
        ({"search": {"svdpp": {"reg": {"low": 1, "hi": 2}}}}, "low, high"),
        ({"search": {"svdpp": {"reg": {"low": 2, "high": 1}}}}, "low <= high"),
        ({"search": {"svdpp": {"reg": {"low": -1, "high": 1}}}}, "reg=-1"),
        ({"search": {"svdpp": {"n_factors": []}}}, "one or more"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        recipes(**settings)


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("90s", 90), ("1h 30m", 5400), (2, 2)])
def test_time_limits(text, seconds):
    assert Settings.of({"time_limit": text}).time_limit == seconds


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize(
    ("task", "presets"),
    [
        ({}, PRESETS),
        ({"metric": "map@10"}, IMPLICIT_PRESETS),
        ({"implicit": True}, IMPLICIT_PRESETS),
        ({"metric": "map@10", "split": "next"}, SEQUENCE_PRESETS),
    ],
    ids=["ratings", "lists", "pairs", "sequences"],
)
def test_every_preset_makes_its_members_with_their_pins(name, task, presets):
    preset = presets[name]
    pins = {**preset.members, **{member: extra.pins for member, extra in preset.extras.items()}}
    made = recipes(preset=name, **task)
    assert [recipe.name for recipe in made] == list(pins)
    for recipe in made:
        assert pins[recipe.name].items() <= recipe.estimator.get_params().items()


def test_flags_win_over_the_file_whose_paths_are_its_own(tmp_path):
    (tmp_path / "competition.toml").write_text(
        'train = "a.csv"\nfold-seed = 1\ntrials = 2\nsep = ";"\n'
        "[set.svdpp]\nreg = 0.1\nn_factors = 8\n"
        "[search.svd]\nn_factors = [2, 4]\nlearning_rate = { low = 0.001, high = 0.1 }\n"
    )
    flags = {"trials": 0, "fold_seed": None, "set": {"svdpp.reg": 0.2}}
    settings = Settings.of(read_config(tmp_path / "competition.toml"), flags)
    assert settings.train == tmp_path / "a.csv"
    assert (settings.trials, settings.fold_seed, settings.read.sep) == (0, 1, ";")
    assert settings.set == {"svdpp": {"reg": 0.2, "n_factors": 8}}
    (tmp_path / "again.toml").write_text(to_toml(settings))
    assert to_toml(Settings.of(read_config(tmp_path / "again.toml"))) == to_toml(settings)


def test_a_members_search_space_takes_plain_values_and_optunas():
    space = {
        "reg": (0, 1),
        "n_factors": {"low": 2, "high": 8},
        "n_epochs": [10, 20],
        "learning_rate": optuna.distributions.FloatDistribution(0.001, 0.1, log=True),
    }
    (recipe,) = recipes(models=[Member("mine", SVDPlusPlus(), space)], seed=7)
    assert recipe.space == {
        "reg": Uniform(0.0, 1.0),
        "n_factors": Integers(2, 8),
        "n_epochs": Choice((10, 20)),
        "learning_rate": Uniform(0.001, 0.1, log=True),
    }
    assert recipe.estimator.random_state == 7


def test_a_model_that_cannot_apply_is_skipped_in_a_preset_and_refused_by_name(files):
    untimed, lines = make_task(load_competition(files.solution), RMSE), []
    kept = applicable(recipes(preset="fast"), untimed, lines.append)
    assert "time-svdpp-dual" not in [recipe.name for recipe in kept]
    (line,) = lines
    assert line.startswith("time-svdpp-dual is skipped")
    with pytest.raises(InputError, match="time-svdpp cannot be used"):
        applicable(recipes(models="svd,time-svdpp"), untimed, lines.append)


def test_a_members_own_seed_wins_even_if_it_is_the_default():
    (recipe,) = recipes(models=[Member("mine", SVDPlusPlus(random_state=0))], seed=7)
    assert recipe.estimator.random_state == 0


@pytest.mark.parametrize(
    ("columns", "two_levels", "joining"),
    [
        ([], False, []),
        ([], True, ["bayesian-probit"]),
        (["place"], False, ["boosted"]),
        (["review"], False, ["text-ridge", "half-ridge", "low-ridge", "boosted"]),
    ],
)
def test_a_preset_takes_the_members_that_suit_the_data(reviews, columns, two_levels, joining):
    train, test = (part[["user", "item", *columns, "rating"]] for part in reviews)
    train = train.assign(rating=1 * (train["rating"] > 3)) if two_levels else train
    data = load_competition(train, test.drop(columns="rating"))
    kept = applicable(recipes(), make_task(data, RMSE), print)
    assert [r.name for r in kept if r.name not in PRESETS["default"].members] == joining


@pytest.mark.parametrize(
    ("pins", "trend"), [({}, 10), ({"popularity.trend": 0}, 0), ({"popularity.recency": 1}, 10)]
)
def test_a_test_that_comes_later_changes_only_what_is_not_pinned(pins, trend):
    data = load_competition(make_shop(100, 80)[0], lists=10)
    task = make_task(data, find_metric("map@10"))
    (recipe,) = applicable(recipes(models="popularity", set=pins), task, print)
    assert recipe.estimator.trend == trend


def test_only_models_that_use_their_seed_are_trained_for_each():
    made = recipes(models="slim,als,text-ridge,svd", seeds=3)
    assert [len(recipe.seeds) for recipe in made] == [1, 3, 1, 3]


def test_a_subclass_of_a_retriever_is_refused_before_any_training():
    class Mine(EASE):
        pass

    with pytest.raises(InputError, match="no subclass"):
        recipes(models=[Member("mine", Mine())])


def test_a_file_of_ratings_is_found_from_a_config_in_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (config := tmp_path / "runs" / "competition.toml").parent.mkdir()
    config.write_text(to_toml(Settings.of({"train": "pairs.csv", "train_ratings": "stars.csv"})))
    assert Settings.of(read_config(config)).read.train_ratings == tmp_path / "stars.csv"
