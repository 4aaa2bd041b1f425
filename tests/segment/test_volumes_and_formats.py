"""Segmenters of volumes, and each format of `segment predict` as another library reads it."""

import csv
import json
import shutil
import subprocess
from dataclasses import replace

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import shapely
import SimpleITK
import tifffile
from fastapi.testclient import TestClient
from helpers import write_dicom
from PIL import Image
from volumes import SPACING, as_nifti, write_series_for_segments

import lookalike
from lookalike.data.split_file import read_split
from lookalike.io.mask_writing import write_geojson
from lookalike.segment.accepted import run_lengths
from lookalike.segment.job import prepare
from lookalike.segment.segmenter import open_segmenter
from lookalike.segment.trainer import peak_of_volume
from lookalike.server.app import create_app
from lookalike.server.serving import open_service
from lookalike.settings import updated
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_segmenter_graph", "undrawn_masks")


def scan(number):
    """Return noisy voxels (slices, rows, columns) and their labels: a dark block, and in odd scans a bright one too."""
    rng, labels = np.random.default_rng(number), np.zeros((6, 16, 32), np.uint8)
    top, left = rng.integers(1, 8, 2)
    labels[1:5, top : top + 7, left : left + 9] = 1
    labels[2:4, 8 - top : 14 - top, 19:29] = 2 * (number % 2)
    return (np.array([0, -150, 200])[labels] + rng.normal(0, 15, labels.shape)).astype(np.int16), labels


@pytest.fixture(scope="module")
def scans(tmp_path_factory, quick):
    """A folder with a run of volumes, their masks stored along other axes, and a segmenter that learned from four."""
    folder = tmp_path_factory.mktemp("scans")
    for name in ("masks", "drawn", "images"):
        (folder / name).mkdir()
    rows = ["path,label,split"]
    for number, split in enumerate(["train"] * 8 + ["val"] * 4 + ["test"] * 4):
        values, labels = scan(number)
        as_nifti(values).to_filename(folder / f"images/s{number}.nii")
        for name in ("masks", "drawn")[: 1 + (number < 4)]:
            as_nifti(labels, "SRA").to_filename(folder / f"{name}/s{number}_seg.nii.gz")
        rows.append(f"images/s{number}.nii,{'bright' if number % 2 else 'clear'},{split}")
    (folder / "table.csv").write_text("\n".join(rows))
    options = quick | {"image_size": 28, "steps": 2, "window": (0, 500), "settings": {"fall_back": False}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lookalike.segment.prediction.graph_in", lambda *arguments: None)
        patch.setattr("lookalike.report.masks.publish", lambda plot, stem: "")
        model = lookalike.train(folder / "table.csv", folder / "run", group="none", **options)
        learning = {"steps": 100, "encoder": "none", "settings": {"width": 4, "rate": 0.02, "batch": 8}}
        model.segment.train(learn_from=folder / "drawn", structures="dark=1,bright=2", **learning)
    return folder


def test_each_volume_gets_one_dice_and_its_size(scans, tmp_path):
    segment = lookalike.load(scans / "run").segment
    rows, metrics = segment.predict(scans / "images", tmp_path), segment.evaluate(masks=scans / "masks")
    assert (metrics["images"], metrics["unit"], metrics["training"]["masks_learned_from"]) == (4, "case", 4)
    dices = []
    for number in range(12, 16):
        found = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(tmp_path / f"s{number}.nii.gz")) == 1
        truth = scan(number)[1] == 1
        dices.append(2 * (found & truth).sum() / (found.sum() + truth.sum()))
    assert metrics["per_structure"]["dark"]["dice"] == pytest.approx(np.mean(dices), abs=1e-3)
    # The tiny model's grid is coarse, so the small bright block comes out too large.
    assert min(dices) > 0.75 and metrics["per_structure"]["bright"]["with_object"]["dice"] > 0.6
    shapes = SimpleITK.LabelShapeStatisticsImageFilter()
    shapes.Execute(SimpleITK.ReadImage(tmp_path / "s13.nii.gz"))
    with (tmp_path / "mask-sizes.csv").open() as file:
        listed = list(csv.DictReader(file))
    sizes = [float(row["volume_mm3"]) for row in listed if row["path"].endswith("s13.nii")]
    assert len(listed) == len(rows) == 32 and sizes == pytest.approx([shapes.GetPhysicalSize(n) for n in (1, 2)])
    other = segment.evaluate(scans / "images", masks=scans / "masks", on="test")
    assert other["dice"] == pytest.approx(metrics["dice"])


def test_volumes_learn_from_their_labels_alone(scans, tmp_path, command):
    run, masks = shutil.copytree(scans / "run", tmp_path / "run"), ("--masks", scans / "masks")
    train = "segment", "train", run, "--overwrite", "--steps", 2, "--encoder", "none", "--set", "width=2", "--json"
    assert "marks 1, 2. Choose among them with --structures" in command(*train, *masks).err
    record = command(*train, *masks, "--structures", "bright=2", "--background-class", "clear").json()
    assert (record["proxies"], record["masks_seen"], record["masks_learned_from"]) == (8 * 6, 4, 0)
    assert command("segment", "evaluate", run, *masks, "--json").json()["with_object"]["images"] == 2
    command("segment", "compare", run, *masks).refused("single images")


def test_accepted_slices_are_learned_from_and_exported(scans, tmp_path, command):
    run = shutil.copytree(scans / "run", tmp_path / "run")
    assert command("index", run, scans / "table.csv").code == 0
    client = TestClient(create_app(open_service(run, edit=True), None), base_url="http://127.0.0.1")
    (doubtful, *_), route = client.get("/api/masks/doubts").json()["cases"], "/api/cases/{}/mask?number=2"
    assert doubtful["name"] not in [f"s{number}.nii" for number in range(4)] and doubtful["best_image"] in range(6)
    shown = client.get(route := route.format(doubtful["id"])).json()
    drawn = np.zeros((2, shown["height"], shown["width"]), bool)
    drawn[1, : shown["height"] // 2, : shown["width"] // 4] = True
    assert client.put(route, json=run_lengths(drawn).model_dump() | {"structures": ["dark", "bright"]}).is_success
    rows = command("segment", "export", run, "-o", tmp_path / "out", "--json").json()
    expected = np.zeros((6, 16, 32), np.uint8)
    expected[2, :8, :8] = 2
    assert (nibabel.load(rows[0]["mask"]).get_fdata() == as_nifti(expected).get_fdata()).all()
    train = "segment", "train", run, "--overwrite", "--steps", 1, "--encoder", "none", "--set", "width=2", "--json"
    assert command(*train, "--learn-from", scans / "drawn").json()["masks_learned_from"] == 5
    assert lookalike.load(run).segment.structures == ["dark", "bright"]


def test_one_sequence_of_a_study_is_segmented(studies_run, tmp_path, command):
    run = shutil.copytree(studies_run, tmp_path / "run")
    train = "segment", "train", run, "--steps", 1, "--encoder", "none", "--set", "width=2", "--threshold", 0.2, "--json"
    command(*train, "--set", "sequence=flair").refused("t1, t2")
    studies = [case for case in read_split(run / "split.csv").cases if case.split == "train"]
    assert command(*train, "--set", "sequence=t2").json()["proxies"] == 18 * len(studies)
    (row,) = lookalike.load(run).segment.predict(studies[0].path, tmp_path / "out")
    assert nibabel.load(row["mask"]).shape == (16, 20, 18)


def test_a_dicom_segmentation_holds_what_nifti_holds_and_serves_as_truth(scans, tmp_path, command):
    files = write_series_for_segments(tmp_path / "data/series", scan(21)[0])
    predict = "segment", "predict", scans / "run", tmp_path / "data", "--json", "-o"
    labels = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(command(*predict, tmp_path / "nifti").json()[0]["mask"]))
    rows = command(*predict, tmp_path / "seg", "--format", "dicom-seg").json()
    assert [row["volume_mm3"] for row in rows] == pytest.approx(
        [(labels == n).sum() * np.prod(SPACING) for n in (1, 2)]
    )
    written, uids = pydicom.dcmread(rows[0]["mask"]), [pydicom.dcmread(file).SOPInstanceUID for file in files]
    assert [segment.SegmentLabel for segment in written.SegmentSequence] == ["dark", "bright"]
    rebuilt = np.zeros_like(labels)
    for frame, tags in zip(written.pixel_array, written.PerFrameFunctionalGroupsSequence, strict=True):
        index = uids.index(tags.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID)
        assert tags.PlanePositionSequence[0].ImagePositionPatient[2] == index * SPACING[2]
        rebuilt[index] += frame * tags.SegmentIdentificationSequence[0].ReferencedSegmentNumber
    assert set(np.unique(labels)) == {0, 1, 2} and (rebuilt == labels).all()
    assert highdicom.seg.segread(rows[0]["mask"]).number_of_segments == 2
    if shutil.which("dcmdump"):
        dump = subprocess.run(["dcmdump", rows[0]["mask"]], capture_output=True, text=True, check=True)
        assert "=SegmentationStorage" in dump.stdout and not dump.stderr
    evaluate = "segment", "evaluate", scans / "run", tmp_path / "data", "--json", "--masks"
    assert [command(*evaluate, tmp_path / name).json()["dice"] for name in ("seg", "nifti")] == [1, 1]
    command(
        "segment", "predict", scans / "run", scans / "images", "-o", tmp_path / "x", "--format", "dicom-seg"
    ).refused("DICOM series")


def shapes_in(file):
    features = json.loads(file.read_text())["features"]
    assert {feature["properties"]["objectType"] for feature in features} == {"annotation"}
    polygons = shapely.from_geojson(file.read_text()).geoms
    assert all(polygon.is_valid for polygon in polygons)
    return shapely.union_all(polygons)


def test_polygons_enclose_exactly_the_pixels_of_any_mask(tmp_path):
    mask = np.random.default_rng(0).random((30, 40)) > 0.35
    write_geojson(tmp_path / "a.geojson", ["a"], lambda _: mask)
    rows, columns = np.indices(mask.shape) + 0.5
    assert (shapely.contains_xy(shapes_in(tmp_path / "a.geojson"), columns, rows) == mask).all()


def test_an_images_geojson_and_area(segmented_run, pictures, tmp_path, command):
    grey = np.asarray(Image.open(pictures[0]).convert("L"))
    image, segment = (
        write_dicom(tmp_path / "data/a.dcm", grey, PixelSpacing=[0.5, 0.5]),
        lookalike.load(segmented_run).segment,
    )
    (row,), mask = segment.predict(image, tmp_path / "out", format="geojson"), segment.mask(image)
    assert mask.any() and row["area_mm2"] == pytest.approx(mask.sum() / 4)
    assert (
        shapely.contains_xy(shapes_in(tmp_path / "out/a.geojson"), *(np.indices(mask.shape)[::-1] + 0.5)) == mask
    ).all()
    assert "area_mm2" not in segment.predict(pictures[0], tmp_path / "out")[0]
    assert len((tmp_path / "out/mask-sizes.csv").read_text().splitlines()) == 3
    command("segment", "predict", segmented_run, pictures[0], "-o", tmp_path / "x", "--format", "nifti").refused(
        "volumes"
    )


def test_a_slides_outlines_are_in_its_pixels_and_cross_its_tiles(segmented_run, tmp_path, monkeypatch):
    def dark_parts(self, images):
        return np.array([[np.asarray(image.convert("L").resize((64, 64))) < 100] for image in images], np.float32)

    monkeypatch.setattr("lookalike.segment.prediction.MaskPredictor.per_structure", dark_parts)
    pixels = np.full((512, 640, 3), 245, np.uint8)
    pixels[128:384, 256:512] = np.random.default_rng(0).integers(-9, 9, (256, 256, 1)) + np.array([210, 140, 190])
    pixels[200:300, 320:440] //= 3
    (data := tmp_path / "data").mkdir()
    said = "Aperio Image Library\n|MPP = 0.25"
    tifffile.imwrite(data / "a.svs", pixels, tile=(64, 64), description=said, metadata=None)
    segment = lookalike.load(segmented_run).segment
    for given, asked in ((data / "a.svs", None), (data, "geojson")):
        (row,) = segment.predict(given, tmp_path / "out", format=asked, tile_size=64, overwrite=True)
        shape = shapes_in(tmp_path / "out/a.geojson")
        assert shape.geom_type == "Polygon" and shape.bounds == pytest.approx((320, 200, 440, 300), abs=3)
        assert row["area_mm2"] == pytest.approx(120 * 100 * 0.00025**2, rel=0.05)


def test_a_volumes_peak_is_the_one_that_removes_a_share_of_its_mask():
    values = np.zeros((4, 1, 1, 10))
    values[0, ..., :1], values[1, ..., :2], values[2, ..., :7], values[3] = 0.6, 0.7, 0.9, 0.4
    assert [peak_of_volume(values, 0.5, share) for share in (0.1, 0.25, 1)] == [0.6, 0.7, 0.9]
    assert peak_of_volume(values[3:], 0.5, 0.25) == 0.4


def test_volumes_of_the_background_class_set_the_peak_that_a_slice_needs(scans, tmp_path, monkeypatch):
    segmenter = open_segmenter(run := RunFolder(scans / "run"), "cpu")
    settings = updated(segmenter.description.settings, background_class="clear", structures=())
    trainer = replace(prepare(run, settings, None, Cache(tmp_path), "cpu").trainer, held_out=np.arange(16))
    # The eight clear volumes come first, each with a false piece in one slice.
    peaks = iter([[0.1, 0.8]] * 8 + [[0.9, 0.95]] * 8)
    monkeypatch.setattr(segmenter, "per_structure", lambda images: np.reshape(next(peaks), (2, 1, 1, 1)))
    assert trainer.with_least_peak(segmenter).description.record.least_peak == pytest.approx(0.8)
