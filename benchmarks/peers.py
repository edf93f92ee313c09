"""The other libraries, each behind the same call: train with these settings, and time it."""

import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse


class Cornac:
    available = find_spec("cornac") is not None

    def __init__(self, train: pd.DataFrame) -> None:
        from cornac.data import Dataset

        self.data = Dataset.from_uir(list(train.itertuples(index=False, name=None)), seed=0)

    def fit(self, factors: int, epochs: int, threads: int) -> None:
        from cornac.models import MF

        MF(k=factors, max_iter=epochs, num_threads=threads).fit(self.data)  # a seed forces 1 thread


class Surprise:
    available = find_spec("surprise") is not None

    def __init__(self, train: pd.DataFrame, model: str = "SVD") -> None:
        import surprise

        self.model = getattr(surprise, model)
        reader = surprise.Reader(rating_scale=(train["rating"].min(), train["rating"].max()))
        self.data = surprise.Dataset.load_from_df(train, reader).build_full_trainset()

    def fit(self, factors: int, epochs: int, threads: int) -> None:
        self.model(n_factors=factors, n_epochs=epochs).fit(self.data)


class Libmf:
    available = shutil.which("mf-train") is not None

    def __init__(self, train: pd.DataFrame, folder: Path) -> None:
        self.folder, self.train = folder, folder / "libmf-train.txt"
        train.to_csv(self.train, sep=" ", header=False, index=False)

    def fit(self, factors: int, epochs: int, threads: int, *flags: object) -> str:
        settings = ["-k", factors, "-t", epochs, "-s", threads, *(flags or ["--quiet"])]
        command = ["mf-train", *map(str, settings), self.train, "/dev/null"]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def curve(self, test: pd.DataFrame, factors: int, epochs: int, *flags: object) -> list[float]:
        """Test RMSE after each epoch."""
        path = self.folder / "libmf-test.txt"
        test.to_csv(path, sep=" ", header=False, index=False)
        printed = self.fit(factors, epochs, 1, *flags, "-p", path)
        return [float(line.split()[2]) for line in printed.splitlines() if re.match(r"\s*\d", line)]


def myfm_predictions(train: pd.DataFrame, test: pd.DataFrame, rank: int, sweeps: int) -> np.ndarray:
    """myFM's SVD++ with both implicit sets as relation blocks, test pairs in, grouped priors."""
    import myfm

    both = pd.concat([train, test])
    users, items = (pd.factorize(both[side])[0] for side in ("user", "item"))
    seen = sparse.csr_matrix((np.ones(len(both)), (users, items)))

    def features(sets: sparse.csr_matrix) -> sparse.csr_matrix:
        norms = sparse.diags(np.diff(sets.indptr) ** -0.5)
        return sparse.hstack([sparse.identity(sets.shape[0]), norms @ sets], format="csr")

    sides = [(users, features(seen)), (items, features(seen.T.tocsr()))]

    def blocks(rows: slice) -> list:
        return [myfm.RelationBlock(codes[rows], table) for codes, table in sides]

    model = myfm.MyFMRegressor(rank=rank).fit(
        None,
        train["rating"].to_numpy(float),
        X_rel=blocks(slice(len(train))),
        group_shapes=[*seen.shape, *seen.shape[::-1]],
        n_iter=sweeps,
        n_kept_samples=sweeps - 5,
    )
    predictions = model.predict(None, X_rel=blocks(slice(len(train), None)))
    return predictions.clip(train["rating"].min(), train["rating"].max())
