import zipfile

import pytest
from helpers import listing, read, touch
from openpyxl import Workbook
from openpyxl.styles import Font

from lookalike import LookalikeError
from lookalike.io.tables import read_cells

ROWS = [["path", "label", "group", "split", "age"], ["1.png", "a", "p", "train", 50], ["2.png", "b", "q", "test", 60]]
EXPECTED = [("1.png", "a", "p"), ("2.png", "b", "q")]


@pytest.fixture(autouse=True)
def scans(tmp_path):
    touch(tmp_path, "1.png", "2.png")


def workbook(path, rows=ROWS, edits=(), bold=(), **cells):
    """`edits` replace parts of its XML, to give what other programs write."""
    book = Workbook()
    for row in rows:
        book.active.append(row)
    for name, value in cells.items():
        book.active[name] = value
    for name in bold:
        book.active[name].font = Font(bold=True)
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode().replace(" />", "/>") for name in archive.namelist()}
    for old, new in edits:
        assert any(old in text for text in parts.values())
        parts = {name: text.replace(old, new) for name, text in parts.items()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text.replace("<v></v>", "<v/>"))
    return path


def merging(cells):
    return [("</sheetData>", f'</sheetData><mergeCells><mergeCell ref="{cells}"/></mergeCells>')]


@pytest.mark.parametrize(
    ("cell", "where"),
    [("A2", "path"), ("B3", "label"), ("C2", "group"), ("D2", "split"), ("E3", "age"), ("C1", "header")],
)
def test_an_unsaved_formula_is_refused_where_it_is_used(cell, where, tmp_path):
    with pytest.raises(LookalikeError, match=f"formulas in the (column )?{where}.* no saved values"):
        read(workbook(tmp_path / "t.xlsx", **{cell: "=Z9"}), keep_columns="age")


@pytest.mark.parametrize(
    "rows",
    [
        [["scan", "label"], ["=Z1", "a"]],
        [["path", "label"], ["=Z1", "=Z2"]],
        [["path", "a", "b", "c"], ["1", 1, 0, "=Z1"], ["2", 0, 1, "=Z1"], ["3", 0, 0, "=Z1"]],
    ],
)
def test_unsaved_formulas_in_columns_that_would_have_been_guessed(rows, tmp_path):
    with pytest.raises(LookalikeError, match="no saved values"):
        read(workbook(tmp_path / "t.xlsx", rows))


@pytest.mark.parametrize("cell", ["A2", "C2"])
def test_unsaved_formulas_in_a_joined_table(cell, tmp_path):
    first = workbook(tmp_path / "t.xlsx", [row[:2] for row in ROWS])
    with pytest.raises(LookalikeError, match=r"second\.xlsx.*no saved values"):
        read(first, join=str(workbook(tmp_path / "second.xlsx", **{cell: "=Z9"})))


def test_unsaved_formulas_in_an_unused_column_stop_nobody(tmp_path):
    dataset = read(workbook(tmp_path / "t.xlsx", E2="=Z9", E9="=Z9", G3="=Z9"))
    assert (listing(dataset), dataset.warnings) == (EXPECTED, [])


@pytest.mark.parametrize(("saved", "group"), [('t="str"><f>Z9</f><v/>', ""), ('t="str"><f>Z9</f><v>x</v>', "x")])
def test_a_saved_value_counts_even_if_it_is_the_empty_text(saved, group, tmp_path):
    table = workbook(tmp_path / "t.xlsx", C2="=Z9", edits=[('"C2"><f>Z9</f><v/>', f'"C2" {saved}')])
    assert read(table).cases[0].group == group


@pytest.mark.parametrize("cell", ['<c r="C2" t="str"><f>Z9</f>', "<c><f>Z9</f>"], ids=["typed as text", "no address"])
def test_a_formula_without_a_value_element_is_unsaved(cell, tmp_path):
    with pytest.raises(LookalikeError, match="column group have no saved values: lines 2"):
        read(workbook(tmp_path / "t.xlsx", C2="=Z9", edits=[('<c r="C2"><f>Z9</f><v/>', cell)]))


def test_a_note_in_the_last_cell_of_the_sheet(tmp_path):
    cells = read_cells(workbook(tmp_path / "t.xlsx", XFD1048576="note"), [])
    assert (cells.lines, cells.rows[-1]) == ([2, 3, 1048576], ["", "", "", "", "", "note"])


def test_rows_that_are_stored_out_of_order_are_not_dropped(tmp_path):
    with pytest.raises(LookalikeError, match="row 3 after row 4"):
        read(workbook(tmp_path / "t.xlsx", edits=[('<row r="2"', '<row r="4"')]))


def test_zero_is_a_value_unless_the_file_awaits_its_calculation(tmp_path):
    zero = ("<v/>", "<v>0</v>")
    with pytest.raises(LookalikeError, match="no saved values"):
        read(workbook(tmp_path / "t.xlsx", C2="=Z9", edits=[zero]))
    calculated = workbook(tmp_path / "t.xlsx", C2="=Z9", edits=[zero, ('fullCalcOnLoad="1"', "")])
    assert read(calculated).cases[0].group == "0"


@pytest.mark.parametrize(
    "form",
    [
        {"bold": ["H1048576", "XFD1"]},
        {"edits": [('ref="A1:E3"', 'ref="A1:XFD1048576"')]},
        {"edits": [('ref="A1:E3"', 'ref="A1"')]},
        {"edits": merging("G1:XFD1048576")},
    ],
)
def test_empty_cells_add_nothing(form, tmp_path):
    cells = read_cells(workbook(tmp_path / "t.xlsx", **form), [])
    assert [cells.header, *cells.rows] == [list(map(str, row)) for row in ROWS]


def test_a_merge_to_the_last_row_fills_only_the_rows_that_are_there(tmp_path):
    dataset = read(workbook(tmp_path / "t.xlsx", edits=merging("C2:C1048576")))
    assert ([one.group for one in dataset.cases], dataset.warnings) == (["p", "p"], [])


def test_a_hidden_sheet_is_not_read(tmp_path):
    book = Workbook()
    hidden = book.create_sheet("old")
    hidden.sheet_state = "hidden"
    for sheet, rows in ((book.active, ROWS[:2]), (hidden, ROWS)):
        for row in rows:
            sheet.append(row)
    book.save(tmp_path / "t.xlsx")
    assert listing(read(tmp_path / "t.xlsx")) == EXPECTED[:1]
