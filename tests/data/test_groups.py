"""The groups that are found when none are named."""

import numpy as np
import pytest
from helpers import read, touch, write_dicom
from pydicom.uid import CTImageStorage

from lookalike.config.request import overrides_of
from lookalike.data.patients import hash_kind, hashes_among, pseudonym
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.data.splits import assign_splits
from lookalike.errors import LookalikeError


def table_with(folder, **columns):
    rows = list(zip(*columns.values(), strict=True))
    touch(folder, *(f"{number}.png" for number in range(len(rows))))
    lines = [f"{number}.png,{'ab'[number % 2]},{','.join(row)}" for number, row in enumerate(rows)]
    (folder / "t.csv").write_text("\n".join([f"path,label,{','.join(columns)}", *lines]))
    return folder / "t.csv"


def partition(dataset):
    """A letter for each group in turn, and a dot for an image without one."""
    letters = {"": "."}
    return "".join(letters.setdefault(one.group, chr(ord("a") + len(letters) - 1)) for one in dataset.cases)


def dicom_files(folder, patient, study="1.2.{p}"):
    """Four patients with two series of two files. The templates have the fields `p`, and `n` for the file."""
    for n in range(16):
        tags = {"PatientID": patient.format(p=n // 4, n=n), "StudyInstanceUID": study.format(p=n // 4)}
        file = folder / "ab"[n // 8] / f"{n:02d}.dcm"
        place = {"SeriesInstanceUID": f"1.3.{n // 2}", "InstanceNumber": n, "SOPClassUID": CTImageStorage}
        place |= {"ImagePositionPatient": [0, 0, n], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "Modality": "CT"}
        write_dicom(file, np.full((4, 4), n, np.uint8), **tags, **place)
    return folder


@pytest.mark.parametrize(
    ("title", "kind"),
    [
        *((title, "patient") for title in ("patient_id", "Patient ID", "PatientID", "subject", "MRN", "Patient #")),
        *((title, "patient") for title in ("participant_id", "patient.no", "USUBJID", "anon_patient_id")),
        *((title, None) for title in ("lesion_id", "lesion", "study_id", "Case No", "slide_id")),
        *((title, "patient") for title in ("patient_nbr", "Patienten-ID", "hospital_number", "donor", "animal_id")),
        *((title, "patient") for title in ("RID", "eid", "patient_ref", "patient_pseudonym", "patients")),
        *((title, None) for title in ("nodule_id", "scan_id", "volume_id", "eye_id")),
        ("StudyInstanceUID", "study"),
        ("AccessionNumber", "study"),
    ],
)
def test_a_column_of_ids_is_found_and_stored_as_if_it_were_named(title, kind, tmp_path, capfd):
    dataset = read(table := table_with(tmp_path, **{title: ["k1", "k1", "k2", "k3"]}))
    assert (partition(dataset), hash_kind(dataset.cases[0].group)) == ("aabc", kind)
    assert f"by the column {title}." in capfd.readouterr().err
    assert dataset.cases == read(table, group=title).cases
    assert partition(read(table, group="none")) == "...."


@pytest.mark.parametrize("title", ["patient_age", "lesion_type", "study_date", "Patient Sex", "image_no", "inpatient"])
def test_other_columns_are_no_groups(title, tmp_path):
    assert not read(table_with(tmp_path, **{title: ["1", "1", "2", "3"]})).has_groups


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"lesion_id": "1 2 3 4", "patient_id": "p p q q"}, "aabb"),
        ({"patient_id": "p p q q", "lesion_id": "1 2 1 2"}, "aabb"),
        ({"patient_id": "p N/A N/A N/A q N/A", "study_id": "1 1 2 2 3 -"}, "aabbc."),
        ({"patient_id": "p p p p", "study_id": "1 1 2 2"}, "aabb"),
        ({"patient_id": "Anonymous ANON anonymous unknown", "study_id": "1 1 2 2"}, "aabb"),
        ({"patient_id": "p1 P1 0 0.0"}, "aabb"),
        ({"lesion_id": "1 1 2 3 4 5 6 7 8", "study_id": "1 2 2 3 4 5 6 7 8"}, "aaabcdefg"),
        ({"group": "1 2 3 4 5 6", "patient_id": "p p q r s t"}, "aabcde"),
        ({"lesion": "yes no yes no"}, "...."),
        ({"study": "trial trial pilot pilot"}, "...."),
    ],
)
def test_the_coarsest_usable_id_counts(columns, expected, tmp_path):
    table = table_with(tmp_path, **{title: cells.split() for title, cells in columns.items()})
    assert partition(read(table)) == expected


@pytest.mark.parametrize(
    ("columns", "groups", "warning"),
    [
        ({"lesion_number": lambda n: 1 + n % 3}, 0, "--group lesion_number"),
        ({"study_id": lambda n: f"NCT0{n // 4 % 2}"}, 0, "--group study_id"),
        ({"lesion": lambda n: f"type{n % 2}"}, 0, "--group lesion"),
        ({"series_id": lambda n: n % 3, "slide_id": lambda n: n // 20}, 3, "--group series_id"),
        ({"subject": lambda n: ("chest", "knee")[n // 30]}, 0, ""),
        ({"patient_id": lambda n: n // 20}, 3, ""),
        ({"patient_id": lambda n: "ANON0001" if n else "x2", "lesion_id": lambda n: n // 4}, 15, "mean no id"),
        ({"patient_id": lambda n: 0 if n < 40 else n // 4}, 5, "mean no id"),
        ({"patient_id": lambda n: -1 if n < 20 else n // 4}, 10, ""),
        ({"patient_id": lambda n: n, "lesion_id": lambda n: n // 4}, 15, ""),
        ({"patient_id": lambda n: n, "lesion_number": lambda n: n % 5}, 60, ""),
        ({"group": lambda n: n, "lesion_id": lambda n: n // 4}, 15, ""),
        ({"group": lambda n: ("control", "treated")[n % 2], "patient_id": lambda n: n % 30}, 30, ""),
    ],
)
def test_categories_and_fillers_are_no_ids_and_hide_none(columns, groups, warning, tmp_path):
    dataset = read(
        table_with(tmp_path, **{title: [str(cell(n)) for n in range(60)] for title, cell in columns.items()})
    )
    assert len({one.group for one in dataset.cases} - {""}) == groups
    assert [warning in text for text in dataset.warnings] == [True] * bool(warning)


def test_a_joined_table_gives_the_ids_that_its_key_decides(tmp_path):
    table = table_with(tmp_path, visit=["1", "2", "3"])
    (tmp_path / "visits.csv").write_text("visit,MRN,lesion_id\n1,p,1\n1,p,2\n2,p,3\n3,q,4\n")
    assert partition(read(table, join=str(tmp_path / "visits.csv"), join_on="visit")) == "aab"


@pytest.mark.parametrize(
    ("patient", "study", "source", "expected"),
    [
        ("P{p}", "1.2", "PatientID", "aaaabbbbccccdddd"),
        ("P", "1.2.{p}", "StudyInstanceUID", "aaaabbbbccccdddd"),
        ("P{n}", "1.2.{p}", "StudyInstanceUID", "aaaabbbbccccdddd"),
        ("Anonymous", "1.2", "SeriesInstanceUID", "aabbccddeeffgghh"),
    ],
)
def test_dicom_files_give_their_patient_study_or_series(patient, study, source, expected, tmp_path):
    dataset = read(dicom_files(tmp_path, patient, study))
    assert (partition(dataset), dataset.grouped_by.endswith(source)) == (expected, True)
    assert all(hash_kind(one.group) for one in dataset.cases)
    assert partition(read(tmp_path, case="series")) == expected[::2]
    rows = "".join(f"{one.path},{one.label}\n" for one in dataset.cases)
    (tmp_path / "t.csv").write_text(f"path,label\n{rows}")
    assert read(tmp_path / "t.csv").cases == dataset.cases


def test_a_case_with_two_ids_joins_them_and_a_study_is_known_by_its_own_id(tmp_path):
    assert partition(read(table_with(tmp_path, lesion_id="1223", visit="uuvw"), case="visit", label="visit")) == "aab"
    groups = [one.group for one in read(dicom_files(tmp_path / "dicom", "")).cases]
    assert hashes_among("1.2.0", groups) == {groups[0]}


def test_few_new_files_are_grouped_as_the_run_was(tmp_path):
    known = read(dicom_files(tmp_path / "old", "P{p}")).cases
    new = DataSettings(source=str(dicom_files(tmp_path / "new", "P9")))
    assert {one.group for one in read_dataset(new, known=known).cases} == {pseudonym("P9")}

    touch(tmp_path, *(f"knees/{'ab'[p % 2]}/{900 + p}{side}.png" for p in range(9) for side in "LR"), "one/a/777L.png")
    known = read(tmp_path / "knees").cases
    assert read_dataset(DataSettings(source=str(tmp_path / "one")), known=known).cases[0].group == "777"


def test_too_few_found_groups_name_the_way_out(tmp_path):
    settings = DataSettings(source=str(table_with(tmp_path, subject=["s1", "s2"] * 20)))
    with pytest.raises(LookalikeError, match=r"by the column subject.*--group none"):
        assign_splits(read_dataset(settings), settings)


def test_an_older_config_repeats_its_run_but_finds_the_groups_of_other_data(tmp_path):
    table = table_with(tmp_path, patient_id="ppqq")
    (tmp_path / "config.toml").write_text(f"format_version = 2\n[data]\nsource = '{table}'\n")

    def read_with(source):
        overrides = overrides_of({"data": {"source": str(source)}}, tmp_path / "config.toml")
        return partition(read_dataset(DataSettings(**overrides["data"])))

    assert read_with(table) == "...."
    assert read_with(table_with(tmp_path / "other", patient_id="ppqq")) == "aabb"
