"""What surrounds a flow: checks, the workspace's lock, Prefect's API, MLflow and the record.

The heavy imports are inside the functions, where they overlap with the server's start.
"""

from __future__ import annotations

import platform
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from svdstack.jobs.progress import Progress
from svdstack.services import server
from svdstack.settings.settings import Settings
from svdstack.settings.toml_file import to_toml
from svdstack.workspace.folders import Workspace, write_text
from svdstack.workspace.naming import free_name
from svdstack.workspace.records import Kind, Run, RunRecord

if TYPE_CHECKING:
    from svdstack.flows.steps.preparing import Plan
    from svdstack.jobs.dispatch import Capacity
    from svdstack.services.tracking import Tracker

_LIBRARIES = ("svdstack", "numba", "numpy", "scikit-learn", "optuna", "prefect", "mlflow")


def launch(
    kind: Kind, settings: Settings, progress: Progress, prepare: Callable[[Workspace], Plan]
) -> Run:
    """Run the flow of this kind on what `prepare` reads. All input is refused by then."""
    workspace = Workspace.at(settings.workspace)
    settings.check_files()
    with workspace.locked(progress.warn), server.booting(workspace.mlruns / "prefect") as api:
        started = datetime.now(UTC)
        progress.stage("Reading")
        plan = prepare(workspace)
        record = RunRecord(
            name=free_name(workspace, settings.name, settings.preset if kind == "run" else kind),
            kind=kind,
            started=started,
            settings=_as_used(kind, settings, plan),
            versions={"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES},
            digests=dict(plan.problem.digests),
            notes=plan.notes,
            cold_rows=plan.problem.competition.cold_rows,
        )
        if settings.name and record.name != settings.name:
            record.notes.append(f"The name {settings.name} is taken, so this is {record.name}.")
        for note in record.notes:
            progress.note(note)
        record.timings.reading = time.time() - started.timestamp()
        progress.stage("Starting Prefect and MLflow")
        run = Run(workspace, record)
        _run_flow(settings, run, plan, progress, api)
    return run


def _as_used(kind: Kind, settings: Settings, plan: Plan) -> dict[str, Any]:
    """With what the preset decided spelt out, so that runs compare by what they did."""
    used = settings.described()
    if kind in ("run", "tune"):
        return used | {"folds": plan.problem.n_folds, "trials": settings.n_trials}
    del used["preset"]
    return used | plan.data_settings


def _run_flow(
    settings: Settings, run: Run, plan: Plan, progress: Progress, api: server.LocalServer | None
) -> None:
    server.import_prefect(api)
    from threadpoolctl import threadpool_limits

    from svdstack.flows.context import Context
    from svdstack.flows.pipelines import FLOWS
    from svdstack.jobs.cache import Cache
    from svdstack.jobs.dispatch import Dispatcher

    record = run.record
    with (
        _recorded(settings, run) as tracker,
        server.connected(api),
        _workers(settings, plan) as (task_runner, capacity),
        threadpool_limits(1),
    ):
        dispatcher = Dispatcher(Cache(run.workspace), capacity, progress, record.timings)
        flow = FLOWS[record.kind].with_options(task_runner=task_runner, flow_run_name=record.name)
        with Context(settings, run, plan, dispatcher, tracker).entered():
            flow(record.settings)


@contextmanager
def _recorded(settings: Settings, run: Run) -> Iterator[Tracker]:
    """run.json is written last, so a folder without it is a run that did not finish."""
    from svdstack.services.tracking import Tracker

    record, config = run.record, run.folder / "competition.toml"
    tracker = Tracker(run.workspace, record)
    try:
        if record.kind != "blend":
            write_text(config, to_toml(settings))
            tracker.log_file(config)
        yield tracker
        record.run_id = tracker.run_id
        tracker.wait()
        record.timings.total = time.time() - record.started.timestamp()
        run.save()
        tracker.log_record(record)
        tracker.log_file(run.folder / "run.json")
    except BaseException as error:
        tracker.close("FAILED" if isinstance(error, Exception) else "KILLED")
        raise
    tracker.close("FINISHED")
    tracker.wait()


@contextmanager
def _workers(settings: Settings, plan: Plan) -> Iterator[tuple[Any, Capacity]]:
    from prefect.task_runners import ThreadPoolTaskRunner

    from svdstack.jobs.dispatch import Capacity

    problems = list({plan.problem, plan.tuning_problem})
    with ExitStack() as stack:
        for problem in problems:
            stack.enter_context(problem.shared())
        if settings.scheduler:
            from svdstack.jobs.cluster import on_cluster

            yield stack.enter_context(
                on_cluster(settings.scheduler, problems, settings.threads or 1)
            )
        else:
            yield ThreadPoolTaskRunner(plan.fits_at_once), Capacity(plan.fits_at_once, plan.threads)
