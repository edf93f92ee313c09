"""Logging a run's model file as an MLflow model, from code and with a signature."""

import json
import platform
import shutil
import tempfile
from collections.abc import Sequence
from importlib.metadata import distribution, version
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mlflow import MlflowClient, pyfunc
from mlflow.entities import LoggedModelOutput
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType

from svdstack.services.environment import users_mlflow
from svdstack.workspace.folders import Workspace

NAME = "model"
_ENTRY = Path(__file__).with_name("mlflow_entry.py")
_BLEND = "blend.svdstack"


def log_model(
    workspace: Workspace,
    model_file: Path,
    signature: ModelSignature,
    client: MlflowClient,
    run_id: str,
) -> str | None:
    """Afterwards `runs:/<run_id>/model` loads it. Gives its folder, if the workspace has that."""
    experiment = client.get_run(run_id).info.experiment_id
    logged = client.create_logged_model(experiment, NAME, source_run_id=run_id)
    model = Model(run_id=run_id, model_id=logged.model_id, signature=signature)
    # A file that the user named with --save may be rewritten in place, so it is not linked.
    ours = model_file.parent == workspace.models
    folder = Path(url2pathname(urlsplit(logged.artifact_location).path))
    if not users_mlflow() and folder.is_relative_to(workspace.mlruns):
        _write(model, folder, model_file, link=ours)
        kept = workspace.relative(folder)
    else:
        kept = None
        with tempfile.TemporaryDirectory() as scratch:
            _write(model, Path(scratch), model_file, link=True)
            client.log_model_artifacts(logged.model_id, scratch)
    client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step=0)])
    client.finalize_logged_model(logged.model_id, "READY")
    return kept


def pair_signature(context: Sequence[str]) -> ModelSignature:
    """Ids are text, so that 007 is not read as 7. Context is read as a DataFrame's would be."""
    ids = ColSpec("string", "user"), ColSpec("string", "item")
    time = ColSpec("double", "time", required=False)
    further = [ColSpec(AnyType(), name, required=False) for name in context]  # type: ignore[no-untyped-call]
    return ModelSignature(Schema([*ids, time, *further]), Schema([ColSpec("double")]))


def list_signature(length: int) -> ModelSignature:
    """Users in, and a row out for each item of their lists."""
    user, item, score = (
        ColSpec("string", "user"),
        ColSpec("string", "item"),
        ColSpec("double", "score"),
    )
    n = ParamSchema([ParamSpec("n", "long", length)])
    return ModelSignature(Schema([user]), Schema([user, item, score]), n)


def _write(model: Model, folder: Path, model_file: Path, link: bool) -> None:
    """What `pyfunc.save_model` writes, without its copy and its scan of the installed packages."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (link and _linked(model_file, folder / _BLEND)):
        shutil.copyfile(model_file, folder / _BLEND)
    shutil.copyfile(_ENTRY, folder / _ENTRY.name)
    requirements = f"mlflow=={version('mlflow')}\n{_own_requirement()}\n"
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


def _own_requirement() -> str:
    """Where this svdstack came from: by name alone, pip could fetch somebody else's package."""
    installed = distribution("svdstack")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        return f"svdstack @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    return f"svdstack @ {origin['url']}" if origin else f"svdstack=={installed.version}"
