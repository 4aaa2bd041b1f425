"""Missing values and decimal commas in label cells, as pandas, NumPy, R and spreadsheets write them."""

import json

import numpy as np
import pandas
import pytest
import torch
from helpers import read, touch

from lookalike.api.arguments import data_path

VECTORS = np.array([[1, 0, np.nan, 0], [0, 1, 0, 1], [np.nan, np.nan, 1, 0], [0, 0, 0, 0], [np.nan] * 4])
LABELS = ["0|2?", "1|3", "2|0?|1?", "No Finding"]


def with_missing(vector, missing, number=int):
    return [missing if np.isnan(value) else number(value) for value in vector]


def labels_of_frame(folder, cells, **options):
    touch(folder, *(names := [f"{number}.png" for number in range(len(cells))]))
    frame = pandas.DataFrame(
        {"path": [str(folder / name) for name in names], "label": pandas.Series(cells, dtype=object)}
    )
    with data_path(frame, {}) as source:
        return [case.label for case in read(source, **options).cases]


def labels_of_text(folder, header, rows, **options):
    touch(folder, *(f"{number}.png" for number in range(len(rows))))
    (folder / "t.csv").write_text("\n".join([f"path;{header}", *(f"{n}.png;{row}" for n, row in enumerate(rows))]))
    return [case.label for case in read(folder / "t.csv", **options).cases]


@pytest.mark.parametrize(
    "cell",
    [
        lambda vector: vector,
        lambda vector: vector.astype(np.float32),
        lambda vector: tuple(vector),
        torch.tensor,
        lambda vector: with_missing(vector, None),
        lambda vector: with_missing(vector, pandas.NA, bool),
        lambda vector: pandas.array(with_missing(vector, None), "Int64"),
        str,
        lambda vector: str(vector.tolist()),
        lambda vector: str(tuple(vector.tolist())),
        lambda vector: str(with_missing(vector, None)),
        lambda vector: json.dumps(with_missing(vector, None, bool)),
        lambda vector: f"c({', '.join(with_missing(vector, 'NA', '{:.0f}'.format))})",
    ],
)
def test_a_missing_value_in_a_vector_is_an_unknown_finding(tmp_path, cell):
    assert labels_of_frame(tmp_path, list(map(cell, VECTORS))) == LABELS


def test_a_vector_keeps_its_positions_when_every_row_lacks_one_value(tmp_path):
    assert labels_of_frame(tmp_path, [[np.nan, 1, 0], [0, np.nan, 1]]) == ["1|0?", "2|1?"]
    assert labels_of_frame(tmp_path, [[np.nan, 1, 0], [0, np.nan, 1]], blank="absent") == ["1", "2"]


def test_padding_in_a_list_of_findings_is_no_finding(tmp_path):
    assert labels_of_frame(tmp_path, [["a", None], ["a", "b"], [np.nan]]) == ["a", "a|b", "No Finding"]
    assert labels_of_frame(tmp_path, [[3, np.nan], [3, 7]]) == ["3", "3|7"]


@pytest.mark.parametrize("missing", ["NA", "NaN", "N/A", "<NA>", "NULL", "."])
def test_a_missing_number_is_a_blank_cell(tmp_path, missing):
    rows = [f"1;{missing}", "TRUE;TRUE", "0;0", f"{missing};{missing}"]
    assert labels_of_text(tmp_path, "Mass;Edema", rows, label="Mass,Edema") == [
        "Mass|Edema?",
        "Edema|Mass",
        "No Finding",
    ]
    assert labels_of_text(tmp_path, "label", ["0", missing, "1"]) == ["0", "1"]
    assert labels_of_text(tmp_path, "label", ["low", missing, "high"], grades="low,high") == ["low", "high"]
    assert labels_of_text(tmp_path, "label", ["EU", missing]) == ["EU", missing]


def test_grades_may_have_a_decimal_comma(tmp_path, capfd):
    rows = ["0", "0,5", "0,50", ".5", "1,0", "1,5", "5", "10"]
    labels = labels_of_text(tmp_path, "label", rows, grades="0,0.5,1,1.5,5,10")
    assert labels == ["0", "0.5", "0.5", "0.5", "1", "1.5", "5", "10"]
    assert "findings" not in capfd.readouterr().err
