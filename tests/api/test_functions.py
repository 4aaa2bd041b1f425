"""The commands as functions, with DataFrames in and out."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import lookalike
from lookalike import LookalikeError
from lookalike.data.class_names import ClassNames
from lookalike.data.split_file import read_split

pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def frame(table, monkeypatch):
    monkeypatch.chdir(table.parent)
    return pd.read_csv(table).assign(age=61.0, remark="Confidential")


def test_a_run_from_a_frame_is_that_of_its_file_and_stores_no_other_column(frame, table, quick, tmp_path):
    renamed = frame.rename(columns={"label": "dx"}).set_index("path")
    model = lookalike.run(renamed, tmp_path / "frame", label="dx", keep_columns="age", **quick)
    other = lookalike.run(table, out=tmp_path / "file", **quick)
    assert read_split(model.path / "split.csv") == read_split(other.path / "split.csv")
    assert model.metrics["recall_at_1"] == other.metrics["recall_at_1"] == lookalike.evaluate(model)["recall_at_1"]
    assert not [file for file in model.path.rglob("*") if file.is_file() and b"Confidential" in file.read_bytes()]

    found = model.search(frame["path"][:2], 3).to_frame()
    assert found["age"].tolist() == ["61"] * 6
    scores = model.metrics.to_frame().set_index(["protocol", "system", "metric"])
    own = scores.loc["against_each_other", "model", "recall_at_1"]
    assert [own["value"], own["low"], own["high"]] == [
        model.metrics["recall_at_1"],
        *model.metrics["intervals"]["recall_at_1"],
    ]
    assert scores.loc["predict", "model", "auroc"]["value"] == model.metrics["auroc"]
    answers = lookalike.predict(model, frame[:5]).to_frame()
    pd.testing.assert_frame_equal(answers.drop(columns="path"), model.predict(frame["path"][:5]).to_frame())
    assert len(model.index(frame, include_held_out=True)["added"]) == sum(
        one.split != "train" for one in read_split(model.path / "split.csv").cases
    )
    with pytest.raises(LookalikeError, match="Give it again"):
        lookalike.run(out=model.path, resume=True)


def test_a_missing_value_leaves_whole_numbers_whole(frame, tmp_path):
    grades = pd.DataFrame({"path": frame["path"], "label": np.r_[np.nan, np.arange(len(frame) - 1) % 2]})
    facts = lookalike.inspect(frame[["path"]], tmp_path / "page.html", join=grades)
    assert facts["classes"] == {"0": 60, "1": 59}


@pytest.mark.parametrize(
    "call",
    [
        lambda frame, out: lookalike.train(frame, out, label="missing"),
        lambda frame, out: lookalike.train(frame, out, label=frame["remark"]),
        lambda frame, out: lookalike.run(frame.to_dict("records"), out),
        lambda frame, out: lookalike.run(frame["remark"], out),
        lambda frame, out: lookalike.inspect(frame[:0]),
        lambda frame, out: lookalike.compare(frame.to_numpy(), out),
    ],
)
def test_no_error_shows_a_row(frame, tmp_path, call):
    with pytest.raises(LookalikeError) as refusal:
        call(frame, tmp_path / "out")
    assert "Confidential" not in str(refusal.value)


def test_a_script_without_a_guard_compares_a_frame(table, quick, tmp_path):
    (tmp_path / "script.py").write_text(
        "import lookalike, pandas\n"
        f"result = lookalike.compare(pandas.read_csv({str(table)!r}), {str(tmp_path / 'out')!r}, methods='single',"
        f" seeds=1, vary={{'loss': ['supcon', 'margin']}}, **{quick!r})\n"
        f"result.to_frame().to_csv({str(tmp_path / 'rows.csv')!r})\n"
    )
    subprocess.run([sys.executable, tmp_path / "script.py"], check=True, cwd=table.parent)
    rows = pd.read_csv(tmp_path / "rows.csv")
    assert rows["name"].tolist() == ["untrained", "single loss=supcon", "single loss=margin"]
    assert rows["recall_at_1"].between(0, 1).all()


def test_a_columns_cells_in_place_of_its_name_are_not_printed(table, tmp_path):
    with pytest.raises(lookalike.LookalikeError, match="by its name") as refusal:
        lookalike.train(table, tmp_path, group=["MRN-1", "MRN-2"])
    assert "MRN" not in str(refusal.value)


def test_a_frame_without_pandas_names_the_fix(finished_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(lookalike.LookalikeError, match="pip install pandas"):
        lookalike.load(finished_run).metrics.to_frame()


def test_a_prediction_says_that_its_table_needs_pandas(finished_run, pictures, monkeypatch):
    answer = lookalike.load(finished_run).predict(pictures[0])
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(LookalikeError, match="pip install pandas"):
        answer.to_frame()


def test_a_model_folder_plots_its_class_names_and_one_unfamiliar_frame_is_singular(own_run, pictures, tmp_path, capfd):
    model, loop, plot = own_run / "model", tmp_path / "loop.tif", tmp_path / "timeline.svg"
    ClassNames([(lookalike.load(model).classes[0], "Spelt out")]).write(model)
    frame = Image.open(pictures[0]).convert("RGB")
    frame.save(loop, save_all=True, append_images=[frame, Image.effect_noise(frame.size, 200).convert("RGB")])
    lookalike.predict(model, loop, plot=plot)
    assert "Spelt out" in plot.read_text(encoding="utf-8")
    assert "1 frame or image is unlike the training images, so it gets no prediction" in capfd.readouterr().err


def test_a_prompt_for_many_images_is_refused_without_quoting_the_table(finished_run, frame, tmp_path, monkeypatch):
    monkeypatch.setattr("lookalike.segment.prompts.PromptedOutliner", lambda *_: None)
    with pytest.raises(LookalikeError, match="belongs to one image") as refusal:
        lookalike.load(finished_run).segment.predict(frame, tmp_path / "masks", box=(0, 0, 1, 1))
    assert "Confidential" not in str(refusal.value) and "rows x" not in str(refusal.value)
