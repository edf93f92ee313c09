"""The manual's examples run, its links lead somewhere, and it installs from the source."""

import re
import shutil
from pathlib import Path

import pytest

from examples import examples_in, pages_of, run_examples

ROOT = Path(__file__).parents[1]
PAGES = pages_of(ROOT)
CHANGELOG = ROOT / "CHANGELOG.md"
# A requirement with no `@ address` after it, or the bare name among an installer's arguments.
BY_NAME = re.compile(
    r"svdstack(\[[\w,]+\](?! @)|[=<>~]=)"
    r"|\b(pipx? install|uv add|uvx|uv tool install)\b[^`#\n]*[ '\"]svdstack(?![\w.\[-]| @)"
)


def test_every_example_runs(command, files, workspace, monkeypatch):
    """In one folder, after a quick demo. The "organiser's files" are a small synthetic set."""
    monkeypatch.chdir(workspace)
    for path in (files.train, files.test, files.sample_submission):
        shutil.copy(path, workspace)
    assert command("demo", "--preset", "fast").status == 0

    ran = sum(run_examples(examples_in(page), page.name, command) for page in PAGES)
    assert ran > 15


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    ("text", "is_by_name"),
    [
        ("pip install 'svdstack[dask]'", True),
        ("%pip install --no-index --find-links wheels svdstack  # offline", True),
        ("svdstack=={version}", True),
        ('pip install "svdstack[dask] @ git+URL"', False),
        ("pip install wheels/svdstack-*.whl", False),
        ("`pip install .` in svdstack's checkout", False),
    ],
)
def test_an_install_by_name_is_recognised(text, is_by_name):
    assert bool(BY_NAME.search(text)) == is_by_name


def test_nothing_installs_svdstack_by_name():
    """It is not on PyPI, where anybody could put another package under its name."""
    code = [path for top in ("src", "flows", "benchmarks") for path in (ROOT / top).rglob("*.*")]
    texts = [path for path in code if path.suffix in (".py", ".ipynb", ".html")]
    found = {
        path.name: match[0]
        for path in (*PAGES, CHANGELOG, ROOT / "Makefile", *texts)
        if (match := BY_NAME.search(path.read_text("utf-8")))
    }
    assert found == {}
