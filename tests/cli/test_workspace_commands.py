import json
import shutil
import signal
import socket
import subprocess
import sys

import pandas as pd
import psutil
import pytest
import requests
from mlflow import MlflowClient

from svdstack.flows import api
from svdstack.services.mlflow_store import tracking_uri
from svdstack.storage.workspace import Workspace


@pytest.fixture(scope="module")
def campaign(finished, files, tmp_path_factory):
    """A copy of the workspace of `first`, with four more runs."""
    folder = shutil.copytree(finished.workspace.root, tmp_path_factory.mktemp("campaign") / "it")
    test = pd.read_csv(files.test).assign(rating=pd.read_csv(files.solution)["rating"])
    test.to_csv(answers := folder / "[bold]answers.csv", index=False)
    data = {"train": files.train, "test": answers, "workspace": folder}
    for name, epochs, folds in (("weak", 1, 2), ("strong", 20, 2), ("other", 20, 3)):
        params = {"n_factors": 4, "n_epochs": epochs}
        api.train("biased-svd", params, **data, folds=folds, name=name, threads=1)
    api.train("biased-svd", params, train=files.train, workspace=folder, name="bare", threads=1)
    return folder


@pytest.fixture
def ask(command, campaign):
    return lambda *arguments: command(*arguments, "--workspace", campaign)


def test_the_leaderboard_ranks_runs_that_share_folds(ask):
    runs = json.loads(ask("leaderboard", "--json").stdout)["runs"]
    other, *same_folds, bare = runs
    assert (other["name"], bare["name"]) == ("other", "bare")
    assert len({run["folds"] for run in same_folds} - {other["folds"]}) == 1
    assert same_folds == sorted(same_folds, key=lambda run: run["cv_rmse"])
    lines = ask("leaderboard").stdout.splitlines()
    assert [line.split()[0] for line in lines[2:7]] == [run["name"] for run in runs]
    assert "same folds" in lines[-1]


def test_a_runs_members_have_score_cost_and_weight(ask, finished):
    members = json.loads(ask("leaderboard", finished.run_id[:8], "--json").stdout)["models"]
    fields = ("name", "cv_rmse", "seconds", "nbytes", "weight")
    assert [[m[f] for f in fields] for m in members] == [
        [getattr(m, f) for f in fields] for m in finished.models
    ]


def test_a_public_score_is_kept_corrected_and_mirrored(ask, campaign, finished):
    for score in (0.9, 0.87654):
        assert ask("leaderboard", "first", "--public-score", score).status == 0
    assert "0.87654" in ask("leaderboard").stdout
    logged = MlflowClient(tracking_uri(Workspace.at(campaign))).get_run(finished.run_id)
    assert logged.data.metrics["public_score"] == 0.87654


def test_a_public_score_is_kept_when_mlflow_is_gone(command, used):
    (used / "mlruns" / "mlflow.db").unlink()
    done = command("leaderboard", "first", "--public-score", 0.9, "--workspace", used, "--json")
    assert json.loads(done.stdout)["public_score"] == 0.9
    assert "not in MLflow" in done.stderr


def test_compare_names_the_difference_and_judges_the_gap(ask):
    found = json.loads(ask("compare", "weak", "strong", "--json").stdout)
    assert found["differences"] == {
        "set.biased-svd.n_epochs": [1, 20],
        "params.biased-svd.n_epochs": [1, 20],
    }
    weak, strong = found["runs"]
    for key in ("cv", "test"):
        assert found[key]["gap"] == pytest.approx(strong[f"{key}_rmse"] - weak[f"{key}_rmse"])
    assert found["cv"]["significant"]
    assert "better than weak, which is more than noise" in ask("compare", "weak", "strong").stdout


@pytest.mark.parametrize(
    ("run", "note"), [("other", "different folds"), ("bare", "no predictions")]
)
def test_compare_says_why_there_is_no_gap(ask, run, note):
    assert json.loads(ask("compare", "strong", run, "--json").stdout)["cv"] is None
    assert note in ask("compare", "strong", run).stdout


def test_compare_prints_a_path_as_text(ask):
    assert "[bold]answers.csv" in ask("compare", "bare", "weak").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "weak", "stronk"], "Did you mean 'strong'?"),
        (["compare", "weak", "weak"], "two different runs"),
        (["leaderboard", "it's [red]"], "no run it's [red]"),
        (["leaderboard", "--public-score", 1], "which run"),
        (["leaderboard", "bare", "--public-score", 1], "no submission"),
        (["leaderboard", "first", "--public-score", "nan"], "finite"),
    ],
)
def test_refusals(ask, arguments, message):
    done = ask(*arguments)
    assert (done.status, done.stdout) == (2, "")
    assert message in done.stderr


def test_a_run_is_shown_after_its_model_file_is_deleted(command, used):
    (used / "models" / "first.svdstack").unlink()
    done = command("leaderboard", "first", "--workspace", used)
    assert done.status == 0
    assert "blend" in done.stdout


def test_an_empty_workspace_stays_empty(command, tmp_path):
    assert (
        json.loads(command("leaderboard", "--json", "--workspace", tmp_path).stdout)["runs"] == []
    )
    assert "no runs" in command("ui", "--workspace", tmp_path).stderr
    assert not list(tmp_path.iterdir())


def test_ui_refuses_a_port_in_use(ask):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = ask("ui", "--port", taken.getsockname()[1])
    assert done.status == 2
    assert "--port" in done.stderr


def test_ui_serves_a_copied_workspace_from_one_process_on_loopback(used, finished):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for report in used.glob("mlruns/artifacts/*/artifacts/report.html"):
        report.write_text("the copy's")
    session, root = requests.Session(), f"http://127.0.0.1:{port}"
    session.trust_env = False
    arguments = ["ui", "--json", "--port", str(port), "--workspace", used]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-m", "svdstack", *arguments], **pipes) as ui:
        try:
            url = json.loads(ui.stdout.readline())["url"]
            model = finished.mlflow_model.parent.name
            file = f"{root}/ajax-api/2.0/mlflow/logged-models/{model}/artifacts/files"
            file += "?artifact_file_path=blend.svdstack"
            for refused in (file, f"{file}&token=guess", f"{root}/runs", root):
                assert session.get(refused).status_code == 401
            (page,) = used.glob("mlruns/ui-*.html")  # what the browser is started with
            assert (page.stat().st_mode & 0o077, url in page.read_text()) == (0, True)
            assert "/#/experiments/1/runs" in session.get(url).text
            assert session.get(file).content == finished.model_file.read_bytes()
            query = {"run_uuid": finished.run_id, "path": "report.html"}
            assert session.get(f"{root}/get-artifact", params=query).text == "the copy's"

            api_url = f"{root}/ajax-api/2.0/mlflow"
            tags = session.get(f"{api_url}/experiments/get?experiment_id=1").json()["experiment"]
            (view,) = [json.loads(tag["value"]) for tag in tags["tags"] if "View" in tag["key"]]
            search = {"experiment_ids": ["1"], "filter": view["searchFilter"]}
            runs = session.post(f"{api_url}/runs/search", json=search).json()["runs"]
            names = {run["info"]["run_name"] for run in runs}
            assert names == {"first", *(member.name for member in finished.models)}

            assert session.get(url, headers={"Host": "other.example"}).status_code == 403
            links = [link for link in psutil.net_connections() if link.pid == ui.pid]
            assert {link.laddr.ip for link in links} == {"127.0.0.1"}
            assert not ui.children()  # So that not even kill -9 can leave anything behind.
            ui.send_signal(signal.SIGINT)
            assert ui.communicate() == (b"", b"")
            assert ui.returncode == 130
        finally:
            if ui.poll() is None:
                ui.kill()


def test_mlflows_table_keeps_its_scores_after_a_reload_and_after_back(used, finished, page):
    arguments = [sys.executable, "-m", "svdstack", "ui", "--json", "--workspace", used]
    score = page.get_by_role("gridcell").filter(has_text=f"{finished.cv_rmse:.6f}"[:5]).first
    page.set_viewport_size({"width": 1900, "height": 900})
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as ui:
        try:
            ui.stdout.readline()
            page.goto(next(used.glob("mlruns/ui-*.html")).as_uri())
            score.wait_for(timeout=90_000)
            page.reload()
            score.wait_for()
            page.get_by_role("link", name="first", exact=True).click()
            page.wait_for_url(f"**/{finished.run_id}**")
            page.go_back()
            score.wait_for()
            assert page.get_by_role("gridcell").filter(has_text=finished.record.validation).count()
        finally:
            ui.kill()
