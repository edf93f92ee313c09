"""Fuzz the readers with atheris: any bytes must be read, or refused with an InputError.

    pip install atheris
    python benchmarks/fuzz_readers.py CORPUS_FOLDER -max_total_time=1200 -timeout=20

The first byte of an input picks the file's suffix, and the second its role and options.
"""

import gzip
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse

from svdstack.data import archive

with atheris.instrument_imports(include=["svdstack"]):
    from svdstack.errors import InputError
    from svdstack.io.loading import load_competition
    from svdstack.io.options import ReadOptions
    from svdstack.io.scoring import score_submission
    from svdstack.metrics.registry import find_metric
    from svdstack.results.inspection import inspect_file

SUFFIXES = (".csv", ".csv.gz", ".zip", ".parquet", ".npz", ".xlsx")
N = np.arange(24)
RATED = pd.DataFrame({"user": N // 4, "item": N % 4, "rating": 1 + N * 7 % 5})
FURTHER = {"date": "2020-01-13", "tags": ["a, b", "b", "[1, 2]"] * 8, "price": ["1,200", "7"] * 12}
ROWS = RATED.assign(**FURTHER)
FOLDER = Path(tempfile.mkdtemp())


def submit(path: Path, role: str) -> None:
    competition = load_competition(ROWS, **{role: path}, options=ReadOptions(test_layout=True))
    with warnings.catch_warnings(action="error"):
        competition.template.write(np.full(len(competition.test), 3), FOLDER / "out")
        competition.template.write(np.full(len(competition.test), 3), FOLDER / "out.parquet")


def submit_lists(path: Path) -> None:
    competition = load_competition(RATED, sample_submission=path, lists=2)
    for name in ("out", "out.json"):
        competition.template.write([[0, 1]] * len(competition.target_users.users), FOLDER / name)


USES = (
    inspect_file,
    lambda path: inspect_file(path, ReadOptions(grid=True, history_marker=99)),
    lambda path: inspect_file(path, ReadOptions(encoding="utf-16", drop_bad_ratings=True)),
    lambda path: archive.write(FOLDER / "saved", load_competition(path, path)),
    lambda path: load_competition(path, RATED[["user", "item"]]),
    lambda path: load_competition(RATED, item_features=path),
    lambda path: score_submission(path, path),
    lambda path: load_competition(path, path, lists=3),
    submit_lists,
    lambda path: load_competition([ROWS, path], ROWS, history=path),
    lambda path: load_competition(RATED, path, history=path, lists=2),
    lambda path: score_submission(path, path, metric=find_metric("map@3")),
    lambda path: submit(path, "test"),
    lambda path: submit(path, "sample_submission"),
)


def read(data: bytes) -> None:
    if len(data) > 1:
        path = FOLDER / f"input{SUFFIXES[data[0] % len(SUFFIXES)]}"
        path.write_bytes(data[2:])
        with suppress(InputError):
            USES[data[1] % len(USES)](path)


def write_seeds(corpus: Path) -> None:
    matrix = scipy.sparse.csr_array((RATED["rating"], (RATED["user"], RATED["item"])))
    scipy.io.mmwrite(FOLDER / "seed.mtx", matrix)
    scipy.sparse.save_npz(FOLDER / "seed.npz", matrix, compressed=False)
    ROWS.to_csv(FOLDER / "seed.zip", index=False)
    ROWS.to_parquet(FOLDER / "seed.parquet", compression=None)
    ROWS.to_excel(FOLDER / "seed.xlsx", index=False)
    texts = [
        ROWS.to_csv(index=False),
        "# a title\n" + RATED.to_csv(sep="\t", header=False),
        RATED.pivot(index="user", columns="item", values="rating").to_csv(sep=";"),
        ROWS.to_json(orient="records", lines=True),
        ROWS.to_json(),
        (FOLDER / "seed.mtx").read_text(),
        "1:\n2,3,2005-09-06\n3,4,2005-09-07\n",
        "user_id,item_list\n" + "".join(f"{n},{n % 4} {n % 3 + 4}\n" for n in range(6)),
        "".join(f"{n} {' '.join(map(str, range(n + 1)))}\n" for n in range(7)),
        '{"user": 1, "events": [{"item": 2, "ts": 9}, {"item": 3, "ts": 8}]}\n' * 6,
        '{"1": [2, 3], "2": [], "3": ["1", "0"]}',
        "user,item,rank\n" + "".join(f"{n // 2},{n % 4},{n % 2}\n" for n in range(12)),
        "user;items\r\n1;\"['2', '3']\"\r\n2;\"['1', '0']\"\r\n",
        "Id,rating\nr1_c2,3\nr2_c3,4\n",
    ]
    seeds = [(0, text.encode()) for text in texts] + [(1, gzip.compress(texts[0].encode()))]
    seeds += [(at, (FOLDER / f"seed{SUFFIXES[at]}").read_bytes()) for at in range(2, len(SUFFIXES))]
    corpus.mkdir(exist_ok=True)
    for number, (suffix, content) in enumerate(seeds):
        for use in range(len(USES)):
            (corpus / f"seed-{number}-{use}").write_bytes(bytes([suffix, use]) + content)


if __name__ == "__main__":
    write_seeds(Path(sys.argv[1]))
    atheris.Setup(sys.argv, read)
    atheris.Fuzz()
