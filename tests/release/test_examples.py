"""The examples in each release's manual still run."""

import shutil
from pathlib import Path

import pytest

from examples import examples_in, pages_of, run_examples
from releases import RELEASES, ROOT, source_of
from svdstack.flows.demo import demo

UPGRADE_STEPS = {
    # A model that reads times needs them.
    r"user,item\nann,190\n": r"user,item,timestamp\nann,190,1700000000\n",
    '"item": ["43", "190"]}': '"item": ["43", "190"], "timestamp": 1_700_000_000}',
}
"""What CHANGELOG.md tells the users of an older example to change: its text, and the new text."""


@pytest.fixture(scope="module")
def after_the_demo(new_workspace, files):
    folder = new_workspace()
    for path in (files.train, files.test, files.sample_submission):
        shutil.copy(path, folder)
    demo(preset="fast", workspace=folder)
    return folder


def upgraded(code):
    for old, new in UPGRADE_STEPS.items():
        code = code.replace(old, new)
    return code


@pytest.mark.usefixtures("small_presets")
@pytest.mark.parametrize("release", RELEASES)
def test_its_documented_examples_run(release, request, command, tmp_path, monkeypatch):
    """A page is left out if a later manual has all its examples, since they are run from there."""
    source = source_of(release, request.config)
    later = [source_of(one, request.config) for one in RELEASES[RELEASES.index(release) + 1 :]]
    pages = [page for root in (*later, ROOT) for page in pages_of(root)]
    run_elsewhere = {example for page in pages for example in examples_in(page)}
    assert sum(len(examples_in(page)) for page in pages_of(source)) > 10
    for page in pages_of(source):
        name, examples = page.relative_to(source), examples_in(page)
        if {*examples} <= run_elsewhere:
            continue
        if Path.cwd() != (folder := tmp_path / "workspace"):
            monkeypatch.chdir(shutil.copytree(request.getfixturevalue("after_the_demo"), folder))
        run_examples([(kind, upgraded(code)) for kind, code in examples], str(name), command)
