"""--text-model, with the real library and a tiny model that is made here."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import svdstack
from catalogues import N_ITEMS, N_OLD, VOCABULARY, catalogue, share_on_topic
from model_edits import members_of
from svdstack import InputError
from svdstack.data.text_model import TextEncoder
from svdstack.settings.toml_file import read_config

library = pytest.importorskip("sentence_transformers")
QUICK = {
    "models": ["text-ridge", "boosted"],
    "set": {"boosted.n_epochs": 1, "boosted.n_leaves": 4},
    "trials": 0,
    "folds": 2,
}


def write_model(folder, seed=0):
    """A transformer of one layer, with random weights."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "awful", "not", "good", "superb", *VOCABULARY]
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(seed)
    BertModel(BertConfig(vocab_size=len(words), hidden_size=32, **sizes)).save_pretrained(folder)
    BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(folder)
    library.SentenceTransformer(str(folder), device="cpu").save(str(folder))
    return folder


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("text-model"))


@pytest.fixture(scope="module")
def data(reviews):
    return {"train": reviews[0][:250], "test": reviews[1][:40]}


@pytest.fixture(scope="module")
def run(data, text_model, new_workspace):
    return svdstack.run(**data, **QUICK, text_model=text_model, workspace=new_workspace())


def test_a_vector_is_the_librarys_and_depends_on_no_other_text(text_model):
    texts = [" ".join(VOCABULARY[:n]) for n in range(1, 20)]
    encoder = TextEncoder(str(text_model), download=False)
    vectors = encoder.encode(texts)
    theirs = library.SentenceTransformer(str(text_model)).encode(texts, normalize_embeddings=True)
    np.testing.assert_allclose(vectors, theirs, atol=1e-5)
    np.testing.assert_array_equal(encoder.encode(texts[::-2], n_threads=2), vectors[::-2])


def test_only_new_texts_are_encoded_in_a_later_run(run, data, text_model, reviews):
    assert any("290 distinct texts, 0 of them from the cache" in n for n in run.record.notes)
    more = data | {"test": reviews[1][:45], "text_model": text_model}
    again = svdstack.run(**more, **QUICK, workspace=run.workspace.root)
    assert any("295 distinct texts, 290 of them from the cache" in n for n in again.record.notes)


def test_the_saved_model_predicts_as_the_run_did_and_holds_no_text(run, data):
    model, rows = svdstack.load(run.model_file), data["test"].drop(columns="rating")
    assert model.members["text-ridge"].projections[0].axes.shape == (1, 32)
    submitted = pd.read_csv(run.submission)["rating"]
    np.testing.assert_allclose(model.predict(rows), submitted, atol=1e-4)
    assert model.predict(rows[7:8]) == model.predict(rows)[7]
    assert b"superb" not in b"".join(members_of(run.model_file).values())
    assert model.ratings.pairs.context["review"].vectors.shape == (0, 32)
    needed = (run.mlflow_model / "requirements.txt").read_text().split()
    assert f"sentence-transformers=={library.__version__}" in needed


def test_loading_needs_no_library_and_predicting_says_how_to_install_it(run):
    script = (
        "import sys; sys.modules['sentence_transformers'] = None\n"
        "import svdstack, pandas as pd\n"
        "model = svdstack.load(sys.argv[1]); print('torch' in sys.modules)\n"
        "model.predict(pd.DataFrame({'user': [1], 'item': 1, 'place': 'home', 'review': 'good'}))"
    )
    done = subprocess.run([sys.executable, "-c", script, run.model_file], capture_output=True)
    assert done.stdout.strip() == b"False"
    assert (
        b'InputError: A text model needs sentence-transformers, which `pip install ".[text]"'
        in done.stderr
    )


def test_a_saved_model_refuses_a_text_model_that_is_gone_or_changed(data, workspace, tmp_path):
    folder = write_model(tmp_path / "model", seed=1)
    settings = QUICK | {"models": "text-ridge", "set": {}, "text_model": folder}
    model = svdstack.load(svdstack.run(**data, **settings, workspace=workspace).model_file)
    shutil.rmtree(folder)
    with pytest.raises(InputError, match="no such folder"):
        model.predict(data["test"])
    write_model(folder, seed=2)
    with pytest.raises(InputError, match="no longer the one"):
        model.predict(data["test"])


def test_a_models_own_code_is_not_run(text_model, tmp_path):
    folder = shutil.copytree(text_model, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Pooling: ...")
    modules = json.loads((folder / "modules.json").read_text())
    modules[-1]["type"] = "own.Pooling"
    (folder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(InputError, match="own code is never run"):
        TextEncoder(str(folder), download=True)
    assert not (tmp_path / "ran").exists()


def test_a_saved_name_is_not_downloaded():
    with pytest.raises(InputError, match="A saved model downloads nothing"):
        TextEncoder("nobody/no-such-model", download=False)


def test_a_folder_with_no_model_and_data_with_no_text_are_refused(data, workspace, tmp_path):
    with pytest.raises(InputError, match="cannot be loaded"):
        svdstack.run(**data, text_model=tmp_path, workspace=workspace)
    with pytest.raises(InputError, match="needs a column of text"):
        svdstack.run(**data, context=False, text_model=tmp_path, workspace=workspace)


def test_a_toml_files_folder_is_relative_to_it_and_a_name_stays(save, tmp_path):
    (tmp_path / "encoder").mkdir()
    paths = [
        save(f"text-model = '{name}'", f"{n}.toml") for n, name in enumerate(["encoder", "a/b"])
    ]
    assert [read_config(path)["text_model"] for path in paths] == [tmp_path / "encoder", "a/b"]


def test_a_side_tables_text_is_encoded_for_lists(text_model, command, workspace, tmp_path):
    rows, items = catalogue()
    rows.to_csv(train := tmp_path / "train.csv", index=False)
    items[["item", "title"]].to_csv(titles := tmp_path / "items.csv", index=False)
    outcome = command(
        *("run", "--train", train, "--item-features", titles, "--text-model", text_model),
        *("--metric", "recall@5", "--models", "content,content-als", "--trials", 0),
        *("--set", "content-als.n_factors=8", "--folds", 2),
        *("--workspace", workspace, "--name", "titles"),
    )
    assert "Encoding: 120 texts" in outcome.stderr
    model = svdstack.load(workspace / "models" / "titles.svdstack")
    assert share_on_topic(model.recommend(n=5, items=range(N_OLD, N_ITEMS))) > 0.9
