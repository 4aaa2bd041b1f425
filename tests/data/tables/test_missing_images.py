import pytest
from helpers import read, touch

from lookalike import LookalikeError
from lookalike.data.tables import images
from lookalike.data.tables.images import ImageLocator


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(images, "_MOST_MISSING", 20)
    monkeypatch.setattr(images, "_CELLS_TO_PROBE", 20)


def table(path, header, rows):
    path.write_text("\n".join([header, *rows]))
    return path


@pytest.mark.parametrize("cell", ["scans/{}.png", "{}", "D:/study/{}/1.png"])
@pytest.mark.parametrize("join", [False, True])
def test_a_huge_table_without_its_images_is_refused_from_a_sample(cell, join, tmp_path, monkeypatch):
    touch(tmp_path, "a/1.png", "b/1.png")
    looked_up, files = [], ImageLocator.files
    monkeypatch.setattr(ImageLocator, "files", lambda self, cell: looked_up.append(cell) or files(self, cell))
    cells = [cell.format(f"x{number}") for number in range(2000)]
    labels = table(tmp_path / "labels.csv", "path,label", (f"{one},a" for one in cells))
    with pytest.raises(LookalikeError, match=r"2000 of 2000 images could not be read, too many.*x0.*\(not found\)"):
        read(table(tmp_path / "t.csv", "path", cells), join=str(labels)) if join else read(labels)
    assert len(looked_up) < 100


def test_missing_images_within_the_allowed_share_may_all_come_first(tmp_path):
    touch(tmp_path, *(f"{number}.png" for number in range(30, 400)))
    dataset = read(table(tmp_path / "t.csv", "path,label", (f"{number}.png,a" for number in range(400))))
    dataset.check_skipped()
    assert (len(dataset), len(dataset.skipped)) == (370, 30)


def test_rows_without_a_label_need_no_image(tmp_path):
    touch(tmp_path, "0.png")
    first = table(tmp_path / "t.csv", "path", (f"{number}.png" for number in range(400)))
    assert len(read(first, join=str(table(tmp_path / "labels.csv", "path,label", ["0.png,a"])))) == 1
