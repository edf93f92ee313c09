"""Each file of a competition is saved in another way, and the result is that of clean files."""

import numpy as np
import pandas as pd
import pytest

from savers import SAVERS, read_back
from svdstack import InputError
from svdstack.io.loading import load_competition
from svdstack.io.options import ReadOptions

N_DRAWS = 24
IDS = ("user_id", "item_id")


def competition(kind):
    """Tables by their flag. Item ids have leading zeros."""
    rng, n = np.random.default_rng(0), 260
    users, items = np.divmod(rng.choice(30 * 40, n, replace=False), 40)
    users[-5:] += 30
    rows = pd.DataFrame(
        {"user_id": (users + 1).astype(str), "item_id": [f"{i + 5:04}" for i in items]}
    )
    rows["timestamp"] = pd.to_datetime(1_700_000_040 + 60 * rng.integers(10**5, size=n), unit="s")
    about = pd.DataFrame(
        {"item_id": sorted({*rows["item_id"]}), "weight": rng.normal(9, 2, 40).round(2)}
    )
    target = {"ratings": "rating", "labels": "liked", "given pairs": "prediction"}.get(kind)
    if kind == "ratings":
        rows = rows.assign(
            rating=rng.integers(2, 11, n) / 2,
            price=rng.gamma(2, 400, n).round(2),
            place=rng.choice(["Home", "At work", "Train"], n),
            released=pd.to_datetime(1_400_025_600 + 86_400 * rng.integers(900, size=n), unit="s"),
        )
    elif kind == "labels":
        rows = rows.drop(columns="timestamp").assign(
            liked=rng.integers(2, size=n), sale=rng.random(n) < 0.4
        )
    train, test = (
        rows[:200],
        rows[200:].drop(columns=target or [], errors="ignore").reset_index(drop=True),
    )
    if kind == "lists":
        test = test[["user_id"]].drop_duplicates(ignore_index=True)
        sample = test[::-1].assign(prediction=" ".join(about["item_id"][:3])).reset_index(drop=True)
    else:
        test = test[list(IDS)] if kind == "given pairs" else test
        sample = test[list(IDS)][::-1].assign(**{target: 0.5}).reset_index(drop=True)
    return {"train": train, "test": test, "sample_submission": sample, "item_features": about}


def outcome(kind, sources, out):
    """All that a run would see, and what it would submit, with ids as numbers."""
    options = ReadOptions(implicit=kind == "given pairs")
    data = load_competition(**sources, options=options, lists=3 if kind == "lists" else None)

    def table(pairs):
        context = {name: np.asarray(pairs.context[name].values) for name in sorted(pairs.context)}
        ids = data.users.decode(pairs.users).astype(int), data.items.decode(pairs.items).astype(int)
        return pd.DataFrame(
            {"user": ids[0], "item": ids[1], "time": pairs.times, **context}
        ).to_csv()

    seen = [table(data.ratings.pairs), data.ratings.values.tolist(), data.cold_rows]
    seen.append(data.item_features.matrix.toarray().round(4).tolist())
    if kind == "lists":
        made = (data.target_users.users[:, None] + np.arange(3)) % 30
    else:
        seen.append(table(data.test))
        made = 1 - data.test.users % 2 * (kind != "ratings") / 4
    written = read_back(data.template.write(made, out.with_suffix(data.template.text.suffix)))
    names = sorted(name for name in written if name and not name.startswith("Unnamed"))
    cells = (written[name].tolist() for name in names)
    return seen, names, [[c if " " in str(c) else float(c) for c in column] for column in cells]


@pytest.mark.parametrize("kind", ["ratings", "labels", "lists", "given pairs"])
def test_each_file_saved_differently(kind, tmp_path):
    tables, rng, refusals = competition(kind), np.random.default_rng(len(kind)), []
    clean = {name: SAVERS["pandas"](frame, tmp_path / name) for name, frame in tables.items()}
    expected = outcome(kind, clean, tmp_path / "out")
    orders = {name: rng.permutation(list(SAVERS) * N_DRAWS) for name in tables}
    for draw in range(N_DRAWS):
        sources, ways = {}, {}
        for name, frame in tables.items():
            ways[name] = orders[name][draw], rng.choice(["str", "int64", "float64"])
            frame = frame.astype({column: ways[name][1] for column in IDS if column in frame})
            frame = frame[rng.permutation(frame.columns)]
            sources[name] = SAVERS[ways[name][0]](frame, tmp_path / f"{name}{draw}")
        try:
            assert outcome(kind, sources, tmp_path / "out") == expected, ways
        except InputError as error:
            refusals.append((ways, str(error)))
    assert not refusals, "\n".join(map(str, refusals))
