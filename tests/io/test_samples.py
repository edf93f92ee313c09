"""A submission differs from its sample only in its predictions."""

import gzip
import json
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import svdstack
from svdstack import InputError
from svdstack.io.loading import load_competition

TRAIN = pd.DataFrame(
    [(u, 100 + (7 * u + n) % 23, 1 + (u + n) % 5) for u in range(11, 31) for n in range(6)],
    columns=["user_id", "item_id", "rating"],
)
USERS = [17, 12, 29, 20, 14, 25]
ITEMS = [104, 101, 113, 108, 120, 111]
TEST = pd.DataFrame({"Id": range(501, 507), "user_id": USERS, "item_id": ITEMS})


def list_of(user):
    return [100 + (user + 5 * n) % 23 for n in range(3)]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def dressed(rng, sep):
    """Draws how fields and lines are written, and gives what writes a header and rows so."""
    quote, ending = pick(rng, "", "", '"'), pick(rng, "\n", "\n", "\r\n")
    gap = pick(rng, "", "", " ") if sep in ",;" else ""
    start, stop = (
        pick(rng, "", "", "\ufeff", f"# made by hand{ending}"),
        pick(rng, ending, ending, "", ending * 2),
    )
    has_index, trailing = rng.random() < 0.2, pick(rng, "", "", "", sep)

    def write(header, rows):
        lines = [header, *rows] if header else rows
        if has_index and header:
            lines = [["" if n < 0 else n, *line] for n, line in enumerate(lines, -1)]
        fields = [[f'"{c}"' if quote or sep in str(c) else str(c) for c in line] for line in lines]
        return start + ending.join((sep + gap).join(line) + trailing for line in fields) + stop

    return write


def rating_layout(rng):
    write = dressed(rng, sep := pick(rng, ",", ",", ";", "\t", "|"))
    names, key = pick(
        rng,
        (["user_id", "item_id"], lambda n: [USERS[n], ITEMS[n]]),
        (["item_id", "user_id"], lambda n: [ITEMS[n], USERS[n]]),
        (["Id"], lambda n: [501 + n]),
        (["ID"], lambda n: [f"{USERS[n]}_{ITEMS[n]}"]),
        (["Id"], lambda n: [f"r{USERS[n]}_c{ITEMS[n]}"]),
        (["team", "Id"], lambda n: ["us", 501 + n]),
    )
    order, first = rng.permutation(6), rng.random() < 0.2
    name, is_bare = (
        pick(rng, "rating", "Prediction"),
        names[0] in ("user_id", "ID") and not first and rng.random() < 0.4,
    )
    mark = "," if sep == ";" else "."

    def text(values):
        rows = [[str(values[n]).replace(".", mark), *key(n)] for n in order]
        lines = [[name, *names], *rows]
        lines = lines if first else [[*line[1:], line[0]] for line in lines]
        return write(None if is_bare else lines[0], lines[1:])

    return text


def list_layout(rng):
    write = dressed(rng, pick(rng, ",", ",", ";", "\t"))
    spell = pick(
        rng,
        lambda items: " ".join(map(str, items)),
        lambda items: "|".join(map(str, items)),
        lambda items: ",".join(map(str, items)),
        str,
        lambda items: str(list(map(str, items))),
        lambda items: str(np.array(items)),
    )
    name, key = pick(rng, ("user_id", USERS), ("customer", USERS), ("Id", range(501, 507)))
    order, form = rng.permutation(6), rng.integers(7)
    has_header, column = (
        name == "Id" or rng.random() < 0.75,
        pick(rng, "items", "item_id", "Predicted"),
    )

    def text(lists):
        if form < 2:
            header, rows = [name, column], [[key[n], spell(lists[n])] for n in order]
        elif form == 2:
            return write([column, name], [[spell(lists[n]), key[n]] for n in order])
        elif form == 3:
            header, rows = [name, "first", "second", "third"], [[key[n], *lists[n]] for n in order]
        elif form == 4:
            return write(["top_1", "top_2", "top_3"], lists)
        elif form == 5:
            rows = [[key[n], lists[n][place], place + 1] for place in (2, 0, 1) for n in order]
            return write([name, "item_id", "rank"], rows)
        else:
            header, rows = [name, "item_id"], [[key[n], item] for n in order for item in lists[n]]
        return write(header if has_header else None, rows)

    return text


def submitted(sample, out, lists=None, train=TRAIN):
    """Predictions that depend on the user alone."""
    data = load_competition(
        train, TEST.drop(columns="item_id") if lists else TEST, sample, lists=lists
    )
    if lists:
        made = [
            data.items.encode(list_of(int(u))) for u in data.users.decode(data.target_users.users)
        ]
    else:
        made = data.users.decode(data.test.users).astype(int) / 8 + 0.0625
    return data.template.write(made, out)


RATINGS = [user / 8 + 0.0625 for user in USERS]
LISTS = [list_of(user) for user in USERS]
FILLER = [[100, 101, 102]] * 6


def test_samples_of_ratings(save, tmp_path):
    solution = TEST.assign(rating=RATINGS)
    for seed in range(40):
        text = rating_layout(np.random.default_rng(seed))
        out = submitted(save(text([2.5] * 6)), tmp_path / "out.csv")
        assert out.read_bytes().decode() == text(RATINGS), seed
        assert svdstack.score(out, solution).score == 0, seed


def test_samples_of_lists(save, tmp_path):
    firsts = [items[1] for items in LISTS]
    for seed in range(70):
        text = list_layout(np.random.default_rng(seed))
        out = submitted(save(text(FILLER)), tmp_path / "out.csv", 3)
        assert out.read_bytes().decode() == text(LISTS), seed
        key = "Id" if "Id" in text(LISTS)[:50] else "user_id"
        assert svdstack.score(out, TEST[[key]].assign(item=firsts), "mrr@3").score == 0.5, seed


@pytest.mark.parametrize(
    "text",
    [
        lambda lists: "".join(" ".join(map(str, items)) + "\n" for items in lists),
        lambda lists: "".join(
            f"{u} {' '.join(map(str, i))}\n" for u, i in zip(USERS, lists, strict=True)
        ),
        lambda lists: "".join(
            f"{u} {json.dumps(i).replace(' ', '')}\n" for u, i in zip(USERS, lists, strict=True)
        ),
        lambda lists: (
            "key,challenge\n"
            + "".join(
                f"{u}_{11 + n},{i[n]}\n"
                for u, i in zip(USERS, lists, strict=True)
                for n in (1, 0, 2)
            )
        ),
        lambda lists: (
            "user_and_site,labels\n"
            + "".join(
                f"{u}_{site},{' '.join(map(str, i))}\n"
                for u, i in zip(USERS, lists, strict=True)
                for site in ("web", "app")
            )
        ),
        lambda lists: json.dumps(dict(zip(USERS, lists, strict=True)), indent=None),
        lambda lists: json.dumps(
            {f"{u}": list(map(str, i)) for u, i in zip(USERS, lists, strict=True)}, indent=2
        ),
        lambda lists: pd.DataFrame({"user": USERS, "items": lists}).to_json(
            orient="records", lines=True
        ),
        lambda lists: json.dumps(
            [
                {"user": u, "recs": [{"item": item} for item in i]}
                for u, i in zip(USERS, lists, strict=True)
            ]
        ),
    ],
    ids=range(9),
)
def test_samples_that_are_no_plain_table(text, save, tmp_path):
    sample = save(text(FILLER), "sample.txt")
    assert submitted(sample, tmp_path / "out", 3).read_text() == text(LISTS)


def lines_of(header, line, mark):
    def text(lists):
        rows = (line.format(u, mark.join(map(str, i))) for u, i in zip(USERS, lists, strict=True))
        return "".join(f"{row}\n" for row in (header, *rows) if row)

    return text


@pytest.mark.parametrize(
    "layout",
    [
        ("user_id,0,1,2", "{},{}", ","),
        ("trip_id,1,2,3", "{},{}", ","),
        ("user,item,item.1,item.2", "{},{}", ","),
        ("user,items", "{},{}", ","),
        ("user,items,,", "{},{}", ","),
        ("user,items", "{},[{}]", ", "),
        ("", "{} [{}]", ", "),
        ("user,items", "{},{};", ";"),
        ("user,items", "{},{}", "/"),
        ('"user" "items"', '{} "{}"', " "),
    ],
)
def test_lists_keep_their_header_and_their_marks(layout, save, tmp_path):
    text = lines_of(*layout)
    out = submitted(save(text(FILLER)), tmp_path / "out.csv", 3)
    assert out.read_text() == text(LISTS)
    solution = pd.DataFrame({"user": USERS, "item": [items[1] for items in LISTS]})
    assert svdstack.score(out, solution, "mrr@3").score == 0.5


def test_numbered_names_above_ids_with_digits_are_a_header(save, tmp_path):
    train = TRAIN.assign(item_id="i" + TRAIN["item_id"].astype(str))
    data = load_competition(
        train, TEST["user_id"].to_frame(), save(["p_0,p_1", *["i100,i101"] * 6]), lists=2
    )
    assert data.template.text.head == "p_0,p_1\n"


def test_a_row_id_may_have_several_test_rows(save):
    test = pd.concat([TEST.rename(columns={"Id": "display_id"}).drop(columns="item_id")] * 2)
    sample = save(["display_id,items", *(f"{n},100 101" for n in TEST["Id"][::-1])])
    data = load_competition(TRAIN, test, sample, lists=2)
    assert data.users.decode(data.target_users.users).astype(int).tolist() == USERS[::-1]
    with pytest.raises(InputError, match="give --test"):
        load_competition(TRAIN, None, sample, lists=2)


def test_a_sample_of_the_tests_candidates_is_refused(save):
    test = pd.DataFrame({"user": USERS, "item": LISTS}).explode("item")
    sample = save(lines_of("user,items", "{},{}", " ")(LISTS))
    with pytest.raises(InputError, match="candidates to be put in order"):
        load_competition(TRAIN, test, sample, lists=3)


@pytest.mark.parametrize(
    ("line", "length"), [*(("{},{}", n) for n in (0, 1, 2, 5)), *(("{} {}", n) for n in (1, 2, 5))]
)
def test_the_samples_lists_may_have_another_length(line, length, save, tmp_path):
    def text(lists):
        rows = (line.format(u, " ".join(map(str, i))) for u, i in zip(USERS, lists, strict=True))
        return "\n".join([line.format("user", "items"), *rows])

    if length > 1 and line == "{} {}":
        text = lambda lists, headed=text: headed(lists).partition("\n")[2]  # noqa: E731
    sample = save(text([range(100, 100 + length)] * 6))
    assert submitted(sample, tmp_path / "out.csv", 3).read_text() == text(LISTS)


def test_scores_that_are_filler_are_replaced_by_falling_ones(save, tmp_path):
    sample = save(
        ["user\titem\trank\tscore", *(f"{u}\t{100 + n}\t{n}\t0" for u in USERS for n in range(3))]
    )
    rows = pd.read_csv(submitted(sample, tmp_path / "out.tsv", 3), sep="\t")
    assert rows.groupby("user", sort=False)["item"].agg(list).tolist() == LISTS
    assert rows["score"].tolist() == [3, 2, 1] * 6


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["user_id", *USERS], "no place for items"),
        (["user_id,a,b", *(f"{u},100,101" for u in USERS)], "columns for 2 items"),
        (["user,item", *(f"{u},{i}" for u in USERS for i in (100, 101))], "2 rows for a user"),
        (["user,items", *(f"{u},100 101 102" for u in USERS[1:])], "no row for 1 of the users"),
        (["a_1,a_2,a_3", *["100,101,102"] * 4], "no ids"),
        (["user,items", *(f"{u},100:3 101:2 102:1" for u in USERS)], "'100:3' stands where"),
        ([f"{u}: 100, 101, 102" for u in USERS], "which columns hold the items"),
        ([f"{u} {[*range(n + 2, 0, -1)]}" for n, u in enumerate(USERS)], "holds ranks"),
        (
            [
                "user,items",
                *(
                    f"{u},{n % 3 + 1} {(n + 1) % 3 + 1} {(n + 2) % 3 + 1}"
                    for n, u in enumerate(USERS)
                ),
            ],
            "holds ranks",
        ),
        (["user,item,n", *(f"{u},100,{n}" for u in USERS for n in (2, 3, 1))], "rank or a score"),
    ],
)
def test_a_sample_that_cannot_be_followed_is_refused(lines, message, save, tmp_path):
    with pytest.raises(InputError, match=message):
        submitted(save(lines), tmp_path / "out.csv", 3)


def test_items_that_need_quotes(save, tmp_path):
    names = {100: "Ocean's", 101: 'a "b"', 102: "x,y"}
    train = TRAIN.replace({"item_id": names})
    for spell, parse in ((str, eval), (json.dumps, json.loads)):
        sample = pd.DataFrame({"user": USERS, "items": spell(["103", "104", "105"])})
        sample.to_csv(tmp_path / "sample.csv", index=False)
        data = load_competition(train, None, tmp_path / "sample.csv", lists=3)
        out = data.template.write([data.items.encode([*names.values()])] * 6, tmp_path / "out.csv")
        assert parse(pd.read_csv(out)["items"][0]) == [*names.values()]
        solution = pd.DataFrame({"user": USERS, "item": ["x,y", "x,y", "x,y", *["Ocean's"] * 3]})
        assert svdstack.score(out, solution, "mrr@3").score == pytest.approx(2 / 3)
    with pytest.raises(InputError, match="separates the items"):
        load_competition(train, None, save(["user,items", "17,103 104 105"]), lists=3)


def test_items_get_back_the_zeros_that_the_sample_has(save, tmp_path):
    sample = save(["user,items", *(f"{u},0100 0101 0102" for u in USERS)])
    assert submitted(sample, tmp_path / "out.csv", 3).read_text().split()[1:4] == [
        "17,0117",
        "0122",
        "0104",
    ]


@pytest.mark.parametrize("lists", [None, 3])
@pytest.mark.parametrize("has_sample", [False, True])
def test_the_format_follows_the_name(lists, has_sample, save, tmp_path):
    filler = "100 101 102" if lists else 3
    sample = save(["Id,p", *(f"{n},{filler}" for n in TEST["Id"])]) if has_sample else None
    plain = submitted(sample, tmp_path / "a.csv", lists)
    expected = pd.read_csv(plain)
    if lists and not has_sample:
        expected["items"] = LISTS
    assert (
        gzip.decompress(submitted(sample, tmp_path / "a.csv.gz", lists).read_bytes())
        == plain.read_bytes()
    )
    with zipfile.ZipFile(submitted(sample, tmp_path / "a.zip", lists)) as archive:
        assert (archive.namelist(), archive.read("a.csv")) == (["a.csv"], plain.read_bytes())
    records = expected.to_dict("records")
    assert json.loads(submitted(sample, tmp_path / "a.json", lists).read_text()) == records
    assert [
        *map(json.loads, submitted(sample, tmp_path / "a.jsonl", lists).read_text().splitlines())
    ] == records
    assert (
        pyarrow.parquet.read_table(submitted(sample, tmp_path / "a.parquet", lists)).to_pylist()
        == records
    )
    with pytest.raises(InputError, match="not written"):
        submitted(sample, tmp_path / "a.xlsx", lists)


def test_a_json_sample_is_written_in_the_format_of_the_name(save, tmp_path):
    sample = save(TEST.assign(rating=0).to_json(orient="records"), "sample.json")
    expected = TEST.assign(rating=RATINGS)
    assert pd.read_csv(submitted(sample, tmp_path / "a.csv")).equals(expected)
    assert pd.read_json(submitted(sample, tmp_path / "a.jsonl"), lines=True).equals(expected)


@pytest.mark.parametrize("labels", [np.array([True, False] * 3), np.int8([1, 0] * 3)])
@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_labels_are_written_as_the_samples_are(labels, form, tmp_path):
    sample, out = tmp_path / f"sample.{form}", tmp_path / f"out.{form}"
    write, read = getattr(pd.DataFrame, f"to_{form}"), getattr(pd, f"read_{form}")
    write(TEST.assign(rating=labels[1]), sample, index=False)
    template = load_competition(TRAIN.assign(rating=TRAIN["rating"] % 2), TEST, sample).template
    template.holding("level", template.scale).write(labels, out)
    assert read(out).equals(read(sample).assign(rating=labels.astype(read(sample)["rating"].dtype)))


def test_a_parquet_sample_keeps_its_types(tmp_path):
    types = pa.schema({"user": pa.int32(), "items": pa.list_(pa.int16()), "code": pa.string()})
    sample = pa.table({"user": USERS, "items": FILLER, "code": ["007"] * 6}, types)
    pyarrow.parquet.write_table(sample, path := tmp_path / "sample.parquet")
    written = pyarrow.parquet.read_table(submitted(path, tmp_path / "out.parquet", 3))
    assert written.equals(sample.set_column(1, "items", pa.array(LISTS, types[1].type)))


def test_unknown_names_above_ids_that_are_words_are_not_given_a_list(save):
    letters = str.maketrans("0123456789", "abcdefghij")
    train = TRAIN[["user_id", "item_id"]].map(lambda n: str(n).translate(letters))
    sample = save(["who,what", *(f"{user},baa bab" for user in train["user_id"].unique())])
    with pytest.raises(InputError, match="'what' is no item"):
        load_competition(train, None, sample, lists=2)


def test_blocks_keep_their_line_ends_and_a_matrix_is_no_sample(save, tmp_path):
    data = load_competition(TRAIN, None, save("104:\r\n17,3\r\n12,3\r\n101:\r\n29,3\r\n"))
    written = data.template.write([1, 2, 4], tmp_path / "out.txt").read_bytes()
    assert written == b"104:\r\n1\r\n2\r\n101:\r\n4\r\n"
    matrix = save(
        ["%%MatrixMarket matrix coordinate real general", "30 130 1", "17 104 3"], "s.mtx"
    )
    with pytest.raises(InputError, match="sparse matrix"):
        load_competition(TRAIN, None, matrix)
