"""The manual's examples run, and its links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest

from examples import examples_in, pages_of, run_examples

ROOT = Path(__file__).parents[1]
PAGES = pages_of(ROOT)


def test_every_example_runs(command, files, workspace, monkeypatch):
    """In one folder, after a quick demo. The "organiser's files" are a small synthetic set."""
    monkeypatch.chdir(workspace)
    for path in (files.train, files.test, files.sample_submission):
        shutil.copy(path, workspace)
    assert command("demo", "--preset", "fast").status == 0

    ran = sum(run_examples(examples_in(page), page.name, command) for page in PAGES)
    assert ran > 15


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
