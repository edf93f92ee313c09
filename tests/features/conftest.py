import pytest

from svdstack.features.synthetic import make_demo


@pytest.fixture
def save(tmp_path):
    """Write a file from its lines, or from its exact text or bytes."""

    def write(content, name="ratings.csv"):
        if not isinstance(content, str | bytes):
            content = "".join(f"{line}\n" for line in content)
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture(scope="session")
def rated():
    """Twelve rows of user, item, rating and time, with no pair twice."""
    return [
        (user, item, 1 + (3 * user + item) % 5, 1_260_000_000 + 86_400 * (user + item))
        for user in (7, 8, 9)
        for item in (31, 32, 52, 60)
    ]


@pytest.fixture
def train(save, rated):
    return save(["user,item,rating", *(f"{u},{i},{r}" for u, i, r, _ in rated)], "train.csv")


@pytest.fixture(scope="session")
def small_demo():
    return make_demo(300, 120, ratings_per_user=20)
