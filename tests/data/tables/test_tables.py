import pytest
from helpers import listing, read, touch
from openpyxl import Workbook

from lookalike import LookalikeError

CLEAN = "path,label,group,split\nscans/007.png,NA,01,train\nscans/8.png,None,01,val\nscans/9.1.png,NA,,test\n"
EXPECTED = [("007.png", "NA", "01", "train"), ("8.png", "None", "01", "val"), ("9.1.png", "NA", "", "test")]
UNGROUPED = CLEAN.replace("group,", "").replace(",01,", ",").replace(",,", ",")
ONE_HOT = CLEAN.replace(",NA,", ",1.0,0.0,0.0,").replace(",None,", ",0.0,1.0,0.0,").replace("label", "NA,None,UNK")


@pytest.fixture(autouse=True)
def scans(tmp_path):
    touch(tmp_path, "scans/007.png", "scans/7.png", "scans/8.png", "scans/8_mask.png", "scans/9.1.png")


def read_text(folder, text, second=None, **options):
    (folder / "cases.csv").write_bytes(text.encode())
    if second:
        (folder / "second.csv").write_text(second)
        options["join"] = str(folder / "second.csv")
    return read(folder / "cases.csv", **options)


def rows(dataset):
    return [(one.path.name, one.label, one.group, one.split) for one in dataset.cases]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        "sep=|\n" + CLEAN.replace(",", "|"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN.replace("path,label,group", " Path , LABEL,Group"),
        "Study of 2024, final\n\n" + CLEAN.replace("\n", "\n,,\n"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("scans/", "D:\\My study\\scans\\"),
        CLEAN.replace("scans/", "\\\\server\\share\\Scans\\"),
        CLEAN.replace("scans/", "/mnt/no such drive/scans/"),
        CLEAN.replace("scans/", ""),
        CLEAN.replace("path", "image_id").replace("scans/", "").replace(".png", ""),
        CLEAN.replace("train", "Train").replace(",val", ",valid").replace("test", " TEST"),
        CLEAN.replace(",val", ",validation"),
        CLEAN.replace(",val", ",\uff56\uff41\uff4c"),
        CLEAN + "scans/8.png,None,01,val\n",
        ONE_HOT,
        ONE_HOT.replace(",", ";").replace(".0", ",0"),
        ONE_HOT.replace("1.0", "TRUE").replace("0.0", ""),
        "A title\n" + ONE_HOT.replace("path", "image"),
    ],
)
def test_a_table_as_people_save_it(text, tmp_path):
    assert rows(read_text(tmp_path, text)) == EXPECTED


def test_named_one_hot_columns_beside_other_marks(tmp_path):
    text = ONE_HOT.replace("UNK", "biopsied").replace(",0.0,01", ",1,01")
    assert rows(read_text(tmp_path, text, label="NA,None")) == EXPECTED


@pytest.mark.parametrize(
    ("second", "options"),
    [
        ("path,group\nscans/8.png,01\nscans/007.png,01\nscans/9.1.png,\n", {}),
        ("Lesions\n\nImage;Lesion\n007;01\n8;01\n7;02\n", {"group": "lesion"}),
        ("file,label,group\nC:\\x\\scans\\007.png,x,01\nC:\\x\\scans\\8.png,x,01\n", {}),
        ("part,group\ntrain,01\nval,01\n", {"join_on": "split=part"}),
    ],
)
def test_groups_from_a_second_table(second, options, tmp_path):
    assert rows(read_text(tmp_path, UNGROUPED, second, **options)) == EXPECTED


def test_a_join_by_a_shared_name_is_not_misled_by_small_numbers(tmp_path):
    dataset = read_text(tmp_path, "id,label,study\n7,a,8\n8,b,7\n", "study,group\n7,p\n8,q\n", image_column="id")
    assert listing(dataset) == [("7.png", "a", "q"), ("8.png", "b", "p")]


def test_a_workbook_with_notes_padded_numbers_and_merged_cells(tmp_path):
    book = Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet()
    for row in (["Cases"], [], ["id", "Label", "group", "split"], [7, "NA", 1, "train"], [8, "None", None, "val"]):
        sheet.append(row)
    sheet.append([9.1, "NA", None, "test"])
    sheet["A4"].number_format, sheet["C4"].number_format = "000", "00"
    sheet.merge_cells("C4:C5")
    (tmp_path / "tables").mkdir()
    book.save(tmp_path / "tables/cases.XLSX")
    assert rows(read(tmp_path / "tables/cases.XLSX", images=str(tmp_path / "scans"))) == EXPECTED


@pytest.mark.parametrize("text", ["path,label\nall\\s1\\,a\nall/s2,b\n", "study,label\ns1,a\ns2,b\n"])
def test_a_row_may_name_a_folder_whose_images_stay_together(text, tmp_path):
    touch(tmp_path, "all/s1/1.png", "all/s1/series/2.png", "all/s1/1_mask.png", "all/s2/1.png")
    expected = [("1.png", "a", "all/s1"), ("2.png", "a", "all/s1"), ("1.png", "b", "all/s2")]
    assert listing(read_text(tmp_path, text)) == expected


def test_a_name_alone_does_not_lead_into_another_folder(tmp_path):
    touch(tmp_path, "p1/scan/a.png")
    dataset = read_text(tmp_path, "path,label\nC:\\other\\8.png,a\nC:\\p9\\scan\\a.png,a\nC:\\scans\\7.png,b\n")
    assert (listing(dataset), len(dataset.skipped)) == ([("7.png", "b", "")], 2)


def test_blank_groups_are_their_own_and_commas_in_a_name_are_no_list(tmp_path):
    dataset = read_text(tmp_path, 'path,label,group\n7,"head, neck",\n8,head,\n')
    assert (dataset.groups().tolist(), dataset.cases[0].label) == ([0, 1], "head, neck")


def test_a_given_split_can_be_ignored(tmp_path):
    assert {one.split for one in read_text(tmp_path, CLEAN, split="none").cases} == {""}


@pytest.mark.parametrize(
    ("text", "second", "cause"),
    [
        ("id,label\n1,a\n", None, "matches"),
        ("path,label\nx/1.png,a\nx/1.png,b\n", None, "lines 2 and 3 disagree"),
        ("path,label\nx,a\nx/1.png,b\n", None, "disagree"),
        ("path,label\nx/1.png,Mel\ny/1.png,mel\n", None, "case or spacing"),
        ("path,label\nx/1.png,type 1\ny/1.png,type1\n", None, "case or spacing"),
        ("path,label\nx/1.png,mel\ny/1.png,mel\u200b\n", None, "case or spacing"),
        ("path,label\n7,Mass;Effusion\n8,Mass\n", None, "several findings: line 2"),
        ('path,label\n7,a\n8,b\n007,"a, b"\n', None, "several findings: line 4"),
        ("path,a,b\n7,1,0\n8,1,1\n", None, r"several findings: line 3 \(a and b\)"),
        ("path,label,split\nx/1.png,a,holdout\n", None, "holdout"),
        ("nr,file,label\n7,8.dcm,a\n8,7.dcm,b\n", None, "file seems to name the images"),
        ("path,diagnosis,male,female\n7,a,1,0\n8,b,0,1\n", None, "no column 'label'"),
        ("path,a,b,c\n7,1,0,0\n8,0,1,0\n007,0,0,maybe\n9.1,0,0,1\n", None, "line 4: c is 'maybe'"),
        ("path,label\n7,1\n8,1.0\n", None, "'1' and '1.0'"),
        ("path,label,group\n7,a,1.23457E+11\n", None, "rounded"),
        ('path,label,note\n7,a,"5 mm\n8,b,\n007,a,2"\n', None, "stray quote"),
        ("path,label\nx/1.png,a,b\n", None, "more cells"),
        (",image,dx\n0,7.png,a\n", None, "columns are: image, dx"),
        ("path,label\n7,a\n", "path,group\n7,p\n7,q\n", "lines 2, 3 disagree"),
        ("path,label\n7,a\n", "path,ward\n7,p\n", "--group"),
        ("path,label\n7,a\n", "key,group\nk,p\n", "--join-on"),
    ],
)
def test_an_ambiguous_table_is_refused(text, second, cause, tmp_path):
    touch(tmp_path, "x/1.png", "y/1.png")
    with pytest.raises(LookalikeError, match=cause):
        read_text(tmp_path, text, second)


@pytest.mark.parametrize(
    "text",
    [
        '"path" "label"\n'.replace(" ", "\t") + '"1"\t"7"\t"a"\n"2"\t"8"\t"b"\n',
        'path\tlabel\tnote\n7\ta\t"big" lesion\n8\tb\t\n',
        "Cases, all\npath;label;size, mm\n7;a;1,5\n8;b;2,5\n",
        "path,label\nstudy\\scans\\7.png,a\nstudy\\scans\\8.png,b\n",
        "path,label\nC:\\export\\7.png,a\nC:\\export\\8.png,b\n",
        "path,label,group\n7,a,#N/A\n8,b,#N/A\n007,#REF!,p\n",
    ],
)
def test_rarer_forms(text, tmp_path):
    assert listing(read_text(tmp_path, text)) == [("7.png", "a", ""), ("8.png", "b", "")]


def test_numbered_studies_are_folders_and_numbered_images_are_files(tmp_path):
    touch(tmp_path, "x/1/1.png", "x/1/2.png", "x/2/1.png", "x/2/3.png")
    studies = read_text(tmp_path, "path,label\n1,a\n2,b\n", images=str(tmp_path / "x"))
    assert [(one.label, one.group) for one in studies.cases] == [("a", "1")] * 2 + [("b", "2")] * 2
    touch(tmp_path, "y/0/1.png", "y/0/2.png", "y/1/0.png", "1.png")
    images = read_text(tmp_path, "path,label\n0,a\n1,b\n2,b\n", images=str(tmp_path / "y"))
    assert [one.path.relative_to(tmp_path).as_posix() for one in images.cases] == [
        "y/1/0.png",
        "y/0/1.png",
        "y/0/2.png",
    ]


def test_joins_by_images_before_row_numbers_and_by_the_group_itself(tmp_path):
    dataset = read_text(tmp_path, "id,file,label\n1,7.png,a\n2,8.png,b\n", "id,image,group\n1,8.png,q\n2,7.png,p\n")
    assert listing(dataset) == [("7.png", "a", "p"), ("8.png", "b", "q")]
    dataset = read_text(tmp_path, "path,label,group\n7,a,H1/20\n8,b,20\n", "group,split\nH1/20,train\n20,test\n")
    assert [one.split for one in dataset.cases] == ["train", "test"]


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("path,label,group\n7,a,NA\n8,b,p\n", "counts as one group"),
        ("path,label\n7,effusion\n8,effusion + mass\n", "several findings"),
    ],
)
def test_what_is_doubtful_is_named(text, warning, tmp_path):
    assert warning in read_text(tmp_path, text).warnings[0]


def test_a_damaged_workbook(tmp_path):
    (tmp_path / "cases.xlsx").write_text("path,label")
    with pytest.raises(LookalikeError, match="Save it again"):
        read(tmp_path / "cases.xlsx")


def test_spellings_that_look_the_same_are_one_label(tmp_path):
    dataset = read_text(tmp_path, "path,label\n7,a \xe9\n8,a\xa0e\u0301\n")
    assert dataset.labels().tolist() == ["a \xe9"] * 2


def test_an_id_means_the_file_of_the_usual_type(tmp_path):
    touch(tmp_path, "x/1.jpg", "x/1.gif", "x/2.pgm")
    (tmp_path / "t.csv").write_text("path,label\n1,a\n2,b\n")
    assert [sample.path.name for sample in read(tmp_path / "t.csv").cases] == ["1.jpg", "2.pgm"]


def test_a_row_may_name_what_looks_like_a_side_file(tmp_path):
    touch(tmp_path, "x/1.jpg", "x/1_overlay.jpg", "thumbnails/x/1.jpg")
    (tmp_path / "t.csv").write_text("path,label\n1,a\n1_overlay.jpg,b\n")
    assert [one.path for one in read(tmp_path / "t.csv").cases] == [
        tmp_path / "x/1.jpg",
        tmp_path / "x/1_overlay.jpg",
    ]
