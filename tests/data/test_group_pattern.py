from collections import Counter
from hashlib import sha256
from uuid import UUID

import pytest
from helpers import read, touch

from lookalike.data.inheriting import found_pattern
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.errors import LookalikeError


def folder(root, name, count=24):
    """`name` has the fields of a patient `p`, a `side` and a running number `n`."""
    touch(root, *(f"{'ab'[n % 3 == 0]}/{name.format(p=n // 2, side='LR'[n % 2], n=n)}" for n in range(count)))
    return root


@pytest.mark.parametrize(
    "name",
    [
        *("90031{p:02d}{side}.jpg", "{p}_{side}.jpg", "P{p:04d}_scan{n}.png", "x{p}y/{side}.png", "{p}{side}.png"),
        *("IMG_{p:04d}_{n}.png", "image{p:03d}_{side}.png", "part{p:02d}/{side}.png", "img{n}_patient{p}.png"),
        *("BraTS2021_{p:05d}_{n}.png", "2021_P{p:03d}_{n}.png", "T1_site2_P{p}_{n}.png", "COVID19_pat{p}_{n}.png"),
    ],
)
def test_patients_are_found_in_the_names(name, tmp_path):
    dataset = read(folder(tmp_path, name, 90))
    assert (len({one.group for one in dataset.cases}), dataset.grouped_by) == (45, "the file names")
    assert not read(tmp_path, group="none").has_groups


@pytest.mark.parametrize("name", ["ISIC_00243{n:02d}.jpg", "benign ({n}).png", "{n}.png", "scan2021_{n}.png"])
def test_running_numbers_are_no_groups(name, tmp_path):
    assert not read(folder(tmp_path, name, 90)).has_groups


def test_random_names_are_no_groups(tmp_path):
    names = [sha256(str(n).encode()).hexdigest() for n in range(600)]
    touch(tmp_path / "1", *(f"{'ab'[n % 2]}/{name[:12]}.png" for n, name in enumerate(names)))
    touch(tmp_path / "2", *(f"{'ab'[n % 2]}/{UUID(name[:32])}.png" for n, name in enumerate(names)))
    assert not read(tmp_path / "1").has_groups and not read(tmp_path / "2").has_groups


@pytest.mark.parametrize("name", ["{surname}/{n}.png", "{surname}_{n}.png", "img{n}_patient{p}.png"])
def test_ten_patients_are_found_by_name(name, tmp_path):
    surnames = ["Abel", "Bach", "Cole", "Dunn", "Eng", "Fox", "Gray", "Hill", "Ives", "Jung"]
    names = [(p, name.format(surname=one, p=p, n=n)) for p, one in enumerate(surnames) for n in range(6)]
    touch(tmp_path, *(f"{'ab'[p % 2]}/{name}" for p, name in names))
    assert list(Counter(one.group for one in read(tmp_path).cases).values()) == [6] * 10


def test_patients_may_be_numbered_anew_in_each_class_but_classes_in_splits_are_no_patients(tmp_path):
    touch(tmp_path / "1", *(f"{label}/patient{p}/{n}.png" for label in "ab" for p in range(4) for n in "xy"))
    assert len({one.group for one in read(tmp_path / "1").cases}) == 8
    splits = "train", "val", "test"
    touch(tmp_path / "2", *(f"{one}/grade{grade}/{n}.png" for one in splits for grade in range(5) for n in "xy"))
    assert not (dataset := read(tmp_path / "2")).has_groups and not dataset.warnings


def test_folders_that_may_be_subclasses_are_offered(tmp_path):
    touch(tmp_path, *(f"{'ab'[k % 2]}/{name}/{n}.png" for k, name in enumerate("cdefgh") for n in "xy"))
    assert not (dataset := read(tmp_path)).has_groups and "--group-pattern" in dataset.warnings[0]


@pytest.mark.parametrize("name", ["site2024_{n:03d}.png", "{n:03d}.png", "2024_{n:03d}.png"])
def test_a_runs_pattern_is_not_forced_on_files_that_are_named_otherwise(name, tmp_path):
    known, new = read(folder(tmp_path / "run", "{p:03d}{side}.png")).cases, folder(tmp_path / "new", name, 40)
    assert not read_dataset(DataSettings(source=str(new)), known=known).has_groups
    assert found_pattern({"source": str(new)}, known) == {}
    assert found_pattern({"source": str(folder(tmp_path / "few", "9{p:02d}{side}.png", 4))}, known)


def test_the_same_name_in_two_classes_is_no_patient(tmp_path):
    touch(tmp_path, *(f"{label}/{n:03d}.png" for label in "ab" for n in range(30)))
    assert not read(tmp_path).has_groups


def test_the_coarsest_folder_counts_but_not_a_subclass_or_a_portion(tmp_path):
    touch(tmp_path / "1", *(f"{'ab'[p % 2]}/p{p}/visit{v}/{n}.png" for p in range(8) for v in range(9) for n in "xy"))
    assert {one.group for one in read(tmp_path / "1").cases} == {f"p{p}" for p in range(8)}
    for name, inner in (("2", ["flat", "raised", "mixed"]), ("3", [f"part_{n}" for n in range(8)])):
        touch(tmp_path / name, *(f"{label}/{one}/{label}{n}.png" for label in "ab" for one in inner for n in "xyz"))
        assert not read(tmp_path / name).has_groups


def test_the_path_counts_from_the_data_in_a_folder_and_in_a_table(tmp_path):
    root = folder(tmp_path / "ward77", "{p}{side}.png")
    (root / "t.csv").write_text("path,label\n" + "".join(f"{one.relative_to(root)},x\n" for one in root.rglob("*.png")))
    touch(root, "tables/t.csv")
    (root / "tables/t.csv").write_text(
        (root / "t.csv").read_text().replace("\na/", "\n../a/").replace("\nb/", "\n../b/")
    )
    for source in (root, root / "t.csv", root / "tables/t.csv"):
        assert all(one.group == one.path.stem[:-1] for one in read(source, group_pattern=r"(\d+)").cases)


def test_other_data_take_a_runs_pattern_only_if_it_fits_them_all(tmp_path):
    like, source = DataSettings(source=".", group_pattern=r"(\d+)[LR]"), str(folder(tmp_path, "{p}{side}.png", 8))
    assert read_dataset(DataSettings(source=source), like=like).has_groups
    touch(tmp_path, "a/other.png")
    assert not read_dataset(DataSettings(source=source), like=like).has_groups
    assert "1 file does not match" in read(tmp_path, group_pattern=like.group_pattern).warnings[0]


@pytest.mark.parametrize(("pattern", "words"), [(r"(\d+[LR])", "a group of its own"), ("(.)", "a folder's name")])
def test_a_pattern_that_catches_the_wrong_part_is_warned_of(pattern, words, tmp_path):
    assert words in read(folder(tmp_path, "{p}{side}.png"), group_pattern=pattern).warnings[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"group_pattern": r"\d+"}, "needs brackets"),
        ({"group_pattern": r"(\d+"}, "no regular expression"),
        ({"group_pattern": r"(Q\d+)"}, "none of the paths, such as a/"),
        ({"group_pattern": r"(\d+)", "group": "PatientID"}, "Keep one"),
    ],
)
def test_a_wrong_pattern_is_refused(options, words, tmp_path):
    with pytest.raises(LookalikeError, match=words):
        read(folder(tmp_path, "{p}{side}.png"), **options)
