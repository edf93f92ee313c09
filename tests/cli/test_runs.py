import io
import json
import resource
import subprocess
import sys

import pandas as pd
import pytest

import svdstack
from svdstack.cli.terminal import TerminalProgress
from svdstack.settings.settings import Settings
from svdstack.settings.toml_file import to_toml


@pytest.fixture
def config(quick, tmp_path):
    path = tmp_path / "competition.toml"
    path.write_text(to_toml(Settings.of(quick)))
    return path


def test_help_and_import_load_nothing_heavy_and_write_nothing(tmp_path):
    code = (
        "import sys, svdstack; from svdstack.cli.main import app\n"
        "for words in ['--help'], ['run', '--help']: app(words, standalone_mode=False)\n"
        "print({'prefect', 'mlflow', 'optuna', 'numba', 'pandas'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert "--time-limit" in output
    assert output.endswith("set()\n")
    assert not list(tmp_path.iterdir())


def test_every_public_name_loads():
    assert all(callable(getattr(svdstack, name)) for name in svdstack.__all__)


def test_json_is_one_object_with_the_promised_keys(command, finished, config, used, tmp_path):
    out = tmp_path / "new" / "mine.csv"
    done = command("run", config, "--workspace", used, "--out", out, "--no-save-model", "--json")
    result = json.loads(done.stdout)
    assert done.status == 0
    assert result.keys() >= {"run_id", "report", "cv_rmse", "cold_rows"}
    assert result["submission"] == str(out)
    assert (result["model_file"], result["test_rmse"]) == (None, None)
    assert result["models"][0].keys() == {
        "name",
        "cv_score",
        "cv_rmse",
        "candidate_recall",
        "weight",
        "weight_before_trees",
        "seconds",
        "params",
    }
    assert out.read_bytes() == finished.submission.read_bytes()
    assert "train.csv" in done.stderr


def test_a_run_ends_with_one_table_and_its_files(command, finished, config, used, monkeypatch):
    monkeypatch.chdir(used)
    lines = command("run", config, "--name", "second").stdout.splitlines()
    assert (
        " ".join(lines[0].split())
        == "model CV RMSE weight dual adds trials tuning adds seconds size"
    )
    assert lines[5].split()[:2] == ["blend", f"{finished.cv_rmse:.4f}"]
    assert "submission  submissions/second.csv" in lines


def test_flags_win_over_the_file(command, config, used):
    flags = ["--trials", 1, "--set", "svdpp.reg=1e-1", "--no-test-pairs", "--json"]
    result = json.loads(command("tune", config, "--workspace", used, *flags).stdout)
    record = json.loads((used / "mlruns/runs" / result["name"] / "run.json").read_text())
    assert result["models"][1]["params"]["reg"] == 0.1
    assert record["settings"]["test_pairs"] is False
    assert record["members"][0]["trials"] == 1


def test_train_equals_the_estimator(command, files, workspace, tmp_path):
    data = ["--train", files.train, "--test", files.test, "--no-test-pairs", "--ignore-times"]
    pins = "learning_rate=0.01", "svdpp-dual.n_epochs=5", "init_scale=0.05"
    model = ["--factors", 4, "--seed", 3, *(word for pin in pins for word in ("--set", pin))]
    results = ["--out", tmp_path / "out.csv", "--save", tmp_path / "one.svdstack"]
    assert (
        command("train", "svdpp-dual", *data, *model, *results, "--workspace", workspace).status
        == 0
    )
    train, test = pd.read_csv(files.train), pd.read_csv(files.test)[["user", "item"]]
    settings = {"learning_rate": 0.01, "init_scale": 0.05, "dual": True, "random_state": 3}
    same = svdstack.SVDPlusPlus(n_factors=4, n_epochs=5, **settings)
    expected = same.fit(train[["user", "item"]], train["rating"]).predict(test)
    assert pd.read_csv(tmp_path / "out.csv")["rating"].to_numpy() == pytest.approx(expected, 1e-5)
    assert svdstack.load(tmp_path / "one.svdstack").predict(test) == pytest.approx(expected)


def test_blend_takes_several_outside_members(command, files, used):
    members = [word for name in "ab" for word in ("--member", name, files.train, files.solution)]
    assert command("blend", "first", *members, "--workspace", used).status == 2
    done = command("blend", "first", *members, "--trust-members", "--workspace", used, "--json")
    assert done.status == 0, done.stderr
    result = json.loads(done.stdout)
    assert [member["name"] for member in result["models"]][-2:] == ["a", "b"]


def test_the_demo_says_that_it_is_synthetic(command, workspace, monkeypatch):
    from svdstack.settings.members import PRESETS, Preset

    monkeypatch.setitem(PRESETS, "default", Preset({"svdpp": {"n_factors": 8}}, 0, 2))
    done = command("demo", "--workspace", workspace, "--threads", 1, "--json")
    result = json.loads(done.stdout)
    assert "synthetic" in done.stderr
    assert result["noise_floor"] < result["test_rmse"] < 1.4 * result["noise_floor"]


def test_the_demo_of_sessions_answers_new_ones_far_better_than_popularity(command, workspace):
    quick = "--models", "covisitation,popularity", "--trials", 0, "--workspace", workspace
    result = json.loads(command("demo", "sessions", *quick, "--json").stdout)
    assert (result["name"], result["metric"]) == ("demo-sessions", "mrr@20")
    baseline, *_ = result["stages"]
    assert result["test_score"] > 4 * baseline["cv_score"]


def test_clearing_the_cache_spares_everything_else(command, used):
    (used / "models" / "cache" / "mine.fit").write_text("mine")
    before = {path for path in used.rglob("*") if path.is_file()}
    shown = json.loads(command("cache", "--workspace", used, "--json").stdout)
    assert "Freed" in command("cache", "--clear", "--workspace", used).stdout
    gone = {path for path in before if not path.exists()}
    assert len(gone) == shown["files"] > 0
    assert {path.parent.name for path in gone} == {"cache"}
    assert (used / "models" / "cache" / "mine.fit").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run", "--train"),
        ("demo sessions --metric mae", "takes a list metric"),
        ("demo ratings --metric map@10", "takes no list metric"),
        ("run --train missing.csv", "missing.csv"),
        ("run missing.toml", "missing.toml"),
        ("run typo.toml", "Did you mean 'preset'"),
        ("run train.csv", "Ratings go after --train"),
        ("run --train train.csv --models [red]svd", "[red]svd"),
        ("run --train train.csv --set reg", "--set takes"),
        ("run --train train.csv --out new.csv", "--out needs pairs"),
        ("run --train train.csv --test train.csv --out ./train.csv", "one of the input files"),
        ("run --train train.csv --test train.csv --out train.csv/new.csv", "not a folder"),
        ("run --train train.csv --test train.csv --out .", "not a file"),
        ("run --train train.csv --workspace train.csv", "not a folder"),
        ("run --train train.csv --models svdpp knn", "Lists take commas"),
        ("run --train train.csv --encoding utf-16", "--encoding is for all such files"),
        ("run --train train.csv --context a --no-context", "contradict each other"),
        ("tune --train train.csv --trials 0", "no trials"),
        ("train svd --train train.csv --set reg=0.1", "svd has no parameter 'reg'"),
    ],
)
def test_bad_input_is_one_message(command, files, workspace, monkeypatch, words, message):
    monkeypatch.chdir(workspace)
    (workspace / "train.csv").write_bytes(files.train.read_bytes())
    (workspace / "typo.toml").write_text('presets = "fast"')
    done = command(*words.split())
    assert (done.status, done.stdout) == (2, "")
    assert done.stderr.count("\n") == 1
    assert message in done.stderr
    assert not list(workspace.glob("submissions/[!.]*")) + list(workspace.glob("*/cache/*"))


def test_a_full_disk_is_one_message_and_the_same_command_resumes(
    command, finished, config, workspace, monkeypatch
):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk_half_way(self, amount):
        if len(list(workspace.glob("*/cache/*.fit"))) >= 5:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1_000, limits[1]))

    words = "run", config, "--workspace", workspace, "--name", "full", "--threads", 1
    with monkeypatch.context() as patch:
        patch.setattr(TerminalProgress, "advance", fill_the_disk_half_way)
        try:
            failed = command(*words)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failed.status == 1
    assert "the same command resumes" in failed.stderr
    assert "5 reused" in command(*words).stdout
    assert (workspace / "submissions/full.csv").read_bytes() == finished.submission.read_bytes()


def test_a_terminal_gets_a_bar_and_text_is_never_markup(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    with TerminalProgress() as progress:
        progress.stage("[red]Tuning", 4)
        progress.advance(1)
        progress.note("[/bold] :smile:")
    assert all(text in screen.getvalue() for text in ("[red]Tuning", "25%", "[/bold] :smile:"))
