"""What is written is no more open than the inputs, and is not offered to git."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import svdstack
from svdstack.storage.paths import added_umask, umask_for

ROOT = Path(__file__).parents[2]
FOLDERS = ("features", "models", "submissions", "mlruns")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    assert os.umask(before) == 0o022


@pytest.fixture
def private(files, tmp_path):
    path = Path(shutil.copy(files.train, tmp_path / "private.csv"))
    path.chmod(0o600)
    return path


def open_to_others(*folders):
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {path.name for path in paths if path.stat().st_mode & 0o077} - {".gitignore"}


def test_a_private_input_closes_what_earlier_and_later_commands_write(
    quick, workspace, private, command, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    used, public = workspace, {"history": None, "trials": 1}
    public |= {name: shutil.copy(quick[name], used) for name in ("train", "test")}
    first = svdstack.run(**quick | public, workspace=used, name="first")
    assert {path.stat().st_mode & 0o777 for path in (first.submission, first.model_file)} == {0o644}
    (used / "models/mine.py").write_text("")
    untouched = {"mine.py", "train.csv", "test.csv"}
    assert {"mlflow.db", "optuna.db", "first.svdstack"} <= open_to_others(used)
    results = tmp_path / "results"
    run = svdstack.run(
        **quick | public | {"train": private}, workspace=used, out=results / "run.csv"
    )
    assert open_to_others(used, results) == untouched

    for words in (
        ["blend", run.name, "--workspace", used, "--out", results / "blend.csv"],
        ["leaderboard", run.name, "--public-score", 1, "--workspace", used],
        ["predict", run.model_file, public["test"], "--out", results / "predicted.csv"],
        ["recommend", run.model_file, "--user", 1, "--out", results / "top.csv"],
        ["split", private, "--out", results / "local"],
    ):
        assert command(*words).status == 0
        assert open_to_others(used, results) == untouched, words


@pytest.mark.parametrize(
    ("modes", "source", "output", "mask"),
    [
        ({}, "data/parts/part-0.csv", "out/x", 0),
        ({"data/parts/part-0.csv": 0o444}, "data/parts/part-0.csv", "out/x", 0),
        ({"data/parts/part-0.csv": 0o640}, "data/parts/part-0.csv", "out/x", 0o007),
        ({"data/parts/part-0.csv": 0o600}, "data/parts", "out/x", 0o077),
        ({"data/all.zip": 0o600}, "data/all.zip/train.csv", "out/x", 0o077),
        ({"data/all.zip": 0o600}, "link", "out/x", 0o077),
        ({"data": 0o700}, "data/all.zip", "out/x", 0o077),
        ({"data": 0o700}, "data/all.zip", "data/out/x", 0),
    ],
)
def test_how_open_an_input_is(tmp_path, modes, source, output, mask):
    (tmp_path / "data/parts").mkdir(parents=True)
    for name in ("data/parts/part-0.csv", "data/all.zip"):
        (tmp_path / name).touch()
    (tmp_path / "link").symlink_to("data/all.zip")
    for name, mode in modes.items():
        (tmp_path / name).chmod(mode)
    assert umask_for([tmp_path / source], [tmp_path / output]) == mask


def test_an_input_for_one_group_is_not_opened_to_another(private, tmp_path):
    others = {*os.getgroups(), *([12345] if os.geteuid() == 0 else [])} - {os.getegid()}
    if not others:
        pytest.skip("This account has only one group.")
    private.chmod(0o640)
    os.chown(private, -1, others.pop())
    assert umask_for([private], [tmp_path / "out"]) == 0o077


def test_commands_that_overlap_keep_each_others_umask(tmp_path):
    first, second = added_umask(0o077), added_umask(0)
    second.__enter__()
    with first:
        second.__exit__(None, None, None)
        (tmp_path / "file").touch()
    assert not open_to_others(tmp_path)


@pytest.mark.parametrize("before", ["nothing", "the user's folders", "this repository"])
def test_git_is_offered_the_users_files_and_none_of_ours(quick, workspace, command, before):
    def untracked():
        words = ["git", "-c", "core.excludesFile=", "status", "--porcelain", "-uall"]
        listed = subprocess.run(words, cwd=workspace, capture_output=True, text=True, check=True)
        return {line[3:] for line in listed.stdout.splitlines()}

    subprocess.run(["git", "init", "-q", workspace], check=True)
    mine = set()
    if before != "nothing":
        mine = {f"{folder}/README.md" for folder in FOLDERS}
    if before == "the user's folders":
        mine |= {"features/data/mine.csv", "submissions/mine.csv", "models/mine.toml"}
    for name in mine:
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).touch()
    if before == "this repository":
        mine.add(Path(shutil.copy(ROOT / ".gitignore", workspace)).name)
    svdstack.run(**quick | {"trials": 1}, workspace=workspace, save=workspace / "new/m.svdstack")
    svdstack.blend(workspace=workspace)
    assert command("split", quick["train"], "--out", workspace / "local").status == 0
    assert untracked() == mine
