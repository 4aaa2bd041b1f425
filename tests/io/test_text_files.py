import csv
import re

import pytest
from helpers import listing, read, touch

from lookalike import LookalikeError
from lookalike.data.layouts import words_of
from lookalike.storage.spreadsheet import read_csv, write_csv

LONG = 300_000


@pytest.fixture(autouse=True)
def scans(tmp_path):
    touch(tmp_path, "1.png", "2.png")


def saved(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize("word", ["Nävus", "Größe", "mélanome", "œdème", "niño", "Søren Å", "lesão", "5 µm–2"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be"])
def test_excels_encodings_are_read_and_named(word, encoding, tmp_path):
    touch(tmp_path, f"{word}.png")
    dataset = read(saved(tmp_path / "t.txt", f"path\tlabel\r\n1.png\t{word}\r\n{word}.png\tb\r\n", encoding))
    assert listing(dataset) == [("1.png", word, ""), (f"{word}.png", "b", "")]
    # Several code pages store é as the same byte, so any of them is a right name for such a file.
    name = re.search(r"read as (Windows-125\d|UTF-16[\w-]*)", dataset.warnings[0].without_names)[1]
    content = (tmp_path / "t.txt").read_bytes()
    assert content.decode(name) == content.decode(encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "word", ["é", "невус", "母斑", "a+AGE-b", "<meta charset=cp1252>é", "a\x0b\x0cb", "a\x1ab", "é\x1b[0m"]
)
def test_utf_8_is_never_taken_for_another_encoding(word, encoding, tmp_path):
    dataset = read(saved(tmp_path / "t.tsv", f"path\tlabel\n1\t{word}\n", encoding))
    assert (listing(dataset), dataset.warnings) == ([("1.png", word, "")], [])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_first_accent_far_down_the_file(encoding, tmp_path):
    table = saved(tmp_path / "t.csv", f"path,label,note\n1,a,{'x' * LONG}\n2,é,\n", encoding)
    assert read(table).labels().tolist() == ["a", "é"]


@pytest.mark.parametrize(
    ("words", "encoding"),
    [(["łagodny", "złośliwy"], "cp1250"), (["невус", "меланома"], "cp1251"), (["母斑", "悪性黒色腫"], "cp932")],
)
def test_other_code_pages_are_read_and_the_warning_shows_their_characters(words, encoding, tmp_path):
    dataset = read(saved(tmp_path / "t.csv", "path,label\n1,{}\n2,{}\n".format(*words), encoding))
    assert dataset.labels().tolist() == words
    assert words[0][0] in dataset.warnings[0]


def test_padding_with_nul_characters_makes_no_second_class(tmp_path):
    assert read(saved(tmp_path / "t.csv", "path,label\n1,Nävus\0\n2,Nävus\n")).labels().tolist() == ["Nävus"] * 2


def test_bytes_that_are_no_text_are_refused(tmp_path):
    (tmp_path / "t.csv").write_bytes(bytes(range(256)) * 4)
    with pytest.raises(LookalikeError, match="CSV UTF-8"):
        read(tmp_path / "t.csv")


def test_a_joined_table_and_an_index_file_in_another_encoding(tmp_path, capfd):
    second = saved(tmp_path / "second.csv", "path;group\n1;Müller\n", "cp1252")
    dataset = read(saved(tmp_path / "t.csv", "path,label\n1,a\n"), join=str(second))
    assert (listing(dataset), "second.csv" in dataset.warnings[0]) == ([("1.png", "a", "Müller")], True)
    assert words_of(saved(tmp_path / "classes.txt", "1 Möwe\r\n", "utf-16")) == [["1", "Möwe"]]
    assert "UTF-16" in capfd.readouterr().err


@pytest.mark.parametrize(
    "cell",
    ["x" * LONG, "a/" * LONG + "b", "a" + " " * LONG + "b", "Heart normal, lungs clear, no mass.\n" * 9000 + "End"],
    ids=["letters", "slashes", "spaces", "report"],
)
def test_a_very_long_cell(cell, tmp_path):
    limit = csv.field_size_limit()
    write_csv(tmp_path / "t.csv", [{"image": 1, "label": "c", "note": cell}, {"image": 2, "label": cell, "note": ""}])
    dataset = read(tmp_path / "t.csv", keep_columns="note")
    assert dataset.kept[tmp_path / "1.png"]["note"] == dataset.cases[1].label == cell
    assert read_csv(tmp_path / "t.csv")[0]["note"] == cell
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("separator", [",", ", ", ";"])
def test_a_quote_that_never_closes(separator, tmp_path):
    text = 'path,label,note\n1,a,"5 mm\n' + "2,b,a note\n" * 20_000
    with pytest.raises(LookalikeError, match="stray quote"):
        read(saved(tmp_path / "t.csv", text.replace(",", separator)))
