"""MLflow's pages for a workspace, served from this very process so that none can outlive it."""

import json
import logging
import socket
import warnings
from collections.abc import Callable

from svdstack.errors import InputError
from svdstack.services.environment import HOST, users_mlflow
from svdstack.services.mirror import KIND
from svdstack.services.mlflow_internals import flask_app, landing_page
from svdstack.workspace.folders import Workspace
from svdstack.workspace.records import all_runs

USUAL_PORT = 5000
_VIEW = "svdstack"


def serve(workspace: Workspace, port: int | None, announce: Callable[[str], None]) -> None:
    """Announce the address of the runs table, and serve it until interrupted.

    If MLFLOW_TRACKING_URI is a server, that has the runs, and its address is all there is to give.
    """
    from svdstack.services.mlflow_store import artifact_uri

    if not users_mlflow() and not workspace.mlflow_database.exists():
        raise InputError(f"There are no runs in {workspace.root} yet.")
    if users_mlflow().startswith(("http://", "https://")):
        uri, number = _share_view(workspace)
        announce(f"{uri.rstrip('/')}{_table(number)}&viewStateShareKey={_VIEW}")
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

    from svdstack.services.mlflow_store import experiment_name, tracking_uri

    view = json.dumps(_view(workspace))
    try:
        client = MlflowClient(uri := tracking_uri(workspace))
        if (experiment := client.get_experiment_by_name(experiment_name())) is None:
            raise InputError(
                f"MLflow has no experiment {experiment_name()} yet. "
                "MLFLOW_EXPERIMENT_NAME chooses another."
            )
        number = experiment.experiment_id
        client.set_experiment_tag(number, f"mlflow.sharedViewState.{_VIEW}", view)
    except MlflowException as error:
        raise InputError(f"MLflow cannot read the runs: {error}") from None
    return uri, number
