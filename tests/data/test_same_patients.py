"""Equal ids in a run and in other data."""

from dataclasses import replace

import pytest
from helpers import read, touch

from lookalike.data.patients import rename_coinciding_groups, warn_of_equal_ids, warn_of_mixed_groups


def clinic(folder, ids, title="patient_id", **settings):
    touch(folder, *(f"{n}.png" for n in range(12)))
    rows = "".join(f"{n}.png,{'ab'[n % 2]},{ids.format(n // 2)}\n" for n in range(12))
    (folder / "t.csv").write_text(f"path,label,{title}\n{rows}")
    return read(folder / "t.csv", **settings)


def shared_patients(known, other):
    return len({one.group for one in rename_coinciding_groups(known, other)} & {one.group for one in other.cases})


@pytest.mark.parametrize("title", ["patient_id", "lesion_id"])
@pytest.mark.parametrize(
    ("ids", "folder", "same_patients", "shared"),
    [
        ("PQX00{}", "two", None, 0),
        ("{}", "two", None, 0),
        ("PQX00{}", "two", True, 6),
        ("PQX00{}", "one/later", None, 6),
        ("483920{}", "two", None, 6),
        ("483920{}", "two", False, 0),
    ],
)
def test_running_numbers_need_more_evidence(ids, folder, same_patients, shared, title, tmp_path):
    known, other = (
        clinic(tmp_path / "one", ids, title),
        clinic(tmp_path / folder, ids, title, same_patients=same_patients),
    )
    assert shared_patients(known.cases, other) == shared
    assert any("--same-patients" in text for text in other.warnings) == (not shared and same_patients is None)


def test_one_shared_picture_shows_that_the_ids_are_the_same(tmp_path):
    known, other = clinic(tmp_path / "one", "P{}"), clinic(tmp_path / "two", "P{}")
    for dataset in (known, other):
        dataset.cases[0] = replace(dataset.cases[0], digest="same")
    assert shared_patients(known.cases, other) == 6


def test_a_gallery_says_when_one_id_may_be_two_patients(tmp_path, capfd):
    known = clinic(tmp_path / "one", "P{}")
    warn_of_equal_ids(known.cases, known)
    warn_of_mixed_groups(["P1"], [("P1", {"a.csv"}), ("P1", {"a.csv", "b.csv"}), ("P2", {"c.csv"})])
    assert "Warning" not in capfd.readouterr().err
    warn_of_equal_ids(known.cases, clinic(tmp_path / "two", "P{}"))
    warn_of_mixed_groups(["P1"], [("P1", {"a.csv"}), ("P1", {"b.csv"})])
    said = " ".join(capfd.readouterr().err.split())
    assert "6 of these ids also occur" in said and "several sources: a.csv, b.csv" in said
