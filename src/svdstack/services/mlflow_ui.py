"""MLflow's pages for a workspace, served from this very process so that none can outlive it."""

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
from svdstack.services.mlflow_tracking import KIND
from svdstack.storage.records import all_runs
from svdstack.storage.workspace import Workspace

USUAL_PORT = 5000
_VIEW = "svdstack"
STORE_VARIABLE = "_MLFLOW_SERVER_FILE_STORE"
ARTIFACTS_VARIABLE = "_MLFLOW_SERVER_ARTIFACT_ROOT"
# The first two lines close the panel of MLflow's assistant, which is not served, and its menus
# for GenAI. A shared view is forgotten on reload, so ours is made the browser's own.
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
    If MLFLOW_TRACKING_URI is a server, that has the runs, and its address is all there is to give.
    """
    from svdstack.services.mlflow_store import artifact_uri

    if not users_mlflow() and not workspace.mlflow_database.exists():
        raise InputError(f"There are no runs in {workspace.root} yet.")
    if users_mlflow().startswith(("http://", "https://")):
        uri, number = _share_view(workspace)
        url = f"{without_secrets(uri).rstrip('/')}{_table(number)}&viewStateShareKey={_VIEW}"
        announce(url, url)
        return
    with _listen(port) as listener:
        from werkzeug.serving import make_server

        uri, number = _share_view(workspace)
        app = flask_app(uri, artifact_uri(workspace))
        app.add_url_rule(
            "/runs", "runs", lambda: landing_page(number, _view(workspace), _table(number))
        )
        warnings.filterwarnings("ignore", module="mlflow")
        for name in ("werkzeug", "mlflow.server.handlers"):  # The pages show what goes wrong.
            logging.getLogger(name).setLevel(logging.CRITICAL)
        token, port = secrets.token_urlsafe(), listener.getsockname()[1]
        guarded = _requiring(token, f"svdstack-{port}", app)
        server = make_server(HOST, 0, guarded, threaded=True, fd=listener.fileno())
        url = f"http://{HOST}:{port}/runs?token={token}"
        with _redirect_to(url, workspace) as page:
            announce(url, page.as_uri())
            server.serve_forever()
    raise KeyboardInterrupt  # The only way out of serve_forever, which swallows it.


def _requiring(token: str, cookie: str, app: Any) -> Any:
    """Every account on this machine can reach the port. A browser keeps the token as a cookie."""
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
    """A page that only this account can read. A sandboxed browser cannot read one in /tmp."""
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


def _table(experiment: str) -> str:
    return f"/#/experiments/{experiment}/runs?workflowType=machine_learning"


def _view(workspace: Workspace) -> dict[str, object]:
    """MLflow's own view of the table shows no scores, and is full of trials."""
    metrics = dict.fromkeys(run.record.metric.slug for run in reversed(all_runs(workspace)))
    scores = [f"{rows}_{metric}" for metric in metrics or ["rmse"] for rows in ("cv", "test")]
    columns = [
        *(f"metrics.`{name}`" for name in (*scores, "public_score", "weight")),
        *(f"params.`{name}`" for name in ("validation", "preset", "seed")),
    ]
    return {"searchFilter": f"tags.`{KIND}` != 'trial'", "selectedColumns": columns}


def _share_view(workspace: Workspace) -> tuple[str, str]:
    """Keep the view with the experiment. Gives the store's address and the experiment's id."""
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    from svdstack.services.mlflow_store import experiment_name, find_experiment, tracking_uri

    view = json.dumps(_view(workspace))
    try:
        client = MlflowClient(uri := tracking_uri(workspace))
        if (experiment := find_experiment(client)) is None:
            raise InputError(
                f"MLflow has no experiment {experiment_name()} yet. "
                "MLFLOW_EXPERIMENT_NAME chooses another."
            )
        number = experiment.experiment_id
        client.set_experiment_tag(number, f"mlflow.sharedViewState.{_VIEW}", view)
    except MlflowException as error:
        raise InputError(f"MLflow cannot read the runs: {error}") from None
    return uri, number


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
