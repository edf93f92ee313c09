"""The commands' options, generated from the declarations of the settings."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typer
from typer.core import TyperCommand, TyperGroup

from svdstack.errors import InputError
from svdstack.flags import Flag, Panel
from svdstack.settings.settings import DECLARATIONS, RUN_SETTINGS, flag_of

RUN_OPTIONS = [name for name in RUN_SETTINGS if name not in ("search", "features")]  # no flags
TEXT_OPTIONS = ("sep", "columns", "encoding", "decimal")
TIME_OPTIONS = ("date_order", "time_format", "ignore_times")
Json = Annotated[
    bool,
    typer.Option(
        "--json", help="Print one JSON object and nothing else.", rich_help_panel=Panel.RESULTS
    ),
]
_Command = Callable[..., None]
_METAVARS: dict[object, str] = {str: "TEXT", Path: "FILE", float: "X"}


def with_options(
    *settings: str, hidden: Collection[str] = (), **reworded: Flag
) -> Callable[[_Command], _Command]:
    """Give a command an option for each of these settings. It is passed only those that are typed.

    `hidden` ones are left out of `--help`, and `reworded` ones get a description of their own.
    """
    flags = {name: flag_of(name) for name in settings} | reworded

    def decorate(function: _Command) -> _Command:
        @functools.wraps(function)
        def command(**arguments: Any) -> None:
            function(**_as_settings(arguments, flags))

        declared = inspect.signature(function, eval_str=True).parameters.values()
        own = [p for p in declared if p.name not in flags and p.kind != p.VAR_KEYWORD]
        generated = [p for name in flags for p in _parameters(name, flags[name], name in hidden)]
        ordered = [
            p.replace(kind=p.KEYWORD_ONLY) for p in sorted([*generated, *own], key=_panel_number)
        ]
        vars(command)["__signature__"] = inspect.Signature(ordered)
        command.__annotations__ = {p.name: p.annotation for p in ordered}
        return command

    return decorate


def _parameters(setting: str, flag: Flag, hidden: bool) -> Iterator[inspect.Parameter]:
    """A setting's options as Typer reads them. Each is None unless it is typed."""

    def parameter(name: str, kind: Any, spelling: str, text: str) -> inspect.Parameter:
        option = typer.Option(
            spelling,
            help=text,
            metavar=flag.metavar or _METAVARS.get(kind),
            show_default=False,
            hidden=hidden,
            rich_help_panel=flag.panel,
        )
        annotation = Annotated[kind | None, option]
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
        )

    declaration, word = DECLARATIONS[setting], setting.replace("_", "-")
    kind = flag.parse_as or _first_type(declaration.annotation)
    negation = f"/--no-{word}" if kind is bool and declaration.default is not False else ""
    repeats = " Repeatable." if get_origin(kind) is list else ""
    yield parameter(setting, kind, f"--{word}{negation}", flag.help + repeats)
    if flag.help_for_off:
        yield parameter(f"no_{setting}", bool, f"--no-{word}", flag.help_for_off)


def _first_type(annotation: object) -> object:
    """`int`, of `Annotated[int, ...] | str | None`."""
    while get_origin(annotation) in (Annotated, Union, UnionType):
        annotation = get_args(annotation)[0]
    return annotation


def _panel_number(parameter: inspect.Parameter) -> int:
    """Typer shows the panels in the order of their first options."""
    _, option = get_args(parameter.annotation)
    return [None, *Panel].index(option.rich_help_panel)


def _as_settings(arguments: dict[str, Any], settings: Iterable[str]) -> dict[str, Any]:
    """A command's arguments without the options that were not typed, as `Settings` takes them."""
    given = {name: value for name, value in arguments.items() if value is not None}
    for name in settings:
        if given.pop(f"no_{name}", False):
            if name in given:
                raise InputError(f"--{name} and --no-{name} contradict each other.")
            given[name] = False
    if "set" in given:
        given["set"] = dict(map(_parse_pin, given["set"]))
    return given


def _parse_pin(pin: str) -> tuple[str, object]:
    """Parse `name=value`, where the value is a number, true, false or else a word."""
    name, equals, text = (part.strip() for part in pin.partition("="))
    if not (name and equals and text):
        raise InputError(f"--set takes a name and a value, as in svdpp.reg=0.1, not {pin!r}.")
    for number in (int, float):
        with suppress(ValueError):
            return name, number(text)
    return name, {"true": True, "false": False}.get(text.lower(), text)


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _adjusted(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> Any:
        """Refuse an option that is given twice. Typer would silently keep the last value."""
        *_, given = self.make_parser(ctx).parse_args(args=list(args))
        for param in given:
            if given.count(param) > 1 and not (param.multiple or getattr(param, "is_flag", True)):
                raise InputError(f"{param.opts[0]} is given twice, and takes only one value.")
        return super().parse_args(ctx, args)


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _adjusted(super().get_params(ctx))


def _adjusted(params: list[Any]) -> list[Any]:
    """Set what Typer supports, but has no way to declare."""
    for param in params:
        if getattr(param, "is_flag", False):
            param.metavar = ""  # in place of <bool>
        if "--help" in param.opts:
            param.hidden = True  # Its panel would come before those that matter.
        if param.name == "member":
            param.nargs = 3
    return params
