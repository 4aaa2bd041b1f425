"""A model that learned single frames, given clips through the command, Python and the server."""

import csv
import shutil

import numpy as np
import pytest
from fastapi.testclient import TestClient
from helpers import write_dicom
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import save_file
from videos import write_video

import lookalike
from lookalike.cli import scoring
from lookalike.data.split_file import read_split
from lookalike.prediction.answer import Frames
from lookalike.report.timeline import timeline_plot
from lookalike.server.app import create_app
from lookalike.server.serving import open_service
from lookalike.storage.label_log import LabelLog

BLEEDS = list(range(10, 25))


def frame(seed, bleeds):
    pixels = np.random.default_rng(seed).integers(90, 130, (42, 56, 3), np.uint8)
    if bleeds:
        pixels[8:34, 12:44, 0] += 110
    return pixels


def frames(bleeding=BLEEDS):
    return [frame(10_000 + number, number in bleeding) for number in range(85)]


def write_clip(path, pixels):
    if path.suffix == ".dcm":
        write_dicom(path, np.stack(pixels), "RGB")
    else:
        first, *others = map(Image.fromarray, pixels)
        first.save(path, save_all=True, append_images=others)
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory, quick):
    folder, rows = tmp_path_factory.mktemp("frames"), [("path", "label", "patient", "split")]
    for number in range(400):
        bleeds = number // 2 % 2
        Image.fromarray(frame(number, bleeds)).save(folder / f"{number}.png")
        split = "train" if number < 200 else "val" if number < 380 else "test"
        rows.append((f"{number}.png", "bleeding" if bleeds else "non-bleeding", f"p{number // 2}", split))
    with (folder / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    model = lookalike.train(folder / "table.csv", folder / "run", label="label", group="patient", **quick)
    model.index(folder / "table.csv")
    model.predict([])
    return folder / "run"


def check_bleeds(predicted, probability, differential, shown_in):
    assert predicted == differential[0] == "bleeding" and probability > 0.8
    assert len(shown_in["bleeding"]) >= 12 and set(shown_in["bleeding"]) <= set(BLEEDS)


def test_a_list_of_frames_is_scored_frame_by_frame(run):
    model = lookalike.load(run)
    answer = model.predict([frames(), frames([]), frame(0, False)])
    check_bleeds(answer.predicted[0], answer.probabilities[0, 0], answer.differential[0], answer.frames[0].shown_in)
    assert answer.differential[1] == ["non-bleeding"] and answer.frames[2] is None
    each = model.predict([frame(0, False), frames()], per_image=True)
    assert (each.case.tolist(), each.number.tolist()) == ([0] + [1] * 85, [0, *range(85)])
    np.testing.assert_allclose(each.probabilities[1:], model.predict(frames()).probabilities, atol=1e-3)
    assert list(each.to_frame())[:3] == ["case", "number", "predicted"]


def test_a_clips_evidence_is_that_of_a_frame_that_shows_the_class(run, tmp_path):
    model = lookalike.load(run)
    evidence = model.evidence(write_clip(tmp_path / "clip.tif", frames()))
    assert evidence.classes[0] == "bleeding" and evidence.image["number"] in BLEEDS
    np.testing.assert_allclose(evidence.maps, model.evidence(frames()[evidence.image["number"]]).maps, atol=1e-5)


@pytest.mark.parametrize("suffix", [".dcm", ".tif", ".png"])
def test_a_clip_that_bleeds_is_not_cleared(suffix, run, tmp_path, command):
    clip, model = write_clip(tmp_path / f"clip{suffix}", frames()), lookalike.load(run)
    (row,) = command("predict", run, clip, "--json").json()
    check_bleeds(row["predicted"], row["p_bleeding"], row["differential"], row["frames"]["shown_in"])
    given = [clip, clip.read_bytes(), *([] if suffix == ".dcm" else [Image.open(clip)])]
    assert model.predict(given).predicted == ["bleeding"] * len(given)
    assert model.search(clip, 1, each_class=True)[0]["found_for"] == "bleeding"
    client = TestClient(create_app(open_service(run), None), base_url="http://localhost")
    searched = client.post("/api/search?per_class=1", content=clip.read_bytes()).json()["answer"]
    for served in (client.post("/api/predict", content=clip.read_bytes()).json(), searched):
        untimed = row["frames"] | {"shown_at": None, "unfamiliar_at": None}
        assert (served["predicted"], served["frames"]) == ("bleeding", untimed)


def test_a_folder_of_clips_and_images_names_its_frames(run, tmp_path, command):
    (folder := tmp_path / "new").mkdir()
    (folder / "a.png").write_bytes(b"damaged")
    write_clip(folder / "b.dcm", frames())
    for number in range(20):
        Image.fromarray(frame(number, False)).save(folder / f"c{number}.png")
    assert " of 85: 1" in command("predict", run, folder).out
    command("predict", run, folder, "-o", tmp_path / "a.csv")
    with (tmp_path / "a.csv").open() as file:
        clip, image, *_ = csv.DictReader(file)
    assert clip["path"].endswith("b.dcm") and clip["frames"] == "85" and clip["shown_in"].startswith("bleeding: 1")
    assert (image["predicted"], image["frames"]) == ("non-bleeding", "")
    rows = command("predict", run, folder, "--per-image", "--json").json()
    assert [row["number"] for row in rows] == [*range(85), *[0] * 20]
    assert [row["path"] for row in rows[84:86]] == [str(folder / "b.dcm"), str(folder / "c0.png")]
    assert [row["number"] for row in rows if row["predicted"] == "bleeding"] == pytest.approx(BLEEDS)


def test_a_series_of_files_is_scored_frame_by_frame(run, tmp_path, command):
    for number, pixels in enumerate(frames()):
        place = {"ImagePositionPatient": [0, 0, number], "ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}
        write_dicom(tmp_path / f"series/{number}.dcm", pixels, "RGB", SeriesInstanceUID="1.2.3", **place)
    (row,) = command("predict", run, tmp_path / "series", "--case", "series", "--json").json()
    check_bleeds(row["predicted"], row["p_bleeding"], row["differential"], row["frames"]["shown_in"])
    rows = command("predict", run, tmp_path / "series", "--case", "series", "--per-image", "--json").json()
    assert [row["image"] for row in rows] == [str(tmp_path / f"series/{number}.dcm") for number in range(85)]


def test_evaluation_and_the_gallery_score_clips_by_their_frames(run, tmp_path):
    for number in range(8):
        (folder := tmp_path / "clips" / ("bleeding" if number % 2 else "non-bleeding")).mkdir(
            parents=True, exist_ok=True
        )
        pixels = [frame(1000 * (number + 20) + place, number % 2 and 4 <= place < 8) for place in range(24)]
        write_clip(folder / f"{number}.tif", pixels)
    assert lookalike.evaluate(run, tmp_path / "clips")["accuracy"] == 1
    own = shutil.copytree(run, tmp_path / "run")
    lookalike.load(own).index(tmp_path / "clips")
    service = open_service(own)
    client = TestClient(create_app(service, None), base_url="http://localhost")
    nearest = client.post("/api/search?k=1", content=(folder / "7.tif").read_bytes()).json()["neighbours"][0]
    answer = client.get(f"/api/cases/{nearest['id']}/search?per_class=1").json()["answer"]
    assert (answer["predicted"], answer["frames"]["count"]) == ("bleeding", 24)


def test_a_model_that_met_a_few_loops_still_scores_frames(run, quick, tmp_path):
    rows = list(csv.reader((run.parent / "table.csv").read_text().splitlines()))
    rows[1:] = [[run.parent / name, *cells] for name, *cells in rows[1:]]
    for number, split in enumerate(["train", "val", "test"]):
        pixels = [frame(1000 * (number + 40) + place, 2 <= place < 6) for place in range(20)]
        rows.append([write_clip(tmp_path / f"{split}.dcm", pixels), "bleeding", f"loop{number}", split])
    with (tmp_path / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    model = lookalike.train(tmp_path / "table.csv", tmp_path / "run", label="label", group="patient", **quick)
    assert model.predict([frames()]).predicted == ["bleeding"]
    assert lookalike.evaluate(model, report=False)["accuracy"] == 1


def test_a_predictor_without_groups_gets_them_from_its_run_or_rules_nothing_out(run, tmp_path):
    file = shutil.copytree(run, tmp_path / "run") / "model/predictor.safetensors"
    with safe_open(file, "np") as stored:
        facts, arrays = stored.metadata(), {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    groups = arrays.pop("score_groups")
    save_file(arrays, file, facts)
    image = frame(0, False)
    alone = lookalike.load(shutil.copytree(file.parent, tmp_path / "alone")).predict(image)
    assert len(alone.differential[0]) == 2 and "0.2.0" in alone.notes[1]
    upgraded = lookalike.load(tmp_path / "run").predict(image)
    assert upgraded.differential == [["non-bleeding"]]
    np.testing.assert_array_equal(upgraded.probabilities, alone.probabilities)
    with safe_open(file, "np") as stored:
        np.testing.assert_array_equal(stored.get_tensor("score_groups"), groups)


def test_a_label_that_was_given_on_the_page_counts(run, tmp_path):
    own = shutil.copytree(run, tmp_path / "run")
    digest = next(one.digest for one in read_split(own / "split.csv").cases if one.split == "train")
    LabelLog(own).add(lambda: {digest: "polyp"})
    assert "cannot name: polyp" in lookalike.load(own).predict(frame(0, False)).notes[-1]


def test_a_search_names_the_frames_that_contradict_its_vote(run, tmp_path, command):
    outcome = command("search", run, write_clip(tmp_path / "bleeds.dcm", frames()), "-k", 3)
    assert (
        "bleeding in 15 of its 85 frames (11-25)" in " ".join(outcome.err.split())
        and "neighbours are" not in outcome.out
    )
    assert "are non-bleeding" in " ".join(
        command("search", run, write_clip(tmp_path / "clean.dcm", frames([]))).out.split()
    )


def write_exam(path, pixels):
    """A lossless video at 10 frames a second, in which every other frame is one of `pixels`."""
    return write_video(path, np.repeat(pixels, 2, axis=0), rate=10, codec="png")


def test_the_terminal_names_the_unfamiliar_frames_of_a_video_by_their_seconds():
    timed = Frames(10, {"bleeding": [0, 1]}, [4, 5, 9]).timed(np.arange(10) / 5)
    assert scoring._frames(timed.as_json()).splitlines()[1] == "unfamiliar in 3 of 10: at 0.8-1 s, 1.8 s"


def test_a_video_gets_a_timeline(run, tmp_path, command):
    video, table, picture = write_exam(tmp_path / "a.mov", frames()), tmp_path / "a.csv", tmp_path / "a.svg"
    assert np.array_equal(lookalike.read_case(video), frames())
    (row,) = command("predict", run, video, "--json").json()
    check_bleeds(row["predicted"], row["p_bleeding"], row["differential"], row["frames"]["shown_in"])
    first, *_, last = row["frames"]["shown_in"]["bleeding"]
    spans = row["frames"]["shown_at"]["bleeding"]
    assert (spans[0][0], spans[-1][1]) == (first / 5, last / 5)
    assert f"at {first / 5:g}" in command("predict", run, video).out

    assert command("predict", run, video, "-o", table, "--plot", picture).code == 0
    rows = list(csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines()))
    assert [(int(row["number"]), float(row["seconds"])) for row in rows] == [(n, n / 5) for n in range(85)]
    each = lookalike.load(run).predict([frame(0, False), video], per_image=True)
    np.testing.assert_array_equal(each.seconds, [np.nan, *np.arange(85) / 5])
    np.testing.assert_allclose([float(row["p_bleeding"]) for row in rows], each.probabilities[1:, 0], atol=1e-3)
    assert all(word in picture.read_text() for word in ("Seconds", "non-bleeding", "a.mov"))
    command("predict", run, video, "--plot", picture).refused("--overwrite")
    command("predict", run, run.parent / "0.png", "--plot", tmp_path / "b.png").refused("single images")
    for options in ({"per_image": True}, {"case": "none"}):
        slower = lookalike.predict(run, video, frames_per_second=1, **options)
        assert [row["seconds"] for row in slower] == list(range(17))


def test_the_timeline_breaks_at_lost_and_unfamiliar_frames():
    times = [0, 0.2, 0.4, 0.6, 2, 2.2]
    rows = [{"number": n, "seconds": time, "p_a": n / 10, "unfamiliar": n == 2} for n, time in enumerate(times)]
    (axes,) = timeline_plot([("Smith.mp4", rows)], True, str).axes
    expected = [[0, 0], [0.2, 0.1], [0.4, np.nan], [0.6, 0.3], [np.nan, np.nan], [2, 0.4], [2.2, 0.5]]
    np.testing.assert_array_equal(axes.lines[0].get_xydata(), expected)
    assert axes.get_title("left") == "Case 1"
    rows = [{"number": n, "value": 50 + n, "low": None, "high": None, "unfamiliar": False} for n in range(3)]
    (axes,) = timeline_plot([("a.nii", rows)], False, str).axes
    assert axes.lines[0].get_xydata().tolist() == [[1, 50], [2, 51], [3, 52]]
