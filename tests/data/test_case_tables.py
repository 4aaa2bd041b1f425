"""Tables whose rows are joined into cases, as people save them."""

import nibabel
import pytest
from helpers import scene
from volumes import as_nifti, body

import lookalike
from lookalike.data.cases import CaseKind
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.errors import LookalikeError


@pytest.fixture
def read(tmp_path):
    for number in range(12):
        scene(number, (20, 20)).save(tmp_path / f"{number}.png")

    def cases(text, case="study", **options):
        (tmp_path / "t.csv").write_text(text.replace(" ", "\n"))
        dataset = read_dataset(DataSettings(source=str(tmp_path / "t.csv"), case=case), **options)
        return [(one.label, [member.stem for member in one.input.members]) for one in dataset.cases]

    return cases


def test_a_label_on_the_first_row_is_that_of_the_whole_case(read):
    found = read("path,study,label,split 0.png,s,a,train 1.png,s,, 2.png,t,b,test 3.png,t,, 4.png,u,,")
    assert found == [("a", ["0", "1"]), ("b", ["2", "3"])]


@pytest.mark.parametrize("missing", ["NA", "#N/A", ""])
def test_rows_without_a_case_are_not_joined(read, missing):
    assert read(f"path,study,label 0.png,{missing},a 1.png,{missing},a") == [("a", ["0"]), ("a", ["1"])]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [("0.png,1.23457E+15,a", "rounded"), ("0.png,p1,a 1.png,P1,a", "differ only"), ("0.png,s,a 0.png,t,a", "disagree")],
)
def test_doubtful_cases_are_refused(read, rows, cause):
    with pytest.raises(LookalikeError, match=cause):
        read(f"path,study,label {rows}")


def test_missing_files_count_against_their_case(read, tmp_path):
    read("path,study,label x.png,s,a 0.png,s,a 1.png,s,a 2.png,t,b y.png,t,b z.png,t,b")
    facts = lookalike.inspect(tmp_path / "t.csv", case="study")
    assert facts["images_in_cases"] == 2
    assert facts["reasons"] == {str(tmp_path / "2.png"): "2 of its 3 images are lost, as not found"}


def test_a_row_that_names_a_folder_is_a_case_in_natural_order(read, tmp_path):
    (tmp_path / "s").mkdir()
    for number in (1, 2, 10):
        (tmp_path / f"{number}.png").rename(tmp_path / f"s/{number}.png")
    expected = [("a", ["1", "2", "10"]), ("b", ["0"])]
    assert read("path,study,label s,,a 0.png,,b") == expected
    assert read("path,label s,a 0.png,b", case=None, cases=CaseKind(by="study", whole=True)) == expected


def test_a_column_of_volumes_does_not_hide_that_of_images(read, tmp_path):
    nibabel.save(as_nifti(body()), tmp_path / "v.nii.gz")
    assert read("image,volume,study,label 0.png,v.nii.gz,s,a") == [("a", ["0"])]
