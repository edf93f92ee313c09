"""How an MLflow model says where to get the svdstack that it needs."""

import base64
import hashlib
import json
import zipfile
from importlib.metadata import distribution
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_WHEEL = "Wheel-Version: 1.0\nGenerator: svdstack\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def own_requirement(model_folder: Path, portable: bool) -> str:
    """Where this svdstack came from: by name alone, pip could fetch somebody else's package.

    No other machine has this one's folders, so a `portable` model gets a wheel in place of a path.
    """
    installed = distribution("svdstack")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if portable and origin.get("url", "").startswith("file:"):
        return _write_wheel(model_folder / "wheels").relative_to(model_folder).as_posix()
    if vcs := origin.get("vcs_info"):
        return f"svdstack @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    return f"svdstack @ {origin['url']}" if origin else f"svdstack=={installed.version}"


def _write_wheel(folder: Path) -> Path:
    """Of the installed files, since building one needs the source tree and a package index."""
    installed = distribution("svdstack")
    stem = f"svdstack-{installed.version}"
    files = {
        path.relative_to(_PACKAGE.parent).as_posix(): path.read_bytes()
        for path in sorted(_PACKAGE.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    files[f"{stem}.dist-info/METADATA"] = (installed.read_text("METADATA") or "").encode()
    files[f"{stem}.dist-info/WHEEL"] = _WHEEL.encode()
    record = f"{stem}.dist-info/RECORD"
    lines = [f"{name},sha256={_hash(content)},{len(content)}\n" for name, content in files.items()]
    files[record] = "".join([*lines, f"{record},,\n"]).encode()
    folder.mkdir()
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for name, content in files.items():
            wheel.writestr(name, content, zipfile.ZIP_DEFLATED)
    return path


def _hash(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
