"""Fixtures for tests that run flows. Each is built once, and only if a test asks for it."""

import gc
import os
import runpy
import shutil
import signal
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import certifi
import pytest

import svdstack
from svdstack.services.environment import go_offline
from svdstack.services.prefect_internals import flush_events
from svdstack.services.prefect_server import _BARE_SERVER, LocalServer
from svdstack.settings.members import IMPLICIT_PRESETS, PRESETS, SEQUENCE_PRESETS, Preset
from svdstack.storage.workspace import Workspace

go_offline()
# A background job ignores Ctrl-C, and so would the commands that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)
for name in ("PREFECT_API_URL", "MLFLOW_TRACKING_URI"):
    os.environ.pop(name, None)  # Tests never write to a developer's own servers.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each child process would compile svdstack anew.
gc.set_threshold(100_000)  # as the command does


def pytest_collection_modifyitems(items):
    """The manual's examples come first, or one worker would run them alone at the end."""
    items.sort(key=lambda item: item.path.name != "test_docs.py")


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """`predict` and `recommend` note there what they wrote."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A small synthetic competition on disk."""
    from svdstack.data.synthetic import make_demo

    return make_demo(150, 80, ratings_per_user=16).write(tmp_path_factory.mktemp("competition"))


@pytest.fixture(scope="session")
def quick(files):
    """Settings for a run that tunes, and still takes about a second."""
    models = ["biased-svd", "svdpp", "svdpp-dual"]
    return {
        "train": files.train,
        "test": files.test,
        "history": files.history,
        "models": models,
        "set": {name: {"n_factors": 4, "n_epochs": 8} for name in models},
        "search": {name: {"reg": {"low": 0.01, "high": 0.3, "log": True}} for name in models},
        "trials": 2,
        "folds": 2,
        "threads": 1,
    }


@pytest.fixture(scope="session")
def prefect_api(tmp_path_factory):
    """One Prefect server for every workspace, since each of their own takes seconds to start.

    It records flows but not their tasks, which would be half of its work.
    """
    home = tmp_path_factory.mktemp("prefect")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(_BARE_SERVER, "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_ENABLED", "false")
        server = LocalServer(home, home / "prefect.db")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFECT_API_URL", server.url)
        patch.setenv("PREFECT_HOME", str(server.home))
        # Each of Prefect's clients loads the certificates, though it needs none for http.
        certificates = Path(certifi.where()).read_text("utf-8").split("\n\n")
        (home / "one.pem").write_text(certificates[0], "utf-8")
        patch.setenv("PREFECT_API_SSL_CERT_FILE", str(home / "one.pem"))
        server.wait()
        yield server
        flush_events()
    server.stop()


@pytest.fixture(scope="session")
def new_workspace(prefect_api, tmp_path_factory):
    """Makes workspaces that start from a copy of an empty MLflow database, to save its creation."""
    from svdstack.services.mlflow_store import tracking_uri

    template = Workspace.at(tmp_path_factory.mktemp("template"))
    tracking_uri(template)

    def make():
        folder = tmp_path_factory.mktemp("workspace")
        shutil.copytree(template.root, folder, dirs_exist_ok=True)
        return folder

    return make


@pytest.fixture
def workspace(new_workspace):
    return new_workspace()


@pytest.fixture(scope="session")
def finished(quick, new_workspace):
    """A whole run with the quick settings. Do not write to its workspace: ask for `used`."""
    return svdstack.run(**quick, workspace=new_workspace(), name="first")


@pytest.fixture
def used(finished, tmp_path):
    """A copy of the workspace that holds `finished`."""
    return shutil.copytree(finished.workspace.root, tmp_path / "used")


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `svdstack` with these arguments in this process."""
    from svdstack.cli.main import main

    def invoke(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["svdstack", *map(str, arguments)])
        with pytest.raises(SystemExit) as exited:
            main()
        return Outcome(exited.value.code or 0, *capsys.readouterr())

    return invoke


@pytest.fixture
def small_presets(monkeypatch):
    """Every preset keeps its members and folds, with few factors and epochs and at most a trial."""
    from svdstack.models.registry import create

    def small(name, pins):
        sizes = {"n_factors": 8, "n_epochs": 1 if name == "boosted" else 4}
        return {**pins, **{key: n for key, n in sizes.items() if hasattr(create(name), key)}}

    for presets in (PRESETS, IMPLICIT_PRESETS, SEQUENCE_PRESETS):
        for key, preset in presets.items():
            members = {name: small(name, pins) for name, pins in preset.members.items()}
            extras = {n: one._replace(pins=small(n, one.pins)) for n, one in preset.extras.items()}
            smaller = replace(preset, members=members, extras=extras, trials=min(1, preset.trials))
            monkeypatch.setitem(presets, key, smaller)


@pytest.fixture
def scaled_down(workspace, monkeypatch):
    """A workspace in which scripts get smaller models and fewer trials than they ask for."""

    def capped(flow):
        return lambda *args, **given: flow(*args, **given | {"trials": 1, "threads": 1})

    small = {"n_factors": 4, "n_epochs": 4}
    names = ["biased-svd", "asvd", "asvd-dual", "svdpp", "svdpp-dual"]
    monkeypatch.setitem(PRESETS, "default", Preset(dict.fromkeys(names, small), 1, 2))
    monkeypatch.setitem(PRESETS, "fast", Preset({"svdpp": small}, 0, 2))
    monkeypatch.setitem(vars(svdstack), "run", capped(svdstack.run))
    monkeypatch.setitem(vars(svdstack), "tune", capped(svdstack.tune))
    monkeypatch.chdir(workspace)
    return workspace


@pytest.fixture
def run_script(scaled_down, files, monkeypatch, capsys):
    """Runs one of the scripts of flows/, and gives the submission that it names last."""

    def run(path):
        monkeypatch.setattr(sys, "argv", [path.name, str(files.train), str(files.test)])
        runpy.run_path(str(path), run_name="__main__")
        return Path(capsys.readouterr().out.split()[-1]).read_text()

    return run


@pytest.fixture
def run_deployment(scaled_down, files, prefect_api):
    """Calls the flow that a deployment script serves, and gives the path of its submission."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    def run(path):
        Path("c.toml").write_text(f"train='{files.train}'\ntest='{files.test}'\npreset='fast'")
        with temporary_settings({PREFECT_API_URL: prefect_api.url}):
            runpy.run_path(str(path))["competition"]("c.toml")
        return scaled_down / "submissions" / "fast-1.csv"

    return run


@pytest.fixture(scope="session")
def small_demo():
    from svdstack.data.synthetic import make_demo

    return make_demo(300, 120, ratings_per_user=20)


@pytest.fixture(scope="session")
def tiny():
    """An encoded data set with times, a history, and a user and an item that have no rating."""
    import numpy as np

    from svdstack.io.estimator_input import encode_training

    rng = np.random.default_rng(3)
    cells = rng.permutation(40 * 24)
    pairs = np.column_stack(np.divmod(cells, 24))
    X = np.column_stack([pairs[:300], 1e9 + 86_400 * rng.integers(4, size=300)])
    history = np.vstack([pairs[280:400], pairs[390:400], [[99, 3], [2, 99]]])
    return encode_training(X, rng.integers(1, 6, 300), history, None, None)[2]


@pytest.fixture
def save(tmp_path):
    """Write a file from its lines, or from its exact text or bytes."""

    def write(content, name="ratings.csv"):
        if not isinstance(content, str | bytes):
            content = "".join(f"{line}\n" for line in content)
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture(scope="session")
def rated():
    """Twelve rows of user, item, rating and time, with no pair twice."""
    return [
        (user, item, 1 + (3 * user + item) % 5, 1_260_000_000 + 86_400 * (user + item))
        for user in (7, 8, 9)
        for item in (31, 32, 52, 60)
    ]


@pytest.fixture
def train(save, rated):
    return save(["user,item,rating", *(f"{u},{i},{r}" for u, i, r, _ in rated)], "train.csv")


@pytest.fixture(scope="session")
def reviews():
    """(train, test with its ratings). The place shifts each user's ratings, and the text hints."""
    import numpy as np
    import pandas as pd

    rng, size = np.random.default_rng(0), 3_000
    users, items = np.divmod(rng.choice(60 * 200, size, replace=False), 200)
    places, mood = rng.integers(3, size=size), rng.normal(0, 0.7, size)
    signal = rng.normal(0, 0.4, 200)[items] + rng.normal(0, 0.8, (60, 3))[users, places] + mood
    words = np.array(["awful", "not good", "fine", "good", "superb"])
    padding = rng.choice([f"word{n}" for n in range(300)], (size, 12))
    rows = pd.DataFrame(
        {
            "user": users,
            "item": items,
            "place": np.array(["home", "work", "train"])[places],
            "review": [
                f"{' '.join(rest)}. It is {word}."
                for rest, word in zip(
                    padding, words[np.digitize(mood, [-0.9, -0.3, 0.3, 0.9])], strict=True
                )
            ],
            "rating": np.round(3 + signal + rng.normal(0, 0.2, size)).clip(1, 5).astype(int),
        }
    )
    return rows[:2_500], rows[2_500:].reset_index(drop=True)


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=offline)
        yield browser.new_page(viewport={"width": 1200, "height": 800})
        browser.close()
