"""The commits that were released, and their files, which come from git."""

import io
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

RELEASES = ["dee946d", "09c3819"]
ROOT = Path(__file__).parents[1]


def source_of(release, config):
    """In pytest's cache, where the release then keeps its compiled kernels."""
    cache = config.cache.mkdir("releases")
    if not (source := cache / release).exists():
        git = ["git", "-C", ROOT, "archive", release, "src", "flows", "docs", "README.md"]
        packed = shutil.which("git") and subprocess.run(git, capture_output=True)
        if not packed or packed.returncode:
            pytest.skip(f"This copy lacks the history back to the release {release}.")
        with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as tar:
            tar.extractall(unpacked := Path(tempfile.mkdtemp(dir=cache)), filter="data")
        try:
            unpacked.rename(source)
        except OSError:  # Another of pytest's workers was first.
            shutil.rmtree(unpacked)
    return source
