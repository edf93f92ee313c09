"""MLflow's pages for a workspace, served from this very process so that none can outlive it."""

import json
import logging
import socket
import warnings
from collections.abc import Callable

from svdstack.errors import InputError
from svdstack.services.environment import HOST
from svdstack.services.mlflow_internals import flask_app
from svdstack.workspace.folders import Workspace
from svdstack.workspace.records import all_runs

USUAL_PORT = 5000
_VIEW = "svdstack"
# Or else MLflow opens the panel of its assistant, which is not served, and its menus for GenAI.
_LANDING = """<!doctype html><script>
localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
localStorage.setItem("mlflow.workflowType_v1", '"machine_learning"');
location.replace({page});
</script>"""


def serve(workspace: Workspace, port: int | None, announce: Callable[[str], None]) -> None:
    """Announce the address of the runs table, and serve it until interrupted.

    If MLFLOW_TRACKING_URI is a server, that has the runs, and its address is all there is to give.
    """
    from svdstack.services.mlflow_store import artifact_uri, users_uri

    if not users_uri() and not workspace.mlflow_database.exists():
        raise InputError(f"There are no runs in {workspace.root} yet.")
    if users_uri().startswith(("http://", "https://")):
        uri, page = _runs_page(workspace)
        announce(uri.rstrip("/") + page)
        return
    with _listen(port) as listener:
        from werkzeug.serving import make_server

        uri, page = _runs_page(workspace)
        app = flask_app(uri, artifact_uri(workspace))
        app.add_url_rule("/runs", "svdstack_runs", lambda: _LANDING.format(page=json.dumps(page)))
        warnings.filterwarnings("ignore", module="mlflow")
        for name in ("werkzeug", "mlflow.server.handlers"):  # The pages show what goes wrong.
            logging.getLogger(name).setLevel(logging.CRITICAL)
        server = make_server(HOST, 0, app, threaded=True, fd=listener.fileno())
        announce(f"http://{HOST}:{listener.getsockname()[1]}/runs")
        server.serve_forever()
    raise KeyboardInterrupt  # The only way out of serve_forever, which swallows it.


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server((HOST, port or USUAL_PORT))
    except OSError as error:
        if port:
            raise InputError(f"--port {port} cannot be used: {error.strerror}.") from None
        return socket.create_server((HOST, 0))


def _columns(workspace: Workspace) -> list[str]:
    metrics = dict.fromkeys(run.record.metric.slug for run in reversed(all_runs(workspace)))
    scores = [f"{rows}_{metric}" for metric in metrics or ["rmse"] for rows in ("cv", "test")]
    return [
        *(f"metrics.`{name}`" for name in (*scores, "public_score", "weight")),
        *(f"params.`{name}`" for name in ("validation", "preset", "seed")),
    ]


def _runs_page(workspace: Workspace) -> tuple[str, str]:
    """The store's address, and the runs table in a saved view.

    MLflow's own view shows no scores, and is full of trials.
    """
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    from svdstack.services.mlflow_store import experiment_name, tracking_uri
    from svdstack.services.tracking import KIND

    view = {"searchFilter": f"tags.`{KIND}` != 'trial'", "selectedColumns": _columns(workspace)}
    try:
        client = MlflowClient(uri := tracking_uri(workspace))
        if (experiment := client.get_experiment_by_name(experiment_name())) is None:
            raise InputError(
                f"MLflow has no experiment {experiment_name()} yet. "
                "MLFLOW_EXPERIMENT_NAME chooses another."
            )
        number = experiment.experiment_id
        client.set_experiment_tag(number, f"mlflow.sharedViewState.{_VIEW}", json.dumps(view))
    except MlflowException as error:
        raise InputError(f"MLflow cannot read the runs: {error}") from None
    query = f"workflowType=machine_learning&viewStateShareKey={_VIEW}"
    return uri, f"/#/experiments/{number}/runs?{query}"
