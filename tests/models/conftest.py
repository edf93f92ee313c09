import pytest

from svdstack.data.synthetic import make_demo
from svdstack.ensemble.members import Role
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


def _reads_ids_alone(model):
    return model.role is Role.SCORER and not model.reads_context


@pytest.fixture(params=[name for name in MODELS if _reads_ids_alone(create(name))])
def name(request):
    """The name of each model of ratings that reads no context."""
    return request.param


@pytest.fixture(scope="session")
def svdpp(small, split):
    return small("svdpp").fit(*split[:2])
