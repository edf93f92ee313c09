import numpy as np
import pytest

from svdstack.data.synthetic import make_demo
from svdstack.io.estimator_input import encode_training
from svdstack.models.registry import MODELS, create


@pytest.fixture(scope="session")
def demo():
    return make_demo(400, 150, ratings_per_user=30)


@pytest.fixture(scope="session")
def split(demo):
    """(X, y, X_test, y_test), with times."""
    columns = ["user", "item", "timestamp"]
    return demo.train[columns], demo.train["rating"], demo.test[columns], demo.solution["rating"]


@pytest.fixture(scope="session")
def small():
    """Makes a model by name, narrow enough that every test shares one compiled width."""

    def make(name, **params):
        model = create(name)
        narrow = {"n_factors": 8, "n_epochs": 25} if hasattr(model, "n_factors") else {}
        return model.set_params(**narrow | params)

    return make


@pytest.fixture(params=[name for name in MODELS if not create(name).reads_context])
def name(request):
    """Of each model that learns from ids and times alone."""
    return request.param


@pytest.fixture(scope="session")
def tiny():
    """An encoded data set with times, a history, and a user and an item that have no rating."""
    rng = np.random.default_rng(3)
    cells = rng.permutation(40 * 24)
    pairs = np.column_stack(np.divmod(cells, 24))
    X = np.column_stack([pairs[:300], 1e9 + 86_400 * rng.integers(4, size=300)])
    history = np.vstack([pairs[280:400], pairs[390:400], [[99, 3], [2, 99]]])
    return encode_training(X, rng.integers(1, 6, 300), history, None, None)[2]


@pytest.fixture(scope="session")
def svdpp(small, split):
    return small("svdpp").fit(*split[:2])
