"""Finding and running the examples on a page of the manual."""

import re
import shlex
import subprocess

_FENCE = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def pages_of(root):
    return [
        root / "README.md",
        *sorted(root.glob("docs/*.md")),
        *sorted(root.glob("[fms]*/README.md")),
    ]


def examples_in(page):
    """The language and the code of each."""
    return _FENCE.findall(page.read_text(encoding="utf-8"))


def run_examples(examples, title, command):
    """In the current folder, and in order. Gives the number of svdstack commands among them."""
    names, ran = {}, 0
    for language, code in examples:
        if language == "python":
            exec(compile(code, title, "exec"), names)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True)
            if program == "svdstack":
                outcome = command(*arguments)
                assert outcome.status == 0, f"{title}: {line}\n{outcome.stderr}"
                ran += 1
            elif program not in ("make", "source"):  # These set up what the tests run in.
                subprocess.run(line, shell=True, check=True)
    return ran
