"""No command writes over an input, into one, or over a file of the user's."""

import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest

import svdstack
from svdstack import InputError
from svdstack.jobs.progress import Progress
from svdstack.storage.outputs import NamedOutputs
from svdstack.storage.records import Run
from svdstack.storage.workspace import Workspace

TINY = {"models": "biased-svd", "trials": 0, "folds": 2, "threads": 1}
TINY["set"] = {"biased-svd": {"n_factors": 4, "n_epochs": 8}}


@pytest.fixture
def here(workspace, files, monkeypatch, tmp_path):
    monkeypatch.chdir(workspace)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for path in (files.train, files.test):
        shutil.copy(path, workspace)
    return workspace


def run(**settings):
    return svdstack.run(**TINY | {"train": "train.csv", "test": "test.csv"} | settings)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "words",
    [
        "run --train data.zip/train.csv --test test.csv --out data.zip",
        "run --train data.zip/train.csv --save data.zip",
        "run --train book.xlsx/Sheet1 --test test.csv --out book.xlsx",
        "run --train parts --test test.csv --out parts/part-0.csv",
        "run --train parts --test test.csv --out parts/new/part-7.csv",
        "run --train parts --test test.csv --out linked-folder/part-7.csv",
        "run --train linked-folder --test test.csv --out parts/part-7.csv",
        "run --train parts --test test.csv --out hard-part.csv",
        "run --train parts --workspace parts",
        "run --train train.csv --test test.csv --out soft.csv",
        "run --train soft.csv --test test.csv --out train.csv",
        "run --train train.csv --test test.csv --out hard.csv",
        "run --train train.csv --test test.csv --out nowhere/../test.csv",
        "run --train train.csv --fold-file other.csv --save other.csv",
        "run --train train.csv --item-features other.csv --save other.csv",
        "run --train train.csv --train-ratings other.csv --save other.csv",
        "run cup.toml --out cup.toml",
        "train svd --train data.zip/train.csv --save data.zip",
        "blend --member mine data.zip/train.csv test.csv --out data.zip",
        "demo --out features/svdstack-demo/train.csv",
        "predict model.svdstack test.csv --out model.svdstack",
        "predict model.svdstack data.zip/train.csv --out data.zip",
        "predict model.svdstack parts --out parts/part-1.csv",
        "recommend model.svdstack --ratings soft.csv --out train.csv",
        "split parts --out parts",
        "split hard.csv --out .",
        "split other.csv --train-ratings test.csv --out .",
    ],
)
def test_an_input_is_never_written_to_even_with_force(command, here, words):
    with zipfile.ZipFile("data.zip", "w") as archive:
        archive.write("train.csv")
    pd.read_csv("train.csv", nrows=5).to_excel("book.xlsx", index=False)
    Path("parts").mkdir()
    for name in ("parts/part-0.csv", "other.csv", "model.svdstack"):
        shutil.copy("train.csv", name)
    Path("soft.csv").symlink_to("train.csv")
    Path("hard.csv").hardlink_to("train.csv")
    Path("hard-part.csv").hardlink_to("parts/part-0.csv")
    Path("linked-folder").symlink_to("parts")
    Path("cup.toml").write_text("train = 'train.csv'\ntest = 'test.csv'")
    before = contents(here)
    done = command(*words.split(), "--force")
    assert done.status == 2
    assert "input" in done.stderr
    assert contents(here) == before


@pytest.mark.parametrize(
    "path", ["mlruns/mlflow.db", "mlruns/runs/x/run.json", f"features/data/{'0' * 16}.zip"]
)
def test_nor_are_the_workspaces_own_files(here, path):
    with pytest.raises(InputError, match="its own files"):
        run(out=path, force=True)


@pytest.mark.parametrize("setting", ["out", "save"])
def test_a_file_is_replaced_only_while_it_is_as_a_run_wrote_it(here, setting):
    (path := Path("result")).write_text("mine")
    with pytest.raises(InputError, match="--force"):
        run(**{setting: path})
    assert path.read_text() == "mine"
    assert not Workspace.at(here).cached_files()

    run(**{setting: path}, force=True)
    first = path.read_bytes()
    run(**{setting: path}, seed=1)
    assert path.read_bytes() != first

    with pytest.raises(InputError, match="--force"):
        run(**{setting: shutil.copy(path, "my copy")})
    with pytest.raises(InputError, match="--force"):
        run(**{"save" if setting == "out" else "out": path})
    path.write_bytes(path.read_bytes() + b"edited")
    with pytest.raises(InputError, match="--force"):
        run(**{setting: path})


def test_another_runs_files_are_kept_or_their_loss_is_announced(here, command):
    first = run(name="first")
    for setting, path in (("save", first.model_file), ("out", first.submission)):
        with pytest.raises(InputError, match="--force"):
            run(**{setting: path})
    for path in ("train.csv", first.model_file):
        with pytest.raises(InputError, match="input"):
            svdstack.blend("first", out=path, force=True)
    run(name="second", save="best.svdstack")
    done = command("train", "biased-svd", "--train", "train.csv", "--save", "best.svdstack")
    assert "no longer be the model file of run second" in done.stderr


def test_the_root_folder_is_no_place_for_a_submission():
    with pytest.raises(InputError, match="is not a file"):
        NamedOutputs({"out": Path("/")}, inputs=[], force=True).check()


def test_an_interrupted_run_replaces_its_own_files(here, monkeypatch):
    def stop(run):
        raise SystemExit(137)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "save", stop)
        with pytest.raises(SystemExit):
            run(out="mine.csv", save="mine.svdstack")
    written = Path("mine.csv").read_bytes()
    assert run(out="mine.csv", save="mine.svdstack").submission.read_bytes() == written


def test_a_file_that_appears_during_the_run_is_kept(here):
    class Meddler(Progress):
        def stage(self, title, total=None, unit="fit"):
            if title == "Stacking":
                Path("late.csv").write_text("mine")

    with pytest.raises(InputError, match="--force"):
        run(out="late.csv", progress=Meddler())
    assert Path("late.csv").read_text() == "mine"


def test_a_runs_default_paths_make_way(here):
    config = here / "mlruns/runs/cup/competition.toml"
    config.parent.mkdir(parents=True)
    config.write_text("# mine")
    done = svdstack.run(
        config, **TINY, train="train.csv", test="test.csv", name="cup", out="models/cup-2.svdstack"
    )
    assert (done.name, config.read_text()) == ("cup-3", "# mine")
    assert done.submission.read_text().startswith("user,item")


def test_the_demo_keeps_a_file_that_the_user_has_changed(command, here):
    (path := here / "features/svdstack-demo/history.csv").parent.mkdir(parents=True)
    path.write_text("mine")
    done = command("demo", "--preset", "fast")
    assert (done.status, path.read_text()) == (2, "mine")
    assert "--force" in done.stderr


@pytest.mark.parametrize("words", ["predict MODEL test.csv", "recommend MODEL --user 1"])
def test_predict_and_recommend_replace_only_what_they_wrote(command, here, words):
    words = [*words.replace("MODEL", "m.svdstack").split(), "--out", "result.csv"]
    run(save="m.svdstack")
    (path := Path("result.csv")).write_text("mine")
    assert (command(*words).status, path.read_text()) == (2, "mine")
    assert command(*words, "--force").status == 0
    first = path.read_text()
    run(save="m.svdstack", seed=1)
    assert command(*words).status == 0
    assert path.read_text() != first
    path.write_text("edited")
    assert "--force" in command(*words).stderr
