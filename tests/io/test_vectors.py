"""Reading vectors and text: in side tables, and vectors in the rows' context."""

import numpy as np
import pandas as pd
import pytest

import svdstack
from svdstack import InputError
from svdstack.data.columns import Column
from svdstack.data.vectors import holds_vectors, vector_column
from svdstack.io.loading import load_competition

ITEMS = [31, 32, 52, 60]
VECTORS = np.random.default_rng(0).normal(size=(4, 8)).round(3).astype(np.float32)


def written(pattern, mark):
    return [pattern.format(mark.join(row)) for row in VECTORS.astype(str)]


def side_vectors(train, table):
    (column,) = load_competition(train, item_features=table).item_features.columns
    return column.row_vectors()


@pytest.mark.parametrize(
    "cells",
    [
        written("[{}]", ", "),
        written("{}", " "),
        written("{}", ","),
        written("{}", "|"),
        [str(row) for row in VECTORS],
    ],
)
def test_a_list_of_numbers_is_read_however_it_is_written(cells, train, tmp_path):
    pd.DataFrame({"item": ITEMS, "look": cells}).to_csv(path := tmp_path / "i.csv", index=False)
    np.testing.assert_array_equal(side_vectors(train, path), VECTORS)


def test_typed_lists_and_numbered_columns_give_the_same(train, tmp_path):
    lists = pd.DataFrame({"item": ITEMS, "look": [*VECTORS]})
    lists.to_parquet(tmp_path / "i.parquet")
    lists.to_json(tmp_path / "i.json", orient="records", lines=True)
    numbered = pd.DataFrame(VECTORS).add_prefix("x_").assign(item=ITEMS)
    numbered.set_index("item").to_csv(tmp_path / "headerless.csv", header=False)
    files = [tmp_path / name for name in ("i.parquet", "i.json", "headerless.csv")]
    for table in (lists, lists[::-1], numbered, numbered.iloc[:, ::-1], *files):
        np.testing.assert_allclose(side_vectors(train, table), VECTORS, rtol=1e-6)
    notes = load_competition(train, item_features=numbered).notes
    assert notes[-1].endswith("known items; vectors of 8 in 'x_0' to 'x_7'")


def test_an_empty_cell_has_no_vector_and_an_ids_several_give_their_mean(train):
    cells = ["[0.1, 0.7]", "[]", "[0.3, 0.1]", "[0.9, 0.2]", None]
    found = side_vectors(train, pd.DataFrame({"item": [31, 32, 31, 52, 60], "look": cells}))
    np.testing.assert_allclose(found, [[0.2, 0.4], [np.nan] * 2, [0.9, 0.2], [np.nan] * 2], 1e-6)


@pytest.mark.parametrize(
    "cells",
    [
        ["[0, 0]", "[3, 4]", "[1, 1]"],
        ["12 7 301", "7 9 44", "12 9 5"],
        ["7.5|8.5", "8.5|9.5", "7.5|9"],
        ["[1.99]", "[1.99, 2.49]", "[0.99, 1.49, 2.99]", "[4.99, 1.29, 2.99, 0.49]"],
        ["1,200.55", "3,400.25", "7,000.75"],
        ["1,25", "3,75", "2,1"],
        ["v1.2 beta", "v1.3 beta"],
    ],
)
def test_counts_ids_sizes_and_prices_are_no_vectors(cells):
    assert not holds_vectors("look", pd.Series(cells, dtype="str"))


def test_whole_numbers_are_a_vector_only_by_name():
    cells = pd.Series(["[3, -100, 7]", "[0, 12, -5]"], dtype="str")
    found = [holds_vectors(name, cells) for name in ("title_emb", "embedding", "members")]
    assert found == [True, True, False]


def test_numbered_flags_stay_separate_features(train):
    flags = pd.DataFrame(np.eye(4, 8, dtype=int) + np.eye(4, 8, 4, dtype=int)).add_prefix("genre")
    side = load_competition(train, item_features=flags.assign(item=ITEMS)).item_features
    assert (side.columns, side.matrix.shape) == ((), (4, 8))


def test_vectors_of_unequal_length_are_refused(train):
    lists = pd.DataFrame({"item": ITEMS, "look": [*VECTORS[:3], VECTORS[3, :7]]})
    with pytest.raises(InputError, match=r"'look' are of unequal length.* has 7 .* has 8\."):
        side_vectors(train, lists)
    numbered = pd.DataFrame(VECTORS).add_prefix("emb_").assign(item=ITEMS)
    numbered.loc[2, "emb_7"] = np.nan
    with pytest.raises(InputError, match="unequal length: one has 7 of the 8"):
        side_vectors(train, numbered)


def test_a_vector_that_numpy_abridged_is_refused():
    with pytest.raises(InputError, match=r"has '\.\.\.' among its numbers"):
        vector_column("emb", pd.Categorical(["[0.1 0.2 ... 0.3]"]))


def test_joined_columns_keep_each_rows_vector():
    cells = written("[{}]", ",")
    parts = [vector_column("", pd.Categorical(some)) for some in (cells[:3], cells[:0:-1])]
    np.testing.assert_array_equal(Column.joined(parts).row_vectors(), VECTORS[[0, 1, 2, 3, 2, 1]])


@pytest.fixture
def rows(rated):
    frame = pd.DataFrame(rated, columns=["user", "item", "rating", "time"]).drop(columns="time")
    return frame.assign(look=[*VECTORS] * 3, helpful=[[n % 2, n % 3] for n in range(12)])


def test_a_rows_vector_is_context_and_has_one_length_in_both_files(rows):
    test = rows.drop(columns="rating").assign(user=10)[:4]
    data = load_competition(rows, test)
    assert "Context: 'look' (vector of 8), 'helpful' (list)" in data.notes
    np.testing.assert_array_equal(data.test.context["look"].row_vectors(), VECTORS)
    with pytest.raises(InputError, match="8 numbers in training, and have 5 in these rows"):
        load_competition(rows, test.assign(look=[*VECTORS[:, :5]]))


def test_a_split_writes_the_vectors_back(rows, tmp_path):
    svdstack.split(rows, tmp_path, test_share=0.1, context=True)
    data = load_competition(tmp_path / "train.csv", tmp_path / "test.csv")
    pairs = data.ratings.pairs
    expected = VECTORS[[ITEMS.index(int(item)) for item in data.items.decode(pairs.items)]]
    np.testing.assert_array_equal(pairs.context["look"].row_vectors(), expected)


def test_a_side_tables_text_is_kept_by_code_and_is_in_the_digest(train):
    titles = ["The long way home", "A short walk north", "Nothing new under it", "What rain brings"]
    table = pd.DataFrame({"item": [60, 31, 32, 32], "title": titles})
    data = load_competition(train, item_features=table)
    (column,) = data.item_features.columns
    found = pd.Series(column.values).astype(object).fillna("").tolist()
    assert found == [titles[1], f"{titles[2]} {titles[3]}", "", titles[0]]
    other = load_competition(train, item_features=table.assign(title=titles[::-1]))
    assert other.fit_digest != data.fit_digest


def test_numbered_measurements_with_gaps_stay_separate_features(train):
    table = pd.DataFrame(VECTORS).add_prefix("feature_").assign(item=ITEMS)
    table.loc[2, "feature_3"] = np.nan
    side = load_competition(train, item_features=table).item_features
    assert (side.columns, side.groups.max()) == ((), 7)


def test_numbered_columns_may_have_decimal_commas(train, save):
    table = pd.DataFrame(VECTORS).add_prefix("emb_").assign(item=ITEMS)
    path = save(table.to_csv(index=False, sep=";", decimal=","), "items.csv")
    np.testing.assert_array_equal(side_vectors(train, path), VECTORS)


def test_one_part_of_a_side_table_may_have_only_new_items(train):
    table = pd.DataFrame({"item": [*ITEMS[:2], 901, 902], "look": [*VECTORS]})
    whole = load_competition(train, item_features=table)
    for parts in ([table[:2], table[2:]], [table[2:], table[:2]]):
        assert load_competition(train, item_features=parts).fit_digest == whole.fit_digest
    with pytest.raises(InputError, match=r"No item of .* is in the training file"):
        load_competition(train, item_features=table[2:])


def test_short_titles_are_kept_for_display_and_change_no_fit(train):
    about = ["The long way home", "A short walk north", "Nothing new under it"]
    table = pd.DataFrame({"item": [60, 31, 32], "movie_title": ["Heat", "Up", "Big"], "x": about})
    data = load_competition(train, item_features=table)
    assert pd.Series(data.item_titles).astype(object).fillna("").tolist() == [
        "Up",
        "Big",
        "",
        "Heat",
    ]
    unnamed = load_competition(train, item_features=table.rename(columns={"movie_title": "y"}))
    assert (unnamed.item_titles[0], unnamed.fit_digest) == (about[1], data.fit_digest)
