"""competition.toml: a run's settings as a file."""

import dataclasses
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from svdstack.errors import InputError, name_of
from svdstack.io.options import listed
from svdstack.metrics.metric import Metric
from svdstack.settings.members import Member, Span, parse_ranges
from svdstack.settings.settings import INPUTS, Settings

_PATHS = (*INPUTS, "out", "save", "workspace")
# These change none of a run's results, so the file that repeats the run leaves them out.
_NOT_REPEATED = (
    "out",
    "save",
    "force",
    "upload_model",
    "name",
    "workspace",
    "threads",
    "scheduler",
)


def read_config(path: Path) -> dict[str, Any]:
    """The file's settings, with relative paths resolved against the file's folder."""
    try:
        written = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        problem = f"{path} cannot be read: {error.strerror}."
        if path.suffix != ".toml":
            problem += " A word with no flag is taken for a file of settings. Lists take commas."
        raise InputError(problem) from None
    except ValueError as error:
        raise InputError(
            f"{path} is not a TOML file of settings: {error}. Ratings go after --train."
        ) from None
    fields = {key.replace("-", "_"): value for key, value in written.items()}
    for key in _PATHS:
        if isinstance(fields.get(key), str):
            fields[key] = path.parent / Path(fields[key]).expanduser()
        elif isinstance(fields.get(key), list):
            fields[key] = [path.parent / Path(str(one)).expanduser() for one in fields[key]]
    if isinstance(model := fields.get("text_model"), str) and (path.parent / model).is_dir():
        fields["text_model"] = path.parent / model
    return fields


def only_in_python(settings: Settings) -> list[str]:
    """What no file of settings can hold: tables in memory, and the user's own code."""
    given = settings.flat()
    found = [key for key in INPUTS if not all(isinstance(s, Path) for s in listed(given.get(key)))]
    found += [f"the member {m.name}" for m in settings.models or [] if isinstance(m, Member)]
    found += [f"the feature {name_of(function)}" for function in settings.features or ()]
    if isinstance(settings.metric, Metric):
        found.append(f"the metric {settings.metric.name}")
    return found


def to_toml(settings: Settings) -> str:
    """The file that repeats a run, with a comment for what only Python can give."""
    fields = {key: value for key, value in settings.described().items() if key not in _NOT_REPEATED}
    fields["search"] = {
        name: {
            param: dataclasses.asdict(values) if isinstance(values, Span) else values
            for param, values in parse_ranges(name, ranges).items()
        }
        for name, ranges in settings.search.items()
    }
    fields = {key: _for_toml(value) for key, value in fields.items() if value not in ({}, [])}
    comments = "".join(f"# Only Python can supply {what}.\n" for what in only_in_python(settings))
    return comments + tomli_w.dumps(fields)


def _for_toml(value: object) -> object:
    """Drop every None, since TOML has no null."""
    if isinstance(value, dict):
        return {key: _for_toml(part) for key, part in value.items() if part is not None}
    return [part for part in value if part is not None] if isinstance(value, list) else value
