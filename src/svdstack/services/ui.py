"""MLflow's pages for a workspace, served from this very process so that none can outlive it."""

import json
import logging
import os
import socket
import warnings
from collections.abc import Callable

from svdstack.errors import InputError
from svdstack.services.server import HOST, go_offline
from svdstack.workspace.folders import Workspace
from svdstack.workspace.records import all_runs

USUAL_PORT = 5000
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
    theirs = os.environ.get("MLFLOW_TRACKING_URI", "")
    if not theirs and not (workspace.mlruns / "mlflow.db").exists():
        raise InputError(f"There are no runs in {workspace.root} yet.")
    go_offline()
    if theirs.startswith(("http://", "https://")):
        announce(theirs.rstrip("/") + _runs_page(theirs, workspace))
        return
    with _listen(port) as listener:
        from svdstack.services.tracking import tracking_uri

        uri = tracking_uri(workspace)
        page = _runs_page(uri, workspace)
        # How `mlflow server` configures its workers. It also switches on the checks of Host
        # and Origin, which keep other sites' pages out.
        os.environ["_MLFLOW_SERVER_FILE_STORE"] = uri
        os.environ["_MLFLOW_SERVER_ARTIFACT_ROOT"] = (workspace.mlruns / "artifacts").as_uri()
        os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
        # Only the Flask app: the ASGI one around it adds a gateway to language models and an
        # assistant that runs commands, and contacts Docker when it starts.
        from mlflow.server import app
        from werkzeug.serving import make_server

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
        *(f"params.`{name}`" for name in ("preset", "seed")),
    ]


def _runs_page(uri: str, workspace: Workspace) -> str:
    """The runs table in a saved view: MLflow's own shows no scores, and is full of trials."""
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    from svdstack.services.tracking import EXPERIMENT, KIND

    view = {"searchFilter": f"tags.`{KIND}` != 'trial'", "selectedColumns": _columns(workspace)}
    try:
        client = MlflowClient(uri)
        if (experiment := client.get_experiment_by_name(EXPERIMENT)) is None:
            raise InputError("MLflow has no runs of svdstack yet.")
        number = experiment.experiment_id
        client.set_experiment_tag(number, f"mlflow.sharedViewState.{EXPERIMENT}", json.dumps(view))
    except MlflowException as error:
        raise InputError(f"MLflow cannot read the runs: {error}") from None
    query = f"workflowType=machine_learning&viewStateShareKey={EXPERIMENT}"
    return f"/#/experiments/{number}/runs?{query}"
