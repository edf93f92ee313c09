"""A setting is declared once, and is then an option, a keyword and a line of help."""

import inspect
import pydoc

import pytest
import typer

import svdstack
from svdstack.cli.main import app
from svdstack.settings.settings import DECLARATIONS, READ_OPTIONS, Settings, flag_of

OF_A_RUN = {*Settings.model_fields, *READ_OPTIONS} - {"read"}


def options_of(command):
    return {param.name: param for param in typer.main.get_command(app).commands[command].params}


def test_every_setting_is_an_option_with_its_description():
    options = options_of("predict") | options_of("run")
    for name in DECLARATIONS.keys() - {"search", "features"}:
        assert options[name].opts == ["--" + name.replace("_", "-")]
        assert options[name].help.startswith(flag_of(name).help)


def test_only_a_switch_that_may_be_on_by_default_has_a_negation():
    negated = {option.name for option in options_of("run").values() if option.secondary_opts}
    assert negated == {"test_pairs", "later_rows", "save_model", "allow_seen"}


@pytest.mark.parametrize("function", ["run", "tune", "inspect"])
def test_every_setting_is_a_keyword_that_help_describes(function):
    parameters = inspect.signature(getattr(svdstack, function)).parameters
    assert parameters.keys() > OF_A_RUN
    assert (parameters["preset"].default, parameters["test_pairs"].default) == ("default", True)
    shown = pydoc.render_doc(getattr(svdstack, function))
    assert all(f"{name}: {flag_of(name).help}" in shown for name in OF_A_RUN)


def test_a_function_refuses_the_settings_that_it_does_not_list():
    with pytest.raises(svdstack.InputError, match="no setting 'trials'"):
        svdstack.blend(trials=3)
    with pytest.raises(svdstack.InputError, match="no setting 'trials'"):
        svdstack.score("submission.csv", "solution.csv", trials=3)
