"""What Typer cannot be told about a command's options in their declarations."""

from typing import Any

from typer.core import TyperCommand, TyperGroup


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        params = super().get_params(ctx)
        for param in params:
            self.adjust(param)
        return params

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


class BlendCommand(Command):
    def adjust(self, param: Any) -> None:
        """Typer can parse a repeatable option with three values, but not declare one."""
        super().adjust(param)
        if param.name == "member":
            param.nargs = 3
