"""Findings and grades: as they are read, how alike they make two cases, and how they are split and drawn."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas
import pytest
from helpers import read, touch

from lookalike.data.dataset import SPLITS, Case, Dataset
from lookalike.data.labels import Findings, Grades
from lookalike.data.labels.text import as_text
from lookalike.data.sampling import BalancedSampler, BatchSettings
from lookalike.data.settings import DataSettings
from lookalike.data.splits import assign_splits, check_classes
from lookalike.data.tables.findings import listed_findings, lists_findings
from lookalike.errors import LookalikeError
from lookalike.io import tables

FINDINGS, GRADES = Findings(), Grades(("none", "mild", "moderate", "severe"))
CLEAN = ["Effusion|Mass", "Mass", "No Finding", "Effusion|Mass"]


@pytest.fixture
def labels_of(tmp_path):
    def labels(title, cells, **options):
        touch(tmp_path, *(f"{row}.png" for row in range(len(cells))))
        rows = [f"path\t{title}", *(f"{row}.png\t{cell}" for row, cell in enumerate(cells))]
        (tmp_path / "t.tsv").write_text("\n".join(rows), encoding="utf-8")
        dataset = read(tmp_path / "t.tsv", **options)
        return dataset.labels().tolist(), dataset.kind.name

    return labels


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["Mass|Effusion", "Mass", "No Finding", "Effusion | Mass|Mass|"], {}),
        (["Mass;Effusion", "Mass", "no findings", "Effusion; Mass"], {"label_separator": ";"}),
        (["Mass Effusion", "Mass", "No Finding", "Effusion  Mass"], {"label_separator": " "}),
        (["Mass, Effusion", "Mass", "", "Effusion,Mass"], {"label_separator": ",", "blank": "absent"}),
        (["['Mass', 'Effusion']", "['Mass']", "[]", "['Effusion' 'Mass']"], {}),
        (['["Mass","Effusion"]', '["Mass"]', '["No Finding"]', '["Effusion", "Mass"]'], {}),
        (["{'Mass', 'Effusion'}", "{'Mass'}", "set()", "{'Effusion', 'Mass'}"], {}),
        (["[Mass, Effusion]", "[Mass]", "[]", "[Effusion, Mass]"], {}),
    ],
)
def test_findings_in_a_cell_read_alike(labels_of, cells, options):
    assert labels_of("label", cells, **options) == (CLEAN, "findings")


def test_columns_of_marks_read_as_a_list_does(labels_of):
    cells = ["1\t1", "1.0\t0", "0\tno", "TRUE\tx"]
    assert labels_of("Mass\tEffusion", cells, label="Mass,Effusion") == (CLEAN, "findings")
    assert labels_of("a\tb", ["1\t0", "0\t1"], label="a,b") == (["a", "b"], "classes")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["a|b?", "b|a?", "No Finding", "b?"]),
        ({"uncertain": "present"}, ["a|b", "b|a?", "No Finding", "b?"]),
        ({"uncertain": "absent", "blank": "absent"}, ["a", "b", "No Finding", "No Finding", "No Finding"]),
    ],
)
def test_chexperts_marks_are_unknown_unless_counted(labels_of, options, expected):
    cells = ["\t1.0\t-1.0", "\t\t1.0", "1.0\t\t", "\t0.0\t", "\t\t"]
    assert labels_of("No Finding\ta\tb", cells, label="No Finding,a,b", **options) == (expected, "findings")


@pytest.mark.parametrize(
    ("title", "cells", "options", "cause"),
    [
        ("label", ["a|b", "A"], {}, "differ only in case"),
        ("label", ["a|b", "a"], {"grades": "a,b"}, "several findings"),
        ("label", ["a|b", "a"], {"findings": False}, "several findings"),
        ("label", ["a|b", "None"], {}, "may mean that there is none"),
        ("label", ["a|b", "#N/A"], {"blank": "absent"}, "#N/A"),
        ("a\tb", ["1\t1", "2\t0"], {"label": "a,b"}, "line 3: a is '2'"),
        ("label", ["0", "1", "5"], {"grades": "0,1,2"}, "none of the grades 0, 1, 2: 5"),
        ("label", ["0", "1"], {"grades": "0,1,1.0"}, "different classes"),
    ],
)
def test_what_is_ambiguous_is_refused(labels_of, title, cells, options, cause):
    with pytest.raises(LookalikeError, match=cause):
        labels_of(title, cells, **options)


def test_rows_of_marks_in_one_cell_are_not_taken_for_names(labels_of):
    assert labels_of("label", ["[0, 1, 1]", "[1. 0. -1.]"]) == (["1|2", "0|2?"], "findings")
    assert labels_of("label", ["[0, 1, 0]", "[1, 0, 0]"])[1] == "classes"


def test_a_placeholder_is_no_finding_and_no_label(labels_of):
    assert labels_of("label", ["a|b", "?", "NaN", "a"], blank="absent")[0] == ["a|b", "a"]


def test_a_row_without_a_partner_is_not_a_normal_one(labels_of, tmp_path):
    (tmp_path / "j.csv").write_text("study,a,b\ns0,1,1\ns1,,\n")
    options = {"join": str(tmp_path / "j.csv"), "join_on": "study", "label": "a,b", "blank": "absent"}
    assert labels_of("study", ["s0", "s1", "s2"], **options)[0] == ["a|b", "No Finding"]


def test_one_column_with_minus_one_gets_a_warning(labels_of, capsys):
    assert labels_of("Edema", ["1", "0", "-1"], label="Edema")[1] == "classes"
    assert "--uncertain unknown" in capsys.readouterr().err
    assert labels_of("Edema", ["1", "0", "-1"], label="Edema", uncertain="unknown")[0] == ["Edema", "No Finding"]


def test_a_data_frames_lists_are_findings():
    cells = [list(np.array(["7", "3"])), np.array([3.0, 7.0]), {3, 7}, [np.int64(7), None, 3]]
    texts = [row[0] for row in tables.as_text(pandas.DataFrame({"label": cells}))[1:]]
    assert lists_findings(texts) and set(listed_findings(texts, DataSettings(source="")).values()) == {"3|7", ""}


def test_an_unknown_finding_does_not_vote():
    assert FINDINGS.votes(["a|b", "a|b?", "b?"]) == [("a", 2 / 3), ("b", 1), ("No known finding", 1 / 3)]


def test_findings_that_are_never_absent_are_refused():
    dataset = Dataset([Case(Path(), text) for text in ["a|b?", "b|a?", "a|b"] * 3], kind=FINDINGS)
    with pytest.raises(LookalikeError, match="--blank absent"):
        check_classes(dataset, "t.csv")


def test_grades_take_the_spelling_and_order_of_the_option(labels_of):
    assert labels_of("label", ["Mild", "2.0", "none"], grades="none,mild,2") == (["mild", "2", "none"], "grades")
    assert GRADES.classes(["severe", "none", "mild", ""]) == ["none", "mild", "severe"]


@pytest.mark.parametrize(("classes", "is_suggested"), [("0123", True), ("01", False), ("123", False), ("013", False)])
def test_grades_are_suggested_for_the_numbers_from_zero(classes, is_suggested, capsys):
    check_classes(Dataset([Case(Path(), label) for label in classes * 2]), "t.csv")
    assert (f"--grades {','.join(classes)}" in capsys.readouterr().err) == is_suggested


def test_relevance_is_the_overlap_of_what_is_known():
    rng = np.random.default_rng(0)
    marks = rng.choice([1, 0, -1], (60, 4), p=[0.25, 0.55, 0.2])
    present, unknown = ([{"abcd"[one] for one in np.flatnonzero(row == mark)} for row in marks] for mark in (1, -1))
    labels = FINDINGS.numbered(list(map(as_text, present, unknown)))
    for (a, b), found in np.ndenumerate(labels.relevance(labels)):
        ours, theirs = present[a] - unknown[b], present[b] - unknown[a]
        expected = len(ours & theirs) / len(ours | theirs) if ours | theirs else np.nan
        np.testing.assert_allclose(
            found, expected if present[a] | present[b] | unknown[a] | unknown[b] else 1, rtol=1e-6
        )


def test_relevance_falls_with_the_distance_even_if_a_grade_is_missing():
    labels = GRADES.numbered(["none", "mild", "severe"], ["none", "mild", "severe"])
    np.testing.assert_allclose(labels.relevance(labels), np.array([[3, 2, 0], [2, 3, 1], [0, 1, 3]]) / 3, atol=1e-6)


def test_the_expected_grade_and_a_differential_without_gaps():
    probabilities = np.array([[0.5, 0.0, 0.5, 0.0], [0.0, 0.0, 0.25, 0.75]])
    assert GRADES.differential(probabilities, np.full(4, 0.2)).tolist() == [[1, 1, 1, 0], [0, 0, 1, 1]]
    assert GRADES.expected_grade(probabilities, GRADES.grades).tolist() == [1, 2.75]
    assert Grades(("6", "7", "8", "9")).expected_grade(probabilities, "6789").tolist() == [7, 8.75]


def test_filters_know_single_findings_and_the_order_of_grades():
    labels = ["", "a", "a|b", "b|a?", "No Finding"]
    assert FINDINGS.passing(labels, "=", "A") == ["a", "a|b"]
    assert FINDINGS.passing(labels, "=", "b|a") == ["a|b"]
    assert FINDINGS.passing(labels, "!=", "a") == ["No Finding"]
    assert GRADES.passing(["", "mild", "moderate", "none", "severe"], ">=", "Moderate") == ["moderate", "severe"]


@pytest.fixture(scope="module")
def patients():
    rng, rates = np.random.default_rng(0), {"common": 0.5, "usual": 0.2, "rare": 0.04}
    texts = [as_text(name for name, rate in rates.items() if rng.random() < rate) for _ in range(1500)]
    return [Case(Path(str(row)), text, str(row // 3)) for row, text in enumerate(texts)]


def test_a_split_keeps_groups_whole_and_balances_each_finding(patients):
    assign_splits(dataset := Dataset(list(patients), kind=FINDINGS), DataSettings(source="t"))
    assert len({(one.group, one.split) for one in dataset.cases}) == 500
    for name in dataset.classes():
        counts = Counter(one.split for one in dataset.cases if name in one.label)
        np.testing.assert_allclose([counts[split] / counts.total() for split in SPLITS], [0.7, 0.1, 0.2], atol=0.03)


def test_batches_favour_rare_findings(patients):
    labels, rng = Dataset(patients, kind=FINDINGS).numbered(), np.random.default_rng(0)
    sampler = BalancedSampler(np.arange(len(patients)), labels.numbers, BatchSettings())
    is_rare = labels.have(labels.names.index("rare"))
    assert np.mean([is_rare[sampler.draw(rng)] for _ in range(50)]) > 2 * is_rare.mean()
