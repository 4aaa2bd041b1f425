import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import scene
from PIL import Image, ImageDraw

import lookalike
from lookalike.checks import duplicates
from lookalike.data.settings import DataSettings
from lookalike.data.split_file import read_split
from lookalike.report.new_split import new_split_command
from lookalike.storage.spreadsheet import read_csv

COPIES = {
    "resized.png": lambda image: image.resize((60, 45)),
    "recompressed.jpg": lambda image: image,
    "mirrored.png": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "upturned.jpg": lambda image: image.resize((200, 150)).transpose(Image.Transpose.FLIP_TOP_BOTTOM),
    "turned.png": lambda image: image.transpose(Image.Transpose.ROTATE_90),
}


def fill(root, numbers):
    for number in numbers:
        (root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        scene(number).save(root / "ab"[number % 2] / f"{number}.png")
    return root


def names(sets):
    return sorted(sorted(Path(path).name for path in paths) for paths in sets)


def thumbnails_of(grey, colours):
    return duplicates.Thumbnails(grey, colours, lambda rows: lambda row: [Image.fromarray(grey[row])])


def splits_of(run):
    return {one.path.name: one.split for one in read_split(run / "split.csv").cases}


@pytest.fixture
def messy(tmp_path):
    root = fill(tmp_path / "data", range(40))
    for number, (name, change) in enumerate(COPIES.items()):
        change(scene(2 * number)).save(root / "a" / name)
    shutil.copy(root / "a/20.png", root / "b/<b>copy.png")
    (root / "b/broken.jpg").write_bytes((root / "a/recompressed.jpg").read_bytes()[:900])
    (root / "rare").mkdir()
    scene(99, (50, 40)).save(root / "rare/99.png")
    return root


def test_everything_that_is_wrong_is_found(messy, command, tmp_path):
    facts = command("inspect", messy, "-o", tmp_path / "page.html", "--json").json()
    assert (facts["images"], facts["classes"], facts["splits"]) == (47, {"a": 25, "b": 21, "rare": 1}, {})
    assert (facts["formats"], facts["sizes"]["smallest"]) == ({"PNG": 45, "JPEG": 2}, [50, 40])
    assert names([facts["unreadable"]]) == [["broken.jpg"]]
    planted = [[f"{2 * number}.png", name] for number, name in enumerate(COPIES)]
    assert names(facts["duplicates"]) == sorted([*planted, ["20.png", "<b>copy.png"]])
    assert names(facts["label_conflicts"]) == [["20.png", "<b>copy.png"]]
    assert (facts["leaks"], facts["small_classes"]) == ([], ["rare"])
    page = (tmp_path / "page.html").read_text()
    assert (page.count("<figure"), "<b>copy" in page, str(tmp_path) in page) == (6, False, False)

    command("inspect", messy, "-o", tmp_path / "page.html").refused("--overwrite")
    outcome = command("inspect", messy, "--hide-names")
    assert "12 images in 6 sets" in outcome.out
    assert ".png" not in Path(outcome.out.split()[-1]).read_text()


def test_the_command_for_a_new_split_keeps_the_options_and_shows_no_other_folder():
    options = {"label": "the dx", "images": "/data/images", "join": "/home/smith/more.csv", "split_from": "/runs/a"}
    settings = DataSettings(source="/data/cases.csv", grades="0,1", **options)
    assert new_split_command(settings, (-600, 1500), False) == (
        "lookalike run cases.csv --label 'the dx' --grades 0,1 --images images --join JOIN --window=-600,1500 "
        "--split none -o runs/new-split"
    )
    hidden = new_split_command(settings, None, True)
    assert "run DATA " in hidden and "--images IMAGES" in hidden and "--hide-names" in hidden


def test_every_finding_is_in_a_table_and_a_csv_file_with_its_remedy(tmp_path, command):
    root = fill(tmp_path / "data", range(140))
    lines = [f"{'ab'[n % 2]}/{n}.png,{'ab'[n % 2]},P{n // 2},{('train', 'test')[n % 2]}\n" for n in range(140)]
    (root / "cases.csv").write_text("path,label,PatientID,split\n" + "".join(lines) + "gone.png,a,Q,train\n")
    arguments = ["inspect", root / "cases.csv", "--group", "PatientID", "-o", tmp_path / "page.html"]
    found, page = read_csv(Path(command(*arguments, "--json").json()["findings"])), (tmp_path / "page.html").read_text()
    leaks = [row for row in found if row["kind"] == "Groups across splits"]
    assert sorted(row["path"] for row in leaks) == sorted(map(str, root.glob("*/*.png")))
    assert len({(row["finding"], row["group"]) for row in leaks}) == 70
    assert all(f">{Path(row['path']).relative_to(root).as_posix()}<" in page for row in leaks)
    assert (found[0]["path"], found[0]["reason"]) == ("gone.png", "not found")
    assert "--split none" in leaks[0]["remedy"] and page.count("Remedy.") == len({row["kind"] for row in found})
    assert "<pre>lookalike run cases.csv --group PatientID --split none -o runs/new-split</pre>" in page
    assert "--split-from. This concerns: " in page

    (tmp_path / "page.html").unlink()
    assert command(*arguments).code == 0
    (tmp_path / "page.html").unlink()
    (tmp_path / "page-findings.csv").write_text("my own notes")
    command(*arguments).refused("no list of findings")


def test_a_made_split_keeps_duplicates_together(messy, quick, tmp_path):
    lookalike.train(messy, tmp_path / "run", **quick)
    splits = splits_of(tmp_path / "run")
    assert all(splits[a] == splits[b] for a, b in names(lookalike.inspect(messy)["duplicates"]))
    assert "mirrored.png" in (tmp_path / "run/inspection.html").read_text()


def test_images_that_share_only_a_frame_or_have_no_detail_are_not_duplicates(tmp_path):
    for number in range(4):
        image = Image.new("RGB", (128, 128))
        ImageDraw.Draw(image).text((2, 2), "SCANNER 3000", font_size=16)
        image.paste(Image.blend(scene(number), Image.new("RGB", (96, 72), "grey"), 0.6), (16, 36))
        image.save(tmp_path / f"framed{number}.png")
        Image.new("L", (64, 64), 100 + number).save(tmp_path / f"blank{number}.png")
    assert lookalike.inspect(tmp_path)["duplicates"] == []


def test_a_class_from_one_template_can_still_be_split(tmp_path):
    for number in range(16):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        scene(number % 2).resize((90 + number, 70)).save(folder / f"{number}.png")
    facts = lookalike.inspect(tmp_path)
    assert (facts["duplicates"], "too alike" in facts["warnings"][0]) == ([], True)


def test_the_trees_find_copies_among_many_leaves():
    rng = np.random.default_rng(0)
    grey = rng.integers(60, 200, (3000, duplicates.SIDE, duplicates.SIDE))
    grey[:100] = grey[-100:, :, ::-1] + rng.normal(0, 6, grey[:100].shape)
    thumbnails = thumbnails_of(grey.astype(np.uint8), np.zeros((3000, 4, 4, 3), np.uint8))
    pairs = duplicates.near_duplicates(thumbnails, np.arange(3000), groups=np.arange(3000))
    assert [(pair.first, pair.second) for pair in pairs] == [(row, 2900 + row) for row in range(100)]


def test_a_copy_has_the_same_colours_in_the_pose_of_its_detail():
    rng = np.random.default_rng(0)
    grey, colours = (rng.integers(0, 256, (10, *shape), np.uint8) for shape in ((32, 32), (4, 4, 3)))

    def posed(image, pose):
        return np.rot90(image[::-1] if pose & 4 else image, pose % 4)

    # The ninth copy has other colours, and the tenth has its own in another pose.
    copies = [posed(grey[row], row) for row in range(10)]
    theirs = [*(posed(colours[row], row) for row in range(8)), 255 - colours[8], colours[9]]
    thumbnails = thumbnails_of(np.concatenate([grey, copies]), np.concatenate([colours, theirs]))
    found = [
        (pair.first, pair.second, pair.turned)
        for pair in duplicates.near_duplicates(thumbnails, np.arange(20), groups=np.arange(20))
    ]
    assert found == [(row, 10 + row, row > 0) for row in range(8)]


@pytest.mark.usefixtures("undrawn_plots")
def test_a_given_split_that_leaks_is_loud_and_scored_without_the_leaks(quick_flags, command, tmp_path):
    root = fill(tmp_path / "data", range(48))
    COPIES["mirrored.png"](scene(0)).save(root / "a/46.png")
    rows = [
        (
            f"{'ab'[n % 2]}/{n}.png",
            "ab"[n % 2],
            "p" if n in (1, 47) else "",
            "train" if n < 24 else "val" if n < 32 else "test",
        )
        for n in range(48)
    ]
    with (table := root / "cases.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "group", "split"), *rows])
    assert names(lookalike.inspect(table)["leaks"]) == [["0.png", "46.png"], ["1.png", "47.png"]]

    outcome = command("run", table, "-o", tmp_path / "run", *quick_flags, "--json")
    metrics, clean = outcome.json(), rows[32:46]
    expected = lookalike.score(
        lookalike.load(tmp_path / "run").embed([root / row[0] for row in clean]), [row[1] for row in clean]
    )
    assert (metrics["leaked_queries"], metrics["with_leaks"]["queries"], metrics["queries"]) == (2, 16, 14)
    assert metrics["map_at_r"] == pytest.approx(expected["map_at_r"])
    assert "The split leaks" in outcome.err
    assert "The split leaks" in (tmp_path / "run/report.html").read_text()


def test_an_earlier_split_is_kept_as_the_data_grow(quick, tmp_path):
    root = fill(tmp_path / "data", range(30))
    lookalike.train(root, tmp_path / "first", **quick)
    before = splits_of(tmp_path / "first")
    tested = next(name for name, split in before.items() if split == "test")
    number = int(tested.removesuffix(".png"))
    COPIES["resized.png"](scene(number)).save(root / "ab"[number % 2] / "copy.png")
    moved = fill(shutil.move(root, tmp_path / "moved"), range(30, 70))
    lookalike.train(moved, tmp_path / "second", split_from=tmp_path / "first", **quick)
    after = splits_of(tmp_path / "second")
    assert {name: after[name] for name in before} == before
    assert after["copy.png"] == "test"
    assert {after[f"{number}.png"] for number in range(30, 70)} == {"train", "val", "test"}
    with pytest.raises(lookalike.LookalikeError, match="None of these images"):
        lookalike.inspect(fill(tmp_path / "other", range(70, 90)), split_from=tmp_path / "first")


def test_the_known_copies_in_real_data(real_data, tmp_path):
    assert ["benign (433).png", "malignant (145).png"] in names(
        lookalike.inspect(real_data / "busi")["label_conflicts"]
    )
    images = real_data / "ham10000/images"
    pairs = [{"ISIC_0024366.jpg", "ISIC_0029861.jpg"}, {"ISIC_0024777.jpg", "ISIC_0029938.jpg"}]
    for name in {path.name for path in sorted(images.iterdir())[::10]}.union(*pairs):
        (tmp_path / name).symlink_to(images / name)
    sets = names(lookalike.inspect(tmp_path)["duplicates"])
    assert all(any(pair <= set(own) for own in sets) for pair in pairs)
