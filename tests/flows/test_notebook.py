"""The example notebook in a real kernel, and what a notebook's user sees."""

import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[2] / "flows" / "notebook.ipynb"
MORE = {
    "quiet": "_ = svdstack.blend(first, progress=False)",
    "refused": 'svdstack.run(train="nowhere.csv")',
    "stopped": """
import os, signal
from sklearn.dummy import DummyRegressor

class Stopper(DummyRegressor):
    def fit(self, X, y):
        os.kill(os.getpid(), signal.SIGINT)
        return super().fit(X, y)

svdstack.run(train=TRAIN, models=[svdstack.Member("stopper", Stopper())], threads=1)
""",
}


class Watcher(NotebookClient):
    """Keeps each state of a display, of which a notebook has only the last."""

    def process_message(self, msg, cell, cell_index):
        if msg["msg_type"] == "update_display_data":
            self.nb.metadata.setdefault("drawn", []).append(msg["content"]["data"]["text/html"])
        return super().process_message(msg, cell, cell_index)


@pytest.fixture(scope="module")
def executed(files, new_workspace):
    folder, notebook = new_workspace(), nbformat.read(NOTEBOOK, 4)
    shutil.copytree(files.train.parent, folder / "features" / "svdstack-demo")
    for name, source in MORE.items():
        tags = {"tags": ["raises-exception"] * (name != "quiet")}
        notebook.cells.append(nbformat.v4.new_code_cell(source, metadata=tags))
    return Watcher(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()


def outputs(notebook, words):
    (cell,) = [cell for cell in notebook.cells if cell.cell_type == "code" and words in cell.source]
    return cell.outputs


def test_a_run_shows_live_progress_and_then_its_table(executed):
    notes, result = (one.data["text/html"] for one in outputs(executed, 'name="first"'))
    assert ("3 random folds" in notes, "<progress" in notes) == (True, False)
    assert any("<b>Training</b> <progress value=" in html for html in executed.metadata["drawn"])
    assert all(
        cell in result for cell in ("<th>CV RMSE", "<td>svdpp-dual", "<td>blend", "first.csv")
    )


def test_the_other_cells_show_their_results_and_no_stray_text(executed):
    for words, expected in {
        "show_report": "Members against the blend",
        "out_of_fold": "<th>svdpp-dual</th>",
        "item_factors": "<th>factor_0</th>",
        "second.table": "<td>boosted</td>",
        "compare": "95% interval",
        "leaderboard": "<td>both</td>",
    }.items():
        assert expected in "".join(outputs(executed, words)[-1].data.values())
    streams = [one for cell in executed.cells for one in cell.get("outputs", []) if "text" in one]
    assert [one.name for one in streams] == ["stdout"]
    assert outputs(executed, MORE["quiet"]) == []


@pytest.mark.parametrize(("name", "said"), [("refused", "nowhere.csv"), ("stopped", "resumes")])
def test_bad_input_and_an_interrupt_take_one_line(executed, name, said):
    (line,) = outputs(executed, MORE[name])[-1].traceback
    assert said in line
