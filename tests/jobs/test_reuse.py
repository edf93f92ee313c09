import json
import shutil
import sys
from dataclasses import replace

import pytest

import svdstack
from svdstack import InputError
from svdstack.storage.predictions import store_competition
from svdstack.storage.records import all_runs, find_run
from svdstack.storage.workspace import Workspace
from svdstack.tuning.studies import copies


def fits(run):
    return run.record.timings.fits


def test_a_repeat_trains_nothing_and_overwrites_nothing(finished, quick, used, tmp_path):
    renamed = shutil.copy(quick["train"], tmp_path / "another name.csv")
    (used / "submissions" / "first-2.csv").write_text("mine")
    (used / "submissions" / "first-3.1.csv").write_text("another name")
    again = svdstack.run(**quick | {"train": renamed}, workspace=used, name="first")
    assert fits(again) == 0
    assert again.name == "first-3"
    assert again.submission.read_bytes() == finished.submission.read_bytes()
    assert (used / "submissions" / "first-2.csv").read_text() == "mine"


def test_a_repeat_reuses_the_stacker_and_saves_the_same_model(finished, quick, used):
    def written():
        return {path: path.stat().st_mtime_ns for path in Workspace.at(used).cached_files()}

    before = written()
    assert sum(b'"StackerFit"' in path.read_bytes() for path in before) == 1
    again = svdstack.run(**quick, workspace=used)
    assert written() == before
    assert [m.weight for m in again.models] == [m.weight for m in finished.models]
    assert again.model_file.read_bytes() == finished.model_file.read_bytes()


@pytest.mark.parametrize("config", ["mlruns/runs/first/competition.toml", "models/first.toml"])
def test_a_runs_own_files_repeat_it(finished, used, config):
    again = svdstack.run(used / config, workspace=used)
    assert fits(again) == 0
    assert again.submission.read_bytes() == finished.submission.read_bytes()


def test_adding_a_model_trains_only_that_model(quick, used):
    rsvd = svdstack.Member("rsvd", svdstack.RSVD(n_factors=4), search_space={})
    more = svdstack.run(**quick | {"models": [*quick["models"], rsvd]}, workspace=used)
    assert fits(more) == quick["folds"] + 1


def test_raising_trials_runs_only_the_new_ones(quick, used):
    tuned = svdstack.tune(**quick | {"trials": 3}, workspace=used)
    assert fits(tuned) == len(quick["models"]) * quick["folds"]
    assert tuned.submission is None


def test_an_edited_file_is_noticed(finished, quick, used, tmp_path):
    lines = quick["history"].read_text().splitlines(keepends=True)
    (tmp_path / "history.csv").write_text("".join(lines[:-1]))
    edited = svdstack.run(**quick | {"history": tmp_path / "history.csv"}, workspace=used)
    assert edited.record.timings.reused_fits == 0
    assert edited.models[0].study != finished.models[0].study


def test_a_notebooks_regressor_is_reused_until_a_module_of_its_is_edited(
    files, workspace, tmp_path, monkeypatch
):
    cell = """
import damping
class Mean:
    def fit(self, pairs, ratings):
        self.means = pairs.assign(r=ratings).groupby("item").r.mean() * damping.share()
    def predict(self, pairs):
        return pairs["item"].map(self.means).fillna(3)
"""
    monkeypatch.syspath_prepend(tmp_path)

    def run(share):
        (tmp_path / "damping.py").write_text(f"def share(): return {share}")
        exec(cell, notebook := {"__name__": "__main__"})
        del sys.modules["damping"]
        member = svdstack.Member("mean", notebook["Mean"]())
        return svdstack.run(train=files.train, models=[member], folds=2, workspace=workspace)

    first, again, edited = run(1), run(1), run(0.5)
    assert (fits(first), fits(again), fits(edited)) == (3, 0, 3)
    assert edited.models[0].cv_rmse > first.models[0].cv_rmse


def test_another_seed_keeps_the_folds(finished, quick, used):
    other = svdstack.run(**quick | {"trials": 0}, seed=1, workspace=used)
    assert other.record.timings.reused_fits == 0
    assert other.record.folds == finished.record.folds


def test_damaged_cache_entries_are_recomputed(finished, quick, used):
    for number, path in enumerate(Workspace.at(used).cached_files()):
        content = bytearray(path.read_bytes())
        content[300] ^= 1
        path.write_bytes(content if number % 2 else content[: len(content) // 2])
    again = svdstack.run(**quick, workspace=used)
    assert again.record.timings.reused_fits == 0
    assert again.submission.read_bytes() == finished.submission.read_bytes()


def test_a_moved_workspace_keeps_its_runs_and_artifacts(finished, quick, used):
    from mlflow import MlflowClient

    first = svdstack.run(**quick, workspace=used)
    moved = used.rename(used.with_name("moved 100% é"))
    second = svdstack.run(**quick, workspace=moved)
    assert fits(second) == 0
    assert not used.exists()
    assert find_run(second.workspace, "first").submission.parent == moved / "submissions"
    client = MlflowClient(f"sqlite:///{moved}/mlruns/mlflow.db")
    for run in (finished, first, second):
        assert client.get_run(run.run_id).info.artifact_uri.startswith(moved.as_uri())
        assert f"{run.name}.csv" in [file.path for file in client.list_artifacts(run.run_id)]


@pytest.mark.parametrize("name", ["mlruns/svdstack.json", "mlruns/runs/first/run.json"])
def test_a_newer_format_is_refused(used, name):
    (used / name).write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="newer svdstack"):
        all_runs(Workspace.at(used))


def test_the_same_ratings_under_other_headers_are_stored_with_those(finished, tmp_path):
    data, workspace = finished.competition(), Workspace.at(tmp_path)
    renamed = replace(data, column_names=("buyer", "thing"))
    assert store_competition(workspace, data) != store_competition(workspace, renamed)


def test_studies_that_were_deleted_are_said_to_be_gone(finished, used):
    (used / "mlruns" / "optuna.db").unlink()
    with pytest.raises(InputError, match="is gone"):
        copies(Workspace.at(used), finished.models)
