"""What surrounds a flow: checks, the workspace's lock, Prefect's API, MLflow and the record.

The slow imports are inside the functions, so that they happen while Prefect's server starts.
"""

from __future__ import annotations

import platform
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import UTC, datetime
from html import escape
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from svdstack.atomic import write_text
from svdstack.errors import Interrupted
from svdstack.jobs.progress import Journal, Pace, Progress
from svdstack.results.runs import FinishedRun
from svdstack.services import prefect_server
from svdstack.services.mlflow_tracking import Mirror, Tracker, mirroring
from svdstack.settings.settings import Settings
from svdstack.settings.toml_file import to_toml
from svdstack.storage.outputs import NamedOutputs, WrittenFiles, free_name, resumable
from svdstack.storage.paths import added_umask, shortest, umask_for
from svdstack.storage.records import Run, RunKind, RunRecord
from svdstack.storage.workspace import Workspace

if TYPE_CHECKING:
    from svdstack.flows.runtime import Runtime
    from svdstack.flows.values import Inputs
    from svdstack.jobs.dispatch import Workers

_SECONDS_BETWEEN_DRAWS = 0.5


def in_a_notebook() -> bool:
    """True in any Jupyter kernel, Colab's and Kaggle's too, but not in IPython's terminal."""
    ipython = sys.modules.get("IPython")
    return bool(ipython and getattr(ipython.get_ipython(), "kernel", None))


class NotebookProgress(Progress):
    """Redraws one output, with no widgets: the notes so far, and a bar for the present stage."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._title, self._pace, self._drawn = "", Pace(None), 0.0
        display: Any = sys.modules["IPython.display"]
        self._output = display.display(self._content(), raw=True, display_id=True)

    def note(self, text: str) -> None:
        self._lines.append(text)
        self._draw()

    def warn(self, text: str) -> None:
        self.note(f"Warning: {text}")

    def stage(self, title: str, total: float | None = None, unit: str = "fit") -> None:
        self._title, self._pace = title, Pace(total)
        self._draw()

    def advance(self, amount: float) -> None:
        self._pace.advance(amount)
        if time.monotonic() > self._drawn + _SECONDS_BETWEEN_DRAWS:
            self._draw()

    def _draw(self) -> None:
        self._drawn = time.monotonic()
        self._output.update(self._content(), raw=True)

    def _content(self) -> dict[str, str]:
        html = "".join(f"<div>{escape(line)}</div>" for line in self._lines)
        if self._title:
            value = f' value="{self._pace.share:.3f}"' if self._pace.total else ""
            html += f"<b>{self._title}</b> <progress{value}></progress> {self._pace.time_left()}"
        # MathJax would take two dollar signs in a file's name for a formula.
        html = f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'
        return {"text/html": html, "text/plain": "\n".join([*self._lines, self._title])}


Prepare = Callable[[Progress], "Inputs"]
_LIBRARIES = ("svdstack", "numba", "numpy", "scikit-learn", "optuna", "prefect", "mlflow")


def launch(
    kind: RunKind,
    settings: Settings,
    progress: Progress | bool,
    prepare: Prepare,
    also_read: Sequence[Path] = (),
) -> FinishedRun:
    """Call `prepare`, which reads the inputs and refuses bad ones, and then run the flow on them.

    `also_read` lists any input files that the settings do not name.
    """
    live = NotebookProgress() if progress is True and in_a_notebook() else None
    shown = progress if isinstance(progress, Progress) else live or Progress()
    try:
        return FinishedRun.of(_launch(kind, settings, shown, prepare, also_read))
    except KeyboardInterrupt:
        raise Interrupted("Finished fits are kept, and the same call resumes the run.") from None
    finally:
        if live:
            live.stage("")


def _launch(
    kind: RunKind,
    settings: Settings,
    progress: Progress,
    prepare: Prepare,
    also_read: Sequence[Path],
) -> Run:
    workspace, journal = Workspace.at(settings.workspace), Journal(progress)
    files = [*also_read, *settings.input_paths()]
    # `tune` accepts a run's settings, but writes neither a submission nor a model.
    outputs = NamedOutputs({} if kind == "tune" else settings.output_paths(), files, settings.force)
    with (
        _writing(workspace, outputs, progress),
        prefect_server.booting(workspace.mlruns / "prefect", journal.warn) as api,
    ):
        started = datetime.now(UTC)
        journal.stage("Reading")
        inputs = prepare(journal)
        record = RunRecord(
            name=free_name(workspace, settings.name, kind, settings.preset, inputs.used, files),
            kind=kind,
            metric=inputs.task.metric.info,
            started=started,
            settings=inputs.used,
            versions={"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES},
        )
        if settings.name and record.name != settings.name:
            journal.note(f"The name {settings.name} is taken, so this is {record.name}.")
        workspace.keep_out_of_git(record.name)
        outputs.create_folders()
        record.timings.reading = time.time() - started.timestamp()
        journal.stage("Starting Prefect and MLflow")
        run = Run(workspace, record)
        with resumable(run), running(run, settings, inputs, journal, api) as runtime:
            from svdstack.flows.pipelines import FLOWS

            flow = FLOWS[kind].with_options(
                name=f"svdstack-{kind}",
                flow_run_name=record.name,
                task_runner=runtime.dispatcher.workers.runner,
            )
            try:
                flow(settings, inputs, runtime)
            except Exception:
                if runtime.outcome is None:  # Otherwise the flow ended, and only Prefect failed.
                    raise
            if isinstance(runtime.outcome, Exception):
                raise runtime.outcome
            assert runtime.outcome
            return _mirrored(runtime.outcome, runtime)


@contextmanager
def _writing(workspace: Workspace, outputs: NamedOutputs, progress: Progress) -> Iterator[None]:
    """Lock the workspace, protect the inputs, and make new files as private as the inputs are."""
    outputs.check()
    workspace.check_writable()
    outputs.check_workspace(workspace)
    mask = umask_for(outputs.inputs, [workspace.mlflow_database, *outputs.paths.values()])
    written, save = WrittenFiles.by_runs(workspace), outputs.paths.get("save")
    with (
        added_umask(mask),
        workspace.locked(progress.warn),
        added_umask(workspace.umask()),
        outputs.guarded(written),
    ):
        workspace.restrict(mask)
        if save and save.is_file() and (run := written.run_of("save", save)):
            progress.note(f"{shortest(save)} will no longer be the model file of run {run.name}.")
        yield


@contextmanager
def running(
    run: Run,
    settings: Settings,
    inputs: Inputs,
    journal: Journal,
    api: prefect_server.LocalServer | None,
) -> Iterator[Runtime]:
    """Connect to MLflow and Prefect's API, and start the workers, for the length of a flow."""
    from threadpoolctl import threadpool_limits

    with (
        mirroring(run.workspace, journal.warn) as mirror,
        prefect_server.libraries(api, with_mlflow=isinstance(mirror, Mirror)),
        Tracker(mirror, run.record, journal.warn) as tracker,
    ):
        from svdstack.flows.runtime import Runtime
        from svdstack.jobs.cache import Cache
        from svdstack.jobs.dispatch import Dispatcher

        if run.record.kind != "blend":
            write_text(config := run.folder / "competition.toml", to_toml(settings))
            tracker.submit(Mirror.log_file, config)
        with (
            prefect_server.connected(api),
            _workers(settings, inputs.fits_at_once) as workers,
            Dispatcher(Cache(run.workspace), workers, journal, run.record.timings) as dispatcher,
            threadpool_limits(1),
        ):
            yield Runtime(run, dispatcher, tracker, journal, api)


def _mirrored(run: Run, runtime: Runtime) -> Run:
    """Wait for MLflow, and save the record again with the run's id there and any warning."""
    runtime.tracker.wait()
    runtime.save(run)
    runtime.tracker.submit(Mirror.log_record, run.record)
    runtime.tracker.submit(Mirror.log_record_file, run.record)
    return run


def _workers(settings: Settings, fits_at_once: int) -> AbstractContextManager[Workers]:
    from svdstack.jobs.dispatch import Workers

    if settings.scheduler:
        from svdstack.jobs.cluster import on_cluster

        return on_cluster(settings.scheduler, settings.threads or 1)
    threads = settings.n_threads
    return nullcontext(Workers.local(min(threads, fits_at_once), threads))
