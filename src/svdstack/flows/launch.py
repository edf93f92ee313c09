"""What surrounds a flow: checks, the workspace's lock, Prefect's API, MLflow and the record.

The heavy imports are inside the functions, where they overlap with the server's start.
"""

from __future__ import annotations

import platform
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import UTC, datetime
from importlib.metadata import version
from typing import TYPE_CHECKING

from svdstack.atomic import write_text
from svdstack.errors import Interrupted
from svdstack.flows.notebook import NotebookProgress, in_a_notebook
from svdstack.jobs.progress import Journal, Progress
from svdstack.results.finished import FinishedRun
from svdstack.services import server
from svdstack.services.mirror import Mirror
from svdstack.services.tracking import Tracker, mirroring
from svdstack.settings.outputs import check_outputs
from svdstack.settings.settings import Settings
from svdstack.settings.toml_file import to_toml
from svdstack.workspace.folders import Workspace
from svdstack.workspace.naming import free_name, resumable
from svdstack.workspace.records import Kind, Run, RunRecord

if TYPE_CHECKING:
    from svdstack.flows.runtime import Runtime
    from svdstack.flows.values import Inputs
    from svdstack.jobs.dispatch import Workers

Prepare = Callable[[Progress], "Inputs"]
_LIBRARIES = ("svdstack", "numba", "numpy", "scikit-learn", "optuna", "prefect", "mlflow")


def launch(
    kind: Kind, settings: Settings, progress: Progress | bool, prepare: Prepare
) -> FinishedRun:
    """Run the flow of this kind on what `prepare` reads. Bad input is refused by then."""
    live = NotebookProgress() if progress is True and in_a_notebook() else None
    shown = progress if isinstance(progress, Progress) else live or Progress()
    try:
        return FinishedRun.of(_launch(kind, settings, shown, prepare))
    except KeyboardInterrupt:
        raise Interrupted("Finished fits are kept, and the same call resumes the run.") from None
    finally:
        if live:
            live.stage("")


def _launch(kind: Kind, settings: Settings, progress: Progress, prepare: Prepare) -> Run:
    workspace, journal = Workspace.at(settings.workspace), Journal(progress)
    check_outputs(settings)
    home = workspace.mlruns / "prefect"
    with workspace.locked(progress.warn), server.booting(home, journal.warn) as api:
        started = datetime.now(UTC)
        journal.stage("Reading")
        inputs = prepare(journal)
        opening = RunRecord(
            name=free_name(workspace, settings.name, kind, settings.preset, inputs.used),
            kind=kind,
            metric=inputs.metric.ranking,
            started=started,
            settings=inputs.used,
            versions={"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES},
        )
        if settings.name and opening.name != settings.name:
            journal.note(f"The name {settings.name} is taken, so this is {opening.name}.")
        opening.timings.reading = time.time() - started.timestamp()
        journal.stage("Starting Prefect and MLflow")
        run = Run(workspace, opening)
        with resumable(run), running(run, settings, inputs, journal, api) as runtime:
            from svdstack.flows.pipelines import FLOWS

            flow = FLOWS[kind].with_options(
                name=f"svdstack-{kind}",
                flow_run_name=opening.name,
                task_runner=runtime.dispatcher.workers.runner,
            )
            return _saved(flow(settings, inputs, runtime), runtime)


@contextmanager
def running(
    run: Run, settings: Settings, inputs: Inputs, journal: Journal, api: server.LocalServer | None
) -> Iterator[Runtime]:
    """MLflow, Prefect's API and the workers, for as long as a flow needs them."""
    from threadpoolctl import threadpool_limits

    with (
        mirroring(run.workspace, journal.warn) as mirror,
        server.libraries(api, with_mlflow=isinstance(mirror, Mirror)),
        Tracker(mirror, run.record, journal.warn) as tracker,
    ):
        from svdstack.flows.runtime import Runtime
        from svdstack.jobs.cache import Cache
        from svdstack.jobs.dispatch import Dispatcher

        if run.record.kind != "blend":
            write_text(config := run.folder / "competition.toml", to_toml(settings))
            tracker.submit(Mirror.log_file, config)
        with (
            server.connected(api),
            _workers(settings, inputs.fits_at_once) as workers,
            Dispatcher(Cache(run.workspace), workers, journal, run.record.timings) as dispatcher,
            threadpool_limits(1),
        ):
            yield Runtime(run, dispatcher, tracker, journal)


def _saved(run: Run, runtime: Runtime) -> Run:
    """run.json is written last, so a folder without it is a run that did not finish."""
    record, tracker = run.record, runtime.tracker
    record.run_id = tracker.run_id
    tracker.wait()
    record.timings.total = time.time() - record.started.timestamp()
    run.save()
    tracker.submit(Mirror.log_record, record)
    tracker.submit(Mirror.log_file, run.folder / "run.json")
    return run


def _workers(settings: Settings, room: int) -> AbstractContextManager[Workers]:
    from svdstack.jobs.dispatch import Workers
    from svdstack.models.threads import usable_threads

    if settings.scheduler:
        from svdstack.jobs.cluster import on_cluster

        return on_cluster(settings.scheduler, settings.threads or 1)
    threads = usable_threads(settings.threads or -1)
    return nullcontext(Workers.local(min(threads, room), threads))
