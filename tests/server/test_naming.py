"""Which kept columns are hidden along with names."""

import pytest

from lookalike.data.patients import pseudonym
from lookalike.gallery.naming import naming_columns
from lookalike.gallery.store import GalleryCase

SURNAMES = [first + last for first in ("Al", "Ber", "Cor", "Dun", "El") for last in ("ton", "by", "ford", "ley")]
ORDINARY = {
    "age": lambda n: str(20 + 7 * n % 60),
    "grade": lambda n: str(1 + n % 3),
    "size": lambda n: f"{n * 0.0123457:.7f}",
    "sex": lambda n: ("female", "male", "unknown")[n % 3],
    "side": lambda n: "left",
    "dx": lambda n: "melanoma",
    "part": lambda n: "train",
    "blank": lambda n: "",
}


def hidden(path, group, **columns):
    cases = [
        GalleryCase(
            f"/data/train/melanoma/{path(n)}.png",
            "melanoma",
            group(n),
            columns={title: cell(n) for title, cell in (ORDINARY | columns).items()},
        )
        for n in range(100)
    ]
    return naming_columns(cases)


def patient(n):
    return f"P{n // 2 + 100:05d}"


@pytest.mark.parametrize(
    "cell",
    [
        patient,
        lambda n: patient(n).lower(),
        lambda n: f"{patient(n)}_left",
        lambda n: f"MRN{patient(n)}01",
        lambda n: f"p-{patient(n)[1:]}",
        lambda n: f"P{int(patient(n)[1:])}",
        lambda n: rf"C:\scans\{patient(n)}.v2.dcm",
        lambda n: f"seen as {patient(n)} before" if n == 7 else "nothing to note",
        lambda n: f"sister of {patient(n + 20)}" if n == 7 else "",
    ],
)
@pytest.mark.parametrize("place", ["group", "file", "folder"])
def test_an_id_is_found_in_any_spelling_and_in_one_case(cell, place):
    paths = {"group": str, "file": lambda n: f"{patient(n)}_left_{n}", "folder": lambda n: f"{patient(n)}/{n % 2 + 1}"}
    assert hidden(paths[place], patient if place == "group" else lambda n: "", record=cell) == {"record"}


def test_short_ids_and_surnames_count_where_they_follow_their_cases():
    assert hidden(str, lambda n: str(n // 2), record=lambda n: f"no. {n // 2:03d}" if n < 6 else "") == {"record"}
    assert hidden(lambda n: f"{SURNAMES[n % 20]}_left_{n}", str, who=lambda n: SURNAMES[n % 20].upper()) == {"who"}


def test_zeros_after_the_point_are_no_part_of_a_number():
    columns = {"record": lambda n: f"{10_000 + 100 * n}.0", "volume": lambda n: "10010.000"}
    assert hidden(lambda n: f"{10_000 + 100 * n:07d}", lambda n: "", **columns) == {"record"}


def test_the_id_behind_a_hashed_group_is_found():
    def record(n):
        return f"{patient(n).lower()}_left" if n == 3 else ""

    assert hidden(str, lambda n: pseudonym(patient(n)), record=record) == {"record"}
