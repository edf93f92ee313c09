"""The last step of every flow: the report, and the model in MLflow."""

from collections.abc import Sequence

from svdstack.flows.context import Context
from svdstack.flows.steps.finishing import step
from svdstack.flows.steps.training import Trained
from svdstack.results.report.page import render
from svdstack.workspace.folders import write_text
from svdstack.workspace.stored import Predictions


@step
def publish(
    context: Context, members: Sequence[Trained] = (), blend: Predictions | None = None
) -> None:
    run, path = context.run, context.run.folder / "report.html"
    if model_file := run.model_file:
        from svdstack.services.mlflow_model import (
            log_model,  # Dask's workers have no use for MLflow.
        )

        context.tracker.submit(lambda client, run_id: log_model(client, run_id, run, model_file))
    with context.finishing("Writing the report"):
        predictions = [member.predictions.out_of_fold for member in members]
        blended = blend.out_of_fold if blend else None
        write_text(path, render(run, context.problem, predictions, blended))
    context.record.report = context.workspace.relative(path)
    context.tracker.log_file(path)
