"""What must be alike on the driver and on Dask's workers for them to train the same models."""

import hashlib
from importlib.metadata import version
from pathlib import Path

_LIBRARIES = ("numba", "numpy", "scikit-learn", "scipy")


def _source_digest() -> str:
    """Many commits share a version number. Line endings depend on the system that checked out."""
    package = Path(__file__).parents[1]
    names = sorted(path.relative_to(package).as_posix() for path in package.rglob("*.py"))
    sources = b"".join((package / name).read_bytes().replace(b"\r\n", b"\n") for name in names)
    return hashlib.sha256(sources).hexdigest()[:8]


INSTALLED = {
    "svdstack": f"{version('svdstack')} (source {_source_digest()})",
    **{name: ".".join(version(name).split(".")[:2]) for name in _LIBRARIES},
}
"""As of this import, so that a worker that has not restarted since an upgrade is found out."""


def difference(wanted: dict[str, str], found: dict[str, str]) -> str | None:
    for name, needed in wanted.items():
        if found.get(name) != needed:
            return f"needs {name} {needed}, and has {found.get(name, 'none, or an older one')}"
    return None
