import pandas
import pytest

import lookalike
from lookalike.data.quantities import in_order

AGES = ["010D", "006W", "018M", "002Y", "049Y", "050Y", "61", "600M", "", "NA"]


@pytest.mark.parametrize(
    ("cells", "sign", "value", "expected"),
    [
        (AGES, ">=", "50", ["050Y", "61", "600M"]),
        (AGES, "<", "1.5", ["010D", "006W"]),
        (AGES, "<=", "18M", ["010D", "006W", "018M"]),
        (AGES, "<", "042D", ["010D"]),
        (["018M", "030M"], ">", "2", ["030M"]),
        (["58Y", "049Y", "7m"], ">", "50", ["58Y"]),
        (["49", "51"], ">", "050Y", ["51"]),
        (["-1", "1e2", "2.", ".5", "1.234", "nan"], ">", "1", ["1e2", "2.", "1.234"]),
        (["1,5", "2", "0,125", "2.5"], ">=", "1,5", ["1,5", "2", "2.5"]),
        (["9 mm", "12mm", "10,5 MM"], ">", "10", ["12mm", "10,5 MM"]),
        (["9 d", "30 d"], ">", "10d", ["30 d"]),
        (["90+", ">89", "≥ 90", "<1", "40-49", "50–59", "55"], ">=", "50", ["90+", ">89", "≥ 90", "50–59", "55"]),
        ([">89", "<1", "89"], ">", "89", [">89"]),
        (["2021-03-04 14:00:00", "20210305", "2020-12-31"], "<=", "2021-03-04", ["2021-03-04 14:00:00", "2020-12-31"]),
        (["20210305", "20201231"], ">", "20210101", ["20210305"]),
    ],
)
def test_cells_are_put_in_order(cells, sign, value, expected):
    assert in_order(cells, sign, value, "x") == expected


@pytest.mark.parametrize(
    ("cells", "value", "words"),
    [
        (["60", "sixty"], "50", "not clearly numbers.*: 'sixty'"),
        (["1,234", "5"], "50", "not clearly numbers.*: '1,234'"),
        (["1.234", "1,5"], "50", "not clearly numbers.*: '1.234'"),
        (["050Y", "5 kg"], "50", "not clearly numbers.*: '5 kg'"),
        (["120/80"], "50", "not clearly numbers"),
        (["2021-03"], "50", "not clearly numbers"),
        (["9 mm", "2 cm"], "10", "different units"),
        (["9 mm"], "1cm", "different units"),
        (["90+"], "95", "cuts through a range.*: '90[+]'"),
        (["50-59"], "55", "cuts through a range"),
        (["2021-03-04"], "2021", "Give it a date"),
        (["03/04/2021"], "2021-01-01", "not clearly year-month-day"),
        (["2021-03-04"], "2021-03-04 12:00", "needs a number"),
        (["5"], "", "needs a number"),
    ],
)
def test_what_cannot_be_put_in_order_is_refused(cells, value, words):
    with pytest.raises(lookalike.LookalikeError, match=words):
        in_order(cells, ">=", value, "x")


def test_a_search_filters_by_parts_of_cells(own_run, pictures, tmp_path, command):
    notes = ["Soft Drusen, cataract", "drusen", "=A1", "A1", "a~b", ""]
    codes = ["['D']", "['D', 'G']", "['G']", "['DG']", "[]", ""]
    table = pandas.DataFrame({"path": list(map(str, pictures[:6])), "note": notes, "codes": codes})
    model = lookalike.load(own_run)
    model.index(table, keep_columns=["note", "codes"], include_held_out=True)

    def found(*conditions):
        paths = {row["path"] for row in model.search(pictures[9], 200, where=conditions)}
        return [place for place, path in enumerate(table.path) if path in paths]

    assert found("note~DRUSEN") == [0, 1] and found("note~drusen", "note!~cataract") == [1]
    assert found("note==a1") == found("note~=") == [2] and found("note=A1") == [3] and found("note=a~b") == [4]
    assert found("codes=D") == [0, 1] and found("codes=['D']") == [0] and found("codes!=G") == [0, 3, 4, 5]
    absent = command("search", own_run, pictures[9], "--where", "note=cataract")
    assert "note~" in absent.err and "Soft Drusen, cataract" in " ".join(absent.err.split())
    assert "Its values are: D, G, DG" in " ".join(
        command("search", own_run, pictures[9], "--where", "codes!=X").err.split()
    )


def test_a_search_filters_by_dicom_ages(own_run, pictures, tmp_path, command):
    lines = [f"{picture},{age}" for picture, age in zip(pictures, AGES, strict=False)]
    (tmp_path / "ages.csv").write_text("\n".join(["path,age", *lines]))
    lookalike.load(own_run).index(tmp_path / "ages.csv", keep_columns=["age"], include_held_out=True)

    def found(condition):
        rows = command("search", own_run, pictures[0], "--where", condition, "-k", 40, "--json").json()
        return sorted(row["columns"]["age"] for row in rows)

    assert found("age>=50") == ["050Y", "600M", "61"]
    assert found("age=50") == ["050Y", "600M"]
    command("search", own_run, pictures[0], "--where", "label>3").refused("not clearly numbers")
