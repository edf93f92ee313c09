"""Logging a run's model file as an MLflow model, from code and with a signature."""

import base64
import hashlib
import json
import platform
import shutil
import tempfile
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import distribution, version
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mlflow import MlflowClient, pyfunc
from mlflow.entities import LoggedModelOutput
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType

from svdstack.services.environment import mlflow_is_elsewhere
from svdstack.storage.workspace import Workspace

_PACKAGE = Path(__file__).parents[1]
_WHEEL = "Wheel-Version: 1.0\nGenerator: svdstack\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


NAME = "model"
_ENTRY = Path(__file__).with_name("mlflow_entry.py")
_BLEND = "blend.svdstack"


def log_model(
    workspace: Workspace,
    model_file: Path,
    signature: ModelSignature,
    libraries: list[str],
    client: MlflowClient,
    run_id: str,
) -> str | None:
    """Log the model as `runs:/<run_id>/model`. Return its folder, if that is in the workspace."""
    experiment = client.get_run(run_id).info.experiment_id
    logged = client.create_logged_model(experiment, NAME, source_run_id=run_id)
    model = Model(run_id=run_id, model_id=logged.model_id, signature=signature)
    # A file that the user named with --save may be rewritten in place, so it is not linked.
    ours = model_file.parent == workspace.models
    folder = Path(url2pathname(urlsplit(logged.artifact_location).path))
    in_place = folder.is_relative_to(workspace.mlruns) and not mlflow_is_elsewhere(
        workspace.mlflow_database
    )
    try:
        if in_place:
            _write(model, folder, model_file, libraries, link=ours, portable=False)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                _write(model, Path(scratch), model_file, libraries, link=True, portable=True)
                client.log_model_artifacts(logged.model_id, scratch)
        client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step=0)])
    except Exception:
        with suppress(Exception):  # The first error is the one to report.
            client.finalize_logged_model(logged.model_id, "FAILED")
        raise
    client.finalize_logged_model(logged.model_id, "READY")
    return workspace.relative(folder) if in_place else None


def signature_of(columns: Iterable[tuple[str, bool, bool]], length: int | None) -> ModelSignature:
    """Each column is a name, whether it is required, and whether it can only be text.

    The other columns take any type, since MLflow would otherwise refuse either numbers or dates
    as times, and either numbers or text as ids. A model of lists returns a row for each item.
    """
    anything = AnyType()  # type: ignore[no-untyped-call]
    inputs = Schema(
        [ColSpec("string" if text else anything, name, needed) for name, needed, text in columns]
    )
    if not length:
        return ModelSignature(inputs, Schema([ColSpec("double")]))
    rows = Schema(
        [ColSpec("string", "user"), ColSpec("string", "item"), ColSpec("double", "score")]
    )
    params = [ParamSpec("n", "long", length), ParamSpec("history", "boolean", False)]
    return ModelSignature(inputs, rows, ParamSchema(params))


def libraries_for(*, encodes_text: bool) -> list[str]:
    """A model's requirements besides svdstack, at the versions that made it."""
    names = ["mlflow", *["sentence-transformers"] * encodes_text]
    return [f"{name}=={version(name)}" for name in names]


def _write(
    model: Model, folder: Path, model_file: Path, libraries: list[str], link: bool, portable: bool
) -> None:
    """Write what `pyfunc.save_model` would, without its slow scan of packages and its copy."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (link and _linked(model_file, folder / _BLEND)):
        shutil.copyfile(model_file, folder / _BLEND)
    shutil.copyfile(_ENTRY, folder / _ENTRY.name)
    requirements = "\n".join([*libraries, own_requirement(folder, portable), ""])
    (folder / "requirements.txt").write_text(requirements, "utf-8")
    environment = {"python": platform.python_version(), "dependencies": ["-r requirements.txt"]}
    (folder / "python_env.yaml").write_text(json.dumps(environment), "utf-8")  # JSON is YAML.
    pyfunc.add_to_model(
        model,
        loader_module="mlflow.pyfunc.loaders.code_model",
        python_env="python_env.yaml",
        model_code_path=_ENTRY.name,
        artifacts={"blend": {"path": _BLEND}},
    )
    model.model_size_bytes = model_file.stat().st_size
    model.save(folder / "MLmodel")


def _linked(source: Path, target: Path) -> bool:
    try:
        target.hardlink_to(source)
    except OSError:  # another file system, or one without hard links
        return False
    return True


def own_requirement(model_folder: Path, portable: bool) -> str:
    """The requirement for this svdstack, by origin: by name, pip could fetch another package.

    A local path means nothing on another machine, so a `portable` model gets a wheel instead. So
    does every model if the origin is unknown, as after an install from a folder of wheels.
    """
    installed = distribution("svdstack")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if not origin or (portable and origin["url"].startswith("file:")):
        return _write_wheel(model_folder / "wheels").relative_to(model_folder).as_posix()
    if vcs := origin.get("vcs_info"):
        return f"svdstack @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    return f"svdstack @ {origin['url']}"


def _write_wheel(folder: Path) -> Path:
    """Zip the installed files as a wheel. A real build needs the source and a package index."""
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
