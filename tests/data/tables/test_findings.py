import pytest
from helpers import read, touch

from lookalike.data.tables.findings import perhaps_several, surely_several


@pytest.mark.parametrize(
    ("single", "several"),
    [
        (["0", "16"], ["16 0", "0 16"]),
        (["3"], ["7 1 2", "5 25"]),
        (["normal"], ["Mass Effusion", "Effusion Mass"]),
        (["normal"], ["mass, edema", "edema and mass"]),
        (["normal"], ["mass;edema"]),
        (["normal", "(7,)", "0,5"], ["mass,edema", "(1, 2)", "3, 4", "5,6,12"]),
        (["pleural effusion", "mass"], ["pleural effusion mass"]),
        (["cat", "dog"], ["cat_dog"]),
        (["['a']"], ["['b', 'c']", "('d' 'e')"]),
        (["[1]"], ["[2, 3]", "[4 5 6]"]),
        (["cloudy"], ["a b", "a c", "a b c", "a b d", "a c d", "a b c d"]),
    ],
)
def test_lists_of_findings_are_noticed(single, several):
    assert perhaps_several(single + several) == set(several)


@pytest.mark.parametrize(
    "labels",
    [
        ["basal cell carcinoma", "squamous cell carcinoma", "carcinoma", "melanoma", "melanoma in situ"],
        ["grade 1", "grade 2", "1", "2"],
        ["3+3", "3+4", "4+3", "Gleason 3+4", "Gleason 4+3"],
        ["mild", "moderate", "mild-moderate", "mild to moderate"],
        ["left to right", "right to left"],
        ["0-9", "10-19", "[20, 30)", "(30, 40]", "1.5", "5.1"],
        ["head and neck", "carcinoma, basal", "carcinoma, squamous", "N/A"],
        ["a", "b", "a_with_b"],
        ["COVID", "non-COVID", "no COVID"],
        [f"XR_{part}_{sign}" for part in "ABCDEFG" for sign in ("positive", "negative")],
    ],
)
def test_names_of_one_finding_raise_no_alarm(labels):
    assert perhaps_several(labels) | surely_several(labels) == set()


def test_the_warning_names_the_labels(tmp_path):
    touch(tmp_path, *(f"{number}.png" for number in range(4)))
    (tmp_path / "t.csv").write_text("path,label\n0,0\n1,16\n2,16 0\n3,0 16\n")
    (warning,) = read(tmp_path / "t.csv").warnings
    assert "several findings" in warning
    assert "'0 16', '16 0'" in warning


def test_lists_of_one_name_are_lists(tmp_path):
    touch(tmp_path, "a.png", "b.png")
    (tmp_path / "cases.csv").write_text("path,label\na.png,['D']\nb.png,['N']\n")
    dataset = read(tmp_path / "cases.csv")
    assert dataset.classes() == ["D", "N"] and dataset.kind.name == "findings"
