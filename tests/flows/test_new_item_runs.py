"""Whole runs whose lists hold only new items, which a side table describes."""

import pandas as pd
import pytest

import svdstack
from catalogues import N_OLD, catalogue, share_on_topic


@pytest.mark.parametrize("column", ["title", "emb"])
def test_a_preset_lists_new_items_by_their_topic(column, workspace):
    rows, items = catalogue()
    new = items.loc[N_OLD:, ["item"]]
    run = svdstack.run(
        train=rows.assign(timestamp=1.7e9 + 60 * (rows.index * 7 % len(rows))),
        item_features=items[["item", column]],
        candidates=new,
        metric="recall@5",
        split="random",
        trials=0,
        folds=3,
        set={"content-als.n_factors": 8},
        workspace=workspace,
    )
    assert {member.name for member in run.models} == {"content", "content-als", "boosted"}
    lists = svdstack.load(run.model_file).recommend(n=5, items=new["item"])
    assert share_on_topic(lists) > 0.95
    submitted = pd.read_csv(run.submission, dtype=str, index_col=0).iloc[:, 0]
    assert submitted.to_dict() == lists.groupby("user")["item"].agg(" ".join).to_dict()
