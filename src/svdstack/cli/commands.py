"""What Typer cannot be told about a command's options in their declarations."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

from svdstack.errors import InputError


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        params = super().get_params(ctx)
        for param in params:
            self.adjust(param)
        return params

    def parse_args(self, ctx: Any, args: list[str]) -> Any:
        """All but the last of a repeated option would be passed over without a word."""
        *_, given = self.make_parser(ctx).parse_args(args=list(args))
        for param in given:
            if given.count(param) > 1 and not (param.multiple or getattr(param, "is_flag", True)):
                raise InputError(f"{param.opts[0]} is given twice, and takes only one value.")
        return super().parse_args(ctx, args)

    def adjust(self, param: Any) -> None:
        _hide_type_of_switch(param)


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        params = super().get_params(ctx)
        for param in params:
            _hide_type_of_switch(param)
        return params


def _hide_type_of_switch(param: Any) -> None:
    if getattr(param, "is_flag", False):
        param.metavar = ""


class TuneCommand(Command):
    def adjust(self, param: Any) -> None:
        """It writes no submission and no model, but accepts a line that was written for `run`."""
        super().adjust(param)
        if param.name in ("out", "save", "save_model", "round_to_scale", "test_layout"):
            param.hidden = True


class InspectCommand(Command):
    def adjust(self, param: Any) -> None:
        """It takes a line that was written for `run`, and shows the flags about files."""
        super().adjust(param)
        if param.name == "config":
            param.metavar = "FILE"
            param.help = "A table of any kind, a model file or a competition.toml."
        panel = getattr(param, "rich_help_panel", None)
        if panel in ("Models", "Validation", "Results", "Machines") and param.name != "as_json":
            param.hidden = True


class BlendCommand(Command):
    def adjust(self, param: Any) -> None:
        """Typer can parse a repeatable option with three values, but not declare one."""
        super().adjust(param)
        if param.name == "member":
            param.nargs = 3
