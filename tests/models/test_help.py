"""`help()` of every public model gives its source and explains each setting."""

import pydoc
import re

import pytest
from sklearn.base import BaseEstimator

import svdstack

PUBLIC = [getattr(svdstack, name) for name in svdstack.__all__]
ESTIMATORS = [one for one in PUBLIC if isinstance(one, type) and issubclass(one, BaseEstimator)]


@pytest.mark.parametrize("model", ESTIMATORS, ids=lambda model: model.__name__)
def test_help_explains_every_setting_and_names_a_source(model):
    text = pydoc.render_doc(model, renderer=pydoc.plaintext)
    assert "FieldInfo" not in text
    assert "Source:" in text
    for name, default in model().get_params().items():
        assert re.search(rf" {name} = {re.escape(repr(default))}: \S", text), name


def test_a_models_own_settings_come_before_the_common_ones():
    names = re.findall(r"(?m)^    (\w+) = ", svdstack.SVDPlusPlus.__doc__.split("Settings:")[1])
    order = [names.index(name) for name in ("implicit_reg", "reg", "n_factors", "random_state")]
    assert order == sorted(order)
