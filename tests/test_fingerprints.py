import importlib
import os
import subprocess
import sys
import threading
from functools import partial

import pytest

from svdstack.fingerprints import fingerprint

NOTEBOOK = """
import abc, dataclasses, enum, functools, threading
import numpy as np

SHRINK, UNUSED, LOCK = 5, 1, threading.Lock()
TABLE = np.arange(3)

class Mode(enum.Enum):
    MEAN = "mean"

@functools.cache
def damp(n):
    return damp(n - 1) if n > 100 else n / (n + SHRINK)

@dataclasses.dataclass
class Means(abc.ABC):
    offset: float = 0.5
    floor = 1

    def fit(self, pairs, ratings):
        with LOCK:
            self.seen = [damp(n) for n in TABLE if Mode.MEAN.value in {"mean", "a", "b", "c"}]
        return super().__init__()

    @property
    def width(self):
        return 20

    @staticmethod
    def height():
        return 30

thing = Means()
"""
PROJECT = {
    "regressor.py": "import shrinking\nclass Means:\n  def fit(self):\n    return shrinking.of(1)",
    "shrinking.py": "BY = 5\ndef of(n):\n  from lazy.inner import late\n  return n / BY",
    "lazy/inner/__init__.py": "",
    "lazy/inner/late.py": "from ..far import LIMIT",
    "lazy/far.py": "LIMIT = 1",
    "unrelated.py": "",
}


def in_a_notebook(source):
    scope = {"__name__": "__main__"}
    exec(source, scope)
    return fingerprint(scope["thing"])


def test_a_notebooks_regressor_is_the_same_in_another_process():
    code = f"{NOTEBOOK}\nfrom svdstack.fingerprints import fingerprint\nprint(fingerprint(thing))"
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
        assert printed.strip() == in_a_notebook("\n\n" + NOTEBOOK.replace("5, 1,", "5, 2,"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("5, 1,", "6, 1,"),
        ("arange(3)", "arange(4)"),
        ("n + SHRINK", "n - SHRINK"),
        ('MEAN = "mean"', 'MEAN = "other"'),
        ("Means()", "Means(0.6)"),
        ("floor = 1", "floor = 2"),
        ("return 20", "return 21"),
        ("return 30", "return 31"),
    ],
)
def test_a_change_to_what_it_uses_shows(old, new):
    assert in_a_notebook(NOTEBOOK) == in_a_notebook(NOTEBOOK)
    assert in_a_notebook(NOTEBOOK.replace(old, new)) != in_a_notebook(NOTEBOOK)


def test_functions_count_with_their_arguments_and_closures():
    def make():
        def scaled(by):
            return lambda x: x * by

        powers = [
            partial(pow, exp=2),
            partial(pow, exp=3),
            lambda x, n=2: x**n,
            lambda x, n=3: x**n,
        ]
        return [scaled(1), scaled(2), partial(scaled(1), 1), partial(scaled(2), 1), *powers]

    first, again = ([fingerprint(function) for function in make()] for _ in range(2))
    assert first == again
    assert len(set(first)) == len(first)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports the project's regressor as a new process would."""
    for name, source in PROJECT.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load():
        for name in ("regressor", "shrinking"):
            sys.modules.pop(name, None)
        return importlib.import_module("regressor").Means()

    yield load
    del sys.modules["regressor"], sys.modules["shrinking"]


@pytest.mark.parametrize("edited", PROJECT)
def test_an_edit_shows_in_any_module_that_is_imported(load, tmp_path, edited):
    before = fingerprint(load())
    (tmp_path / edited).write_text(PROJECT[edited] + "\nMORE = 1")
    assert (fingerprint(load()) == before) == (edited == "unrelated.py")
    assert "lazy" not in sys.modules


def test_fits_of_code_that_was_not_reloaded_are_not_taken_for_the_new_codes(load, tmp_path):
    old = load()
    (tmp_path / "shrinking.py").write_text(PROJECT["shrinking.py"].replace("5", "6"))
    assert fingerprint(old) != fingerprint(load())


def test_a_library_counts_by_its_version(tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (about := site / "some_thing-1.dist-info").mkdir()
    (about / "top_level.txt").write_text("library")
    code = "import library, svdstack.fingerprints as f; print(f.fingerprint(library.Model()))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}

    def installed(version, comment):
        (about / "METADATA").write_text(f"Name: some-thing\nVersion: {version}")
        (site / "library.py").write_text(f"class Model: pass  # {comment}")
        return subprocess.check_output([sys.executable, "-c", code], env=environment)

    assert installed(1, "a") == installed(1, "b") != installed(2, "b")


def test_what_cannot_be_looked_into_is_never_the_same():
    opaque = threading.local()
    assert fingerprint(opaque) != fingerprint(opaque)
