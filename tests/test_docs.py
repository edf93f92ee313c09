"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("[fms]*/README.md")),
]
FENCE = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def test_every_example_runs(command, files, workspace, monkeypatch):
    """In one folder, after a quick demo. The "organiser's files" are a small synthetic set."""
    monkeypatch.chdir(workspace)
    for path in (files.train, files.test, files.sample_submission):
        shutil.copy(path, workspace)
    assert command("demo", "--preset", "fast").status == 0

    ran = 0
    for page in PAGES:
        names = {}
        for language, code in FENCE.findall(page.read_text(encoding="utf-8")):
            if language == "python":
                exec(compile(code, page.name, "exec"), names)
                continue
            for line in code.replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                if program == "svdstack":
                    outcome = command(*arguments)
                    assert outcome.status == 0, f"{page.name}: {line}\n{outcome.stderr}"
                    ran += 1
                elif program not in ("make", "source"):  # These set up what this test runs in.
                    subprocess.run(line, shell=True, check=True)
    assert ran > 15


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
