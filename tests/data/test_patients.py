import csv

import numpy as np
import pytest
from helpers import read, touch, write_dicom

from lookalike.data import reading
from lookalike.data.patients import known_forms, pseudonym
from lookalike.data.split_file import read_split
from lookalike.storage.spreadsheet import read_csv


def groups(dataset):
    return [one.group for one in dataset.cases]


def small_table(folder, title):
    touch(folder, "1.png", "2.png")
    (folder / "t.csv").write_text(f"path,label,{title},mrn,visit,age\n1,a,ID7,id7,ID7_a,50\n2,b,ID8,id8,ID8_a,60\n")
    return folder / "t.csv"


@pytest.mark.parametrize("title", ["PatientID", "patient_id", "Patient ID", "PATIENT-ID"])
@pytest.mark.parametrize("asked", ["PatientID", "patient_id", None])
def test_a_column_gives_the_hash_that_dicom_files_give(title, asked, tmp_path, capfd):
    for patient in ("ID7", "ID8"):
        write_dicom(tmp_path / f"dicom/a/{patient}.dcm", np.zeros((4, 4), np.uint8), PatientID=patient)
    from_files = groups(read(tmp_path / "dicom", group=asked))
    assert "by DICOM's PatientID" in capfd.readouterr().err
    assert groups(read(small_table(tmp_path, title), group=asked)) == from_files == [pseudonym("ID7"), pseudonym("ID8")]
    assert f"by the column {title}" in capfd.readouterr().err


def test_a_joined_column_is_hashed_and_a_hash_is_not_hashed_again(tmp_path):
    (tmp_path / "second.csv").write_text(f"path,patient_id\n1,ID7\n2,{pseudonym('ID8')}\n")
    dataset = read(small_table(tmp_path, "other"), group="PatientID", join=str(tmp_path / "second.csv"))
    assert groups(dataset) == [pseudonym("ID7"), pseudonym("ID8")]


@pytest.mark.parametrize("group", ["none", "lesion"])
def test_a_kept_column_of_patients_is_hashed_whatever_the_groups(group, tmp_path):
    dataset = read(small_table(tmp_path, "lesion"), group=group, keep_columns="mrn")
    assert groups(dataset) == (["", ""] if group == "none" else ["ID7", "ID8"])
    assert dataset.kept[tmp_path / "1.png"] == {"mrn": pseudonym("id7")}


def test_kept_columns_that_hold_the_ids(tmp_path):
    dataset = read(small_table(tmp_path, "patient_id"), group="PatientID", keep_columns="patient_id,mrn,visit,age")
    hashed = pseudonym("ID7")
    assert dataset.kept[tmp_path / "1.png"] == {"patient_id": hashed, "mrn": hashed, "visit": "ID7_a", "age": "50"}
    (warning,) = dataset.warnings
    assert "visit contains the patient ids" in warning


def test_a_patients_missing_folder_is_named_by_its_line(tmp_path):
    touch(tmp_path, "ID7/1.png")
    (tmp_path / "t.csv").write_text("patient_id,label\nID7,a\nID8,b\n")
    assert list(read(tmp_path / "t.csv", group="PatientID").skipped) == ["line 3"]


def test_an_id_and_its_hash_are_one_patient():
    a, b, c = map(pseudonym, "abc")
    assert known_forms([a, "b", c, "d", ""], ["A", b, "d", ""]) == {a: "A", "b": b}


@pytest.fixture
def cases(table, tmp_path):
    """Writes some rows of the generated table, with ids that are easy to find."""
    rows = [
        {"path": table.parent / row["path"], "label": row["label"], "patient_id": f"SECRET{number // 2}"}
        for number, row in enumerate(read_csv(table))
    ]

    def write(name, chosen):
        with (tmp_path / name).open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows[chosen])
        return tmp_path / name

    return write


def test_no_file_of_a_run_holds_an_id(cases, quick_flags, command, tmp_path, no_plots, pictures):
    run, flags = tmp_path / "run", ["--keep-columns", "patient_id", *quick_flags]
    command("run", cases("first.csv", slice(0, None, 2)), "-o", run, *flags, "--json").json()
    command("index", run, cases("later.csv", slice(1, None, 2)), "--json").json()
    assert [file for file in run.rglob("*") if file.is_file() and b"SECRET" in file.read_bytes()] == []

    def found(*options):
        return {row["group"] for row in command("search", run, pictures[0], "-k", 120, *options, "--json").json()}

    patient = pseudonym("SECRET3")
    assert found("--where", "patient_id=SECRET3") == found("--where", "group=secret3") == {patient}
    assert found() - found("--exclude-group", "SECRET3") == {patient}
    assert command("remove", run, "--group", "SECRET3").code == 0
    assert patient not in found()


def test_a_run_that_stored_the_ids_themselves_goes_on(cases, quick_flags, command, tmp_path, monkeypatch, pictures):
    run, first, later = tmp_path / "run", cases("first.csv", slice(0, None, 2)), cases("later.csv", slice(1, None, 2))
    flags = ["--group", "PatientID", "--keep-columns", "patient_id", *quick_flags]
    with monkeypatch.context() as patch:
        patch.setattr("lookalike.data.groups.hashes_of", lambda ids, kind: {})  # As earlier releases did.
        patch.setattr(reading, "hash_kept_columns", lambda dataset: None)
        assert command("train", first, "-o", run, *flags).code == 0
        command("index", run, first, "--json").json()
    homes = {one.group: one.split for one in read_split(run / "split.csv").cases}
    assert "SECRET0" in homes

    assert command("train", first, "-o", run, "--resume").code == 0
    assert "These data leak." in command("evaluate", run, later).err
    assert not command("index", run, first, "--json").json()["updated"]
    command("index", run, later, "--json").json()
    assert command("search", run, pictures[0], "--where", "patient_id=SECRET0", "--json").json()
    assert {row["group"] for row in command("search", run, pictures[0], "-k", 120, "--json").json()} == set(homes)

    grown = tmp_path / "grown"
    assert command("train", later, "-o", grown, "--group", "PatientID", "--split-from", run, *quick_flags).code == 0
    splits = {one.group: one.split for one in read_split(grown / "split.csv").cases}
    assert splits == {pseudonym(patient): split for patient, split in homes.items()}

    monkeypatch.setenv("LOOKALIKE_PATIENT_KEY", "another key")
    assert "another key" in command("inspect", later, "--group", "PatientID", "--split-from", grown).err
