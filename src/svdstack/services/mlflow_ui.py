"""MLflow's pages for a workspace, served by this process so that no server can outlive it."""

import json
import logging
import os
import secrets
import socket
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from svdstack.atomic import PARTIAL_SUFFIX
from svdstack.errors import InputError
from svdstack.services.environment import HOST, users_mlflow, without_secrets
from svdstack.services.mlflow_tracking import KIND_TAG
from svdstack.storage.records import all_runs
from svdstack.storage.workspace import Workspace

USUAL_PORT = 5000
_VIEW = "svdstack"
# Private to MLflow: tests/services/test_internals.py fails if they change.
STORE_VARIABLE = "_MLFLOW_SERVER_FILE_STORE"
ARTIFACTS_VARIABLE = "_MLFLOW_SERVER_ARTIFACT_ROOT"
# These localStorage keys are private to MLflow. The first two close its assistant, which is not
# served, and its GenAI menus. The last stores our view, since a shared one is lost on reload.
_LANDING = """<!doctype html><script>
localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
localStorage.setItem("mlflow.workflowType_v1", '"machine_learning"');
const [key, ours, page] = %s;
const theirs = JSON.parse(localStorage.getItem(key) || "{}");
const selectedColumns = [...new Set([...ours.selectedColumns, ...theirs.selectedColumns || []])];
localStorage.setItem(key, JSON.stringify({...theirs, ...ours, selectedColumns}));
location.replace(page);
</script>"""


def serve(workspace: Workspace, port: int | None, announce: Callable[[str, str], None]) -> None:
    """Announce the address of the runs table, and serve it until interrupted.

    `announce` gets the address to show, and one that is safe on a browser's command line.
    If MLFLOW_TRACKING_URI is a server, only announce the address of its table.
    """
    from svdstack.services.mlflow_store import artifact_uri

    if not users_mlflow() and not workspace.mlflow_database.exists():
        raise InputError(f"There are no runs in {workspace.root} yet.")
    if users_mlflow().startswith(("http://", "https://")):
        uri, experiment_id = _share_view(workspace)
        server_address = without_secrets(uri).rstrip("/")
        url = f"{server_address}{_table_address(experiment_id)}&viewStateShareKey={_VIEW}"
        announce(url, url)
        return
    with _listen(port) as listener:
        from werkzeug.serving import make_server

        uri, experiment_id = _share_view(workspace)
        app = flask_app(uri, artifact_uri(workspace))
        app.add_url_rule(
            "/runs",
            "runs",
            lambda: landing_page(
                experiment_id, _table_view(workspace), _table_address(experiment_id)
            ),
        )
        warnings.filterwarnings("ignore", module="mlflow")
        for name in ("werkzeug", "mlflow.server.handlers"):  # The pages show what goes wrong.
            logging.getLogger(name).setLevel(logging.CRITICAL)
        token, port = secrets.token_urlsafe(), listener.getsockname()[1]
        guarded = _requiring_token(token, f"svdstack-{port}", app)
        server = make_server(HOST, 0, guarded, threaded=True, fd=listener.fileno())
        url = f"http://{HOST}:{port}/runs?token={token}"
        with _redirect_to(url, workspace) as page:
            announce(url, page.as_uri())
            server.serve_forever()
    raise KeyboardInterrupt  # serve_forever returns only on Ctrl-C, which it swallows.


def _requiring_token(token: str, cookie: str, app: Any) -> Any:
    """Demand the token, since every local account can reach the port. A cookie then keeps it."""
    from werkzeug.wrappers import Request, Response

    @Request.application
    def guarded(request: Request) -> Response:
        shown = request.args.get("token") or request.cookies.get(cookie, "")
        if not secrets.compare_digest(shown.encode(), token.encode()):
            return Response("Open the whole address that `svdstack ui` printed.", 401)
        response = Response.from_app(app, request.environ)
        if "token" in request.args:
            response.set_cookie(cookie, token, httponly=True, samesite="Lax")
        return response

    return guarded


@contextmanager
def _redirect_to(url: str, workspace: Workspace) -> Iterator[Path]:
    """A private page that redirects to `url`. It avoids /tmp, which sandboxed browsers lack."""
    folder = workspace.mlruns if os.access(workspace.mlruns, os.W_OK) else None
    handle, name = tempfile.mkstemp(f"{PARTIAL_SUFFIX}.html", "ui-", folder)
    try:
        with os.fdopen(handle, "w") as page:
            page.write(f'<!doctype html><meta http-equiv="refresh" content="0;url={url}">')
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server((HOST, port or USUAL_PORT))
    except OSError as error:
        if port:
            raise InputError(f"--port {port} cannot be used: {error.strerror}.") from None
        return socket.create_server((HOST, 0))


def _table_address(experiment: str) -> str:
    return f"/#/experiments/{experiment}/runs?workflowType=machine_learning"


def _table_view(workspace: Workspace) -> dict[str, object]:
    """A view of the runs table that shows the scores and hides the trials."""
    metrics = dict.fromkeys(run.record.metric.slug for run in reversed(all_runs(workspace)))
    scores = [f"{rows}_{metric}" for metric in metrics or ["rmse"] for rows in ("cv", "test")]
    columns = [
        *(f"metrics.`{name}`" for name in (*scores, "public_score", "weight")),
        *(f"params.`{name}`" for name in ("validation", "preset", "seed")),
    ]
    return {"searchFilter": f"tags.`{KIND_TAG}` != 'trial'", "selectedColumns": columns}


def _share_view(workspace: Workspace) -> tuple[str, str]:
    """Store the view with the experiment. Return the store's address and the experiment's id."""
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    from svdstack.services.mlflow_store import experiment_name, find_experiment, tracking_uri

    view = json.dumps(_table_view(workspace))
    try:
        client = MlflowClient(uri := tracking_uri(workspace))
        if (experiment := find_experiment(client)) is None:
            raise InputError(
                f"MLflow has no experiment {experiment_name()} yet. "
                "MLFLOW_EXPERIMENT_NAME chooses another."
            )
        experiment_id = experiment.experiment_id
        client.set_experiment_tag(experiment_id, f"mlflow.sharedViewState.{_VIEW}", view)
    except MlflowException as error:
        raise InputError(f"MLflow cannot read the runs: {error}") from None
    return uri, experiment_id


def flask_app(uri: str, artifacts: str) -> Any:
    """MLflow's pages and their API, for the rest of this process's life."""
    # How `mlflow server` configures its workers. It also switches on the checks of Host
    # and Origin, which keep other sites' pages out.
    os.environ[STORE_VARIABLE] = uri
    os.environ[ARTIFACTS_VARIABLE] = artifacts
    os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    # Only the Flask app: the ASGI one around it adds a gateway to language models and an
    # assistant that runs commands, and contacts Docker when it starts.
    from mlflow.server import app

    return app


def landing_page(experiment: str, view: dict[str, object], address: str) -> str:
    """A page that gives the browser this view of the table of runs, and goes on to `address`."""
    key = f'MLflowLocalStorage-1.1-ExperimentPage-["{experiment}"]-ReactComponentState'
    return _LANDING % json.dumps([key, view, address]).replace("<", r"\u003c")
