import io
import json
import subprocess
import sys

import pandas as pd
import pytest

import svdstack
from svdstack.flows import api
from svdstack.io import formats as streams


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.csv"


@pytest.fixture
def write(tmp_path):
    def written(text, name="pairs.csv"):
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return written


def read(source):
    return pd.read_csv(source, dtype={"user": str, "item": str}, keep_default_na=False)


def test_predict_repeats_the_submission_without_the_orchestration(finished, files, out):
    arguments = ["predict", finished.model_file, files.test, "--out", out, "--json"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "svdstack", *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    assert out.read_bytes() == finished.submission.read_bytes()
    counts = {"rows": len(read(out)), "cold_rows": finished.cold_rows}
    assert json.loads(done.stdout) == {"out": str(out), **counts}
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"pandas", "prefect", "mlflow", "optuna"} == {"pandas"}


def test_small_chunks_give_the_same_bytes(command, finished, files, out, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_CHARS", 500)
    assert command("predict", finished.model_file, files.test, "--out", out).status == 0
    assert out.read_bytes() == finished.submission.read_bytes()


def test_predict_follows_a_sample_and_rounds_as_a_run_does(command, files, workspace, out):
    run = api.train(
        "biased-svd",
        {"n_factors": 4, "n_epochs": 5},
        train=files.train,
        test=files.test,
        sample_submission=files.sample_submission,
        round_to_scale=True,
        save=workspace / "model.svdstack",
        workspace=workspace,
    )
    flags = ["--sample-submission", files.sample_submission, "--round-to-scale"]
    assert command("predict", run.model_file, files.test, "--out", out, *flags).status == 0
    assert out.read_bytes() == run.submission.read_bytes()


def test_ids_stay_as_typed_and_new_ones_are_counted(command, finished, write, out):
    pairs = write('user,item\n001,1\n1,1\nNA,1\n1,"a,b"\n')
    done = command("predict", finished.model_file, pairs, "--out", out)
    assert "4 predictions, 3 of them cold" in done.stdout
    assert read(out)[["user", "item"]].equals(read(pairs))


def test_a_file_may_start_with_unknown_ids(command, finished, write, out, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_CHARS", 500)
    pairs = write("user,item\n" + "".join(f"new{n},new{n}\n" for n in range(3000)) + "1,1\n")
    done = command("predict", finished.model_file, pairs, "--out", out, "--json")
    assert json.loads(done.stdout)["cold_rows"] == 3000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user,item\nann,film\nbob,book\n", "No user and no item"),
        ("user,item\n" + "1,1\n" * 3000 + "1,\n", "line 3002"),
        ("user,item\n", "pairs.csv"),
    ],
    ids=["foreign ids", "a late bad row", "no rows"],
)
def test_bad_pairs_leave_the_output_as_it_was(
    command, finished, write, out, monkeypatch, text, message
):
    monkeypatch.setattr(streams, "BLOCK_CHARS", 500)
    out.write_text("earlier")
    done = command("predict", finished.model_file, write(text), "--out", out, "--force")
    assert (done.status, done.stdout, out.read_text()) == (2, "", "earlier")
    assert message in done.stderr
    assert len(list(out.parent.iterdir())) == 2


def test_the_output_cannot_be_an_input_nor_the_model_a_table(command, finished, write, out):
    pairs = write("user,item\n1,1\n")
    assert "input files" in command("predict", finished.model_file, pairs, "--out", pairs).stderr
    refusal = command("predict", pairs, pairs, "--out", out).stderr
    assert "pairs.csv is damaged" in refusal
    assert "The model comes first" in refusal


def test_recommend_gives_the_same_rows_in_every_form(command, finished, files, out, monkeypatch):
    monkeypatch.setattr("svdstack.ensemble.retrieval.ROWS_AT_ONCE", 2000)
    expected = svdstack.load(finished.model_file).recommend(n=3)
    printed = command("recommend", finished.model_file, "-n", 3).stdout
    done = command("recommend", finished.model_file, "-n", 3, "--out", out, "--json")
    assert json.loads(done.stdout) == {"recommendations": expected.to_dict("records")}
    assert out.read_text() == printed
    pd.testing.assert_frame_equal(read(out), expected)
    assert read(out).merge(read(files.train), on=["user", "item"]).empty


def test_recommend_for_some_users(command, finished, out):
    done = command("recommend", finished.model_file, "--user", 2, "--user", 1, "--out", out)
    assert "20 recommendations" in done.stdout
    assert read(out)["user"].tolist() == ["2"] * 10 + ["1"] * 10


@pytest.mark.parametrize(("flags", "message"), [(["--user", "[b]"], "'[b]'"), (["-n", 0], "not 0")])
def test_a_refused_recommendation_prints_nothing(command, finished, flags, message):
    done = command("recommend", finished.model_file, "--json", *flags)
    assert (done.status, done.stdout) == (2, "")
    assert message in done.stderr


def test_new_users_are_folded_in(command, finished, write, out):
    rows = [f"{who},{item},{r}\n" for who, r in (("fan", 5), ("foe", 1)) for item in range(1, 9)]
    ratings = write("user,item,rating\nfan,unheard-of,3\n" + "".join(rows), "new.csv")
    pairs = write("user,item\nfan,20\nfoe,20\n")
    done = command("predict", finished.model_file, pairs, "--ratings", ratings, "--out", out)
    assert "0 of them cold" in done.stdout
    assert "1 rating of items that the model does not know" in done.stderr
    fan, foe = read(out)["rating"]
    assert fan > foe

    listed = command("recommend", finished.model_file, "--ratings", ratings, "-n", 1).stdout
    assert read(io.StringIO(listed))["user"].tolist() == ["fan", "foe"]
    tens = write("user,item,rating\nfan,1,10\nfan,2,4\n", "tens.csv")
    refused = command("recommend", finished.model_file, "--ratings", tens)
    assert refused.status == 2
    assert "outside that scale, such as 10" in refused.stderr

    done = command(
        "recommend", finished.model_file, "--ratings", ratings, "--user", "fan", "-n", 99
    )
    items = set(read(io.StringIO(done.stdout))["item"])
    assert items == set(svdstack.load(finished.model_file).items.labels) - set("12345678")


def test_a_user_who_has_rated_everything_gets_no_rows(command, finished, write):
    items = svdstack.load(finished.model_file).items.labels
    ratings = write("user,item,rating\n" + "".join(f"all,{item},3\n" for item in items))
    arguments = ["recommend", finished.model_file, "--ratings", ratings, "--user", "all"]
    assert command(*arguments).stdout == "user,item,rating\n"
    assert json.loads(command(*arguments, "--json").stdout) == {"recommendations": []}
