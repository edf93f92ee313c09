"""What to try after a run. Each suggestion rests on something that the run measured."""

from __future__ import annotations

from dataclasses import replace

from svdstack.atomic import write_text
from svdstack.metrics.metric import Metric
from svdstack.results.stages import negligible_loss
from svdstack.settings.members import PRESETS
from svdstack.settings.settings import Settings
from svdstack.settings.toml_file import only_in_python, to_toml
from svdstack.storage.findings import Suggestion
from svdstack.storage.records import Run, Trial, ranked

MOST = 3
_SECONDS_WORTH_SAVING, _SHARE_WORTH_SAVING = 10.0, 0.2
_LOW_RECALL = 0.5
_STEEP = 3  # times the negligible loss, gained between a curve's last two points
_STEEP_FOR_SGD = 20  # Its falling learning rate gains a little at the end of a fit of any length.
_FEWEST_TRIALS = 8


def suggestions(run: Run, settings: Settings, trials: dict[str, list[Trial]]) -> list[Suggestion]:
    """Those that may raise the score come first. `trials` has each member's."""
    if run.record.kind != "run" or not negligible_loss(run.record):
        return []
    found = [_without_trees(run, settings)]
    if not only_in_python(settings):
        found += _more_retrievers(run, settings), _more_epochs(run), _more_trials(run, trials)
        found += [_fewer_members(run, settings)]
    elif (reason := _why_fewer_members(run)) and not _call_to_measure(run):
        found += [_measuring(run, reason)]
    return list(filter(None, found))[:MOST]


def how_to_measure(run: Run) -> str:
    """The command, or else the Python call, that measures the members' contributions."""
    return _call_to_measure(run) or run.command(_measuring(run, ""))


def _call_to_measure(run: Run) -> str | None:
    """None if a command can do it, which it cannot without the user's own functions."""
    if run.record.settings.get("features"):
        return "run.contributions(features=[...])"
    return None if replace(run, own_metric=None).known_metric() else "run.contributions()"


def _measuring(run: Run, reason: str) -> Suggestion:
    return Suggestion(reason=reason, verb="contributions", arguments=[run.name])


def _again(run: Run, reason: str, *flags: str) -> Suggestion:
    config = run.workspace.relative(run.folder / "competition.toml")
    return Suggestion(reason=reason, config=config, arguments=list(flags))


def _without_trees(run: Run, settings: Settings) -> Suggestion | None:
    record = run.record
    gain = record.trees_gain
    if gain >= -negligible_loss(record) or isinstance(settings.metric, Metric):
        return None
    names = ",".join(member.name for member in record.first_stage)
    reason = f"The blend scored {-gain:.4f} better without the trees."
    return Suggestion(reason=reason, verb="blend", arguments=[run.name, "--models", names])


def _more_retrievers(run: Run, settings: Settings) -> Suggestion | None:
    candidates, presets = run.record.candidates, list(PRESETS)
    if not candidates or candidates.recall >= _LOW_RECALL or settings.preset == presets[-1]:
        return None
    if settings.models or settings.set or settings.search:  # Another preset may lack those members.
        return None
    return _again(
        run,
        f"The candidates hold only {candidates.recall:.0%} of the held-out positives, and the "
        "next preset has more retrievers.",
        "--preset",
        presets[presets.index(settings.preset) + 1],
    )


def _more_epochs(run: Run) -> Suggestion | None:
    record, best = run.record, run.record.best_alone
    if len(best.curve) < 3 or best.curve[-1][0] != best.params.get("n_epochs"):
        return None
    (*_, (since, _), (last, score)) = best.curve
    gain = min(record.metric.gain(earlier, score) for _, earlier in best.curve[:-1])
    steep = _STEEP_FOR_SGD if "learning_rate" in best.params else _STEEP
    if not gain > steep * negligible_loss(record):
        return None
    return _again(
        run,
        f"{best.name}, the best single member, still gained {gain:.4f} from epoch {since} to its "
        "last.",
        "--set",
        f"{best.name}.n_epochs={2 * last}",
    )


def _more_trials(run: Run, trials: dict[str, list[Trial]]) -> Suggestion | None:
    info = run.record.metric
    for member in (member for member in run.best_first if not member.droppable):
        theirs = trials.get(member.name, [])
        n_late = len(theirs) // 4
        early = ranked(theirs[: len(theirs) - n_late], info)
        if len(theirs) < _FEWEST_TRIALS or not early:
            continue
        gain = info.gain(early[0].score, ranked(theirs, info)[0].score)
        if gain > negligible_loss(run.record):
            reason = f"The last {n_late} trials of {member.name} still gained {gain:.4f}."
            return _again(run, reason, "--trials", str(2 * len(theirs)))
    return None


def _why_fewer_members(run: Run) -> str | None:
    spare = [member for member in run.models if member.droppable]
    saved, total = (sum(member.total_seconds for member in some) for some in (spare, run.models))
    if saved < max(_SECONDS_WORTH_SAVING, _SHARE_WORTH_SAVING * total):
        return None
    return (
        f"{', '.join(member.name for member in spare)} took {saved / total:.0%} of the training "
        f"time, and seem{'s' * (len(spare) == 1)} to add next to nothing."
    )


def _fewer_members(run: Run, settings: Settings) -> Suggestion | None:
    """Writes the settings that repeat the run without those members, and reuse the others' fits."""
    if not (reason := _why_fewer_members(run)):
        return None
    pins = {
        member.name: {
            **settings.set.get(member.name, {}),
            # A record holds any other value as its repr.
            **{
                name: value
                for name, value in member.params.items()
                if isinstance(value, int | float) or str(value).isidentifier()
            },
        }
        for member in run.models
        if not member.droppable
    }
    shared = {key: value for key, value in settings.flat().items() if key not in ("set", "search")}
    fewer = Settings.of(shared, {"models": list(pins), "set": pins, "trials": 0})
    write_text(path := run.folder / "fewer-members.toml", to_toml(fewer))
    return Suggestion(reason=reason, config=run.workspace.relative(path))
