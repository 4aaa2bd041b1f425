"""Learning from drawn masks, end to end."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import binary_erosion
from sklearn.linear_model import LogisticRegression

import lookalike
from lookalike.config.segmenter import SegmentSettings
from lookalike.data.split_file import read_split
from lookalike.io import mask_folders
from lookalike.io.masks import Regions
from lookalike.metrics.overlap import THRESHOLDS
from lookalike.segment import probe
from lookalike.segment.job import prepare
from lookalike.segment.maps import AttentionMaps
from lookalike.segment.packed import PackedRegions
from lookalike.segment.proxies import dice_curve
from lookalike.segment.segmenter import open_segmenter
from lookalike.segment.truths import TrueMasks
from lookalike.segment.unet import UNet
from lookalike.settings import updated
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.spreadsheet import write_csv

pytestmark = pytest.mark.usefixtures("no_segmenter_graph")
LEARNS = {"steps": 70, "encoder": "none", "image_size": "32x48", "settings": {"width": 4, "rate": 0.02, "batch": 8}}
SHORT = "--steps", 1, "--encoder", "none", "--image-size", 32, "--set", "width=2"


def cases_in(run, split):
    return [case for case in read_split(run / "split.csv").cases if case.split == split]


def copy_masks(cases, masks, folder):
    folder.mkdir(exist_ok=True)
    for case in cases:
        shutil.copy(masks / f"{case.path.stem}_mask.png", folder)
    return folder


def test_a_few_masks_teach_and_the_report_says_how_many(own_run, masks, tmp_path, monkeypatch, command):
    train, val, test = (cases_in(own_run, split) for split in ("train", "val", "test"))
    drawn, opened, read = (
        copy_masks([*train[:10:2], val[0], *test], masks, tmp_path / "drawn"),
        set(),
        mask_folders.read_regions,
    )
    monkeypatch.setattr(mask_folders, "read_regions", lambda file: opened.add(file.name) or read(file))
    segment = lookalike.load(own_run).segment
    record = segment.train(learn_from=drawn, **LEARNS)
    assert opened == {f"{case.path.stem}_mask.png" for case in (*train[:10:2], val[0])}
    assert (record["masks_learned_from"], record["masks_seen"], record["proxies"]) == (6, 0, len(train) - 5)
    estimate = record["cross_validation"]
    assert estimate["masks"] == 6 and estimate["interval"][0] < estimate["dice"] < estimate["interval"][1]
    assert "learned from 6 true masks" in (own_run / "report.html").read_text()

    monkeypatch.setattr("lookalike.report.masks.publish", lambda plot, stem: "")
    metrics = segment.evaluate(masks=masks)
    assert metrics["dice"] > 0.7 > metrics["simple"]["ellipse"]["dice"]
    # The learned validation image is not scored, and the other image of its group counts as leaked.
    outcome = command("segment", "evaluate", own_run, "--masks", masks, "--on", "val")
    assert "learned from 6 true masks" in outcome.out and f"({len(val) - 2} images" in outcome.out
    assert command("remove", own_run, "--case", train[0].path).code == 0
    remembered = (own_run / "learned-masks.txt").read_text()
    assert train[0].digest not in remembered and val[0].digest in remembered


@pytest.mark.usefixtures("undrawn_masks")
def test_masks_that_tell_nothing_get_a_low_estimate(own_run, tmp_path, command):
    (tmp_path / "drawn").mkdir()
    for number, case in enumerate(cases_in(own_run, "train")[:12:2]):
        mask = np.zeros((72, 96), bool)
        mask[number // 3 * 52 :, number % 3 * 38 :][:20, :20] = True
        Image.fromarray(mask).save(tmp_path / f"drawn/{case.path.stem}.png")
    record = command("segment", "train", own_run, "--learn-from", tmp_path / "drawn", *SHORT, "--json").json()
    assert record["cross_validation"]["dice"] < 0.2


@pytest.mark.usefixtures("undrawn_masks")
def test_many_masks_are_partly_held_out_and_bad_folders_refused(own_run, masks, tmp_path, monkeypatch, command):
    train = "segment", "train", own_run, *SHORT, "--overwrite", "--learn-from"
    command(*train, tmp_path / "none").refused("--learn-from")
    command(*train, copy_masks(cases_in(own_run, "test"), masks, tmp_path / "tests")).refused("outside the test split")
    command(*train, masks, "--structures", "a=0").refused("liver=1")
    command(*train[:-1], "--structures", "a,b").refused("--learn-from")
    monkeypatch.setattr("lookalike.segment.drawings._GROUPS_FOR_VALIDATION", 20)
    monkeypatch.setattr("lookalike.segment.job._ENOUGH_DRAWN_IMAGES", 20)
    counts = {split: len(cases_in(own_run, split)) for split in ("train", "val")}
    record = command(*train, masks, "--json").json()
    assert record["masks_seen"] > 0 == record["proxies"] and record["validation_dice"] is not None
    assert record["masks_seen"] + record["masks_learned_from"] == sum(counts.values())
    record = command(*train, masks, "--masks", masks, "--json").json()
    assert (record["masks_learned_from"], record["masks_seen"]) == (counts["train"], counts["val"])


@pytest.mark.usefixtures("undrawn_masks")
def test_a_class_with_only_empty_masks_becomes_the_background(own_run, masks, tmp_path, command):
    train = cases_in(own_run, "train")
    drawn = copy_masks([case for case in train if case.label != "plain"][:8:2], masks, tmp_path / "drawn")
    for case in [case for case in train if case.label == "plain"][:3]:
        Image.new("L", (96, 72)).save(drawn / f"{case.path.stem}.png")
    assert command("segment", "train", own_run, "--learn-from", drawn, *SHORT).code == 0
    assert json.loads((own_run / "segmenter/segmenter.json").read_text())["settings"]["background_class"] == "plain"


@pytest.mark.parametrize("layout", ["values", "files"])
@pytest.mark.usefixtures("undrawn_masks")
def test_several_structures_come_out_as_they_went_in(layout, own_run, masks, tmp_path):
    (truths := tmp_path / "truths").mkdir()
    for file in masks.iterdir():
        stem, spot = file.stem.removesuffix("_mask"), np.asarray(Image.open(file)) > 0
        if layout == "values":
            Image.fromarray(np.where(spot, 3, binary_erosion(~spot, iterations=3)).astype(np.uint8)).save(
                truths / file.name
            )
        else:
            Image.fromarray(spot).save(truths / f"{stem}_spot.png")
            Image.fromarray(~spot).save(truths / f"{stem}_skin_mask.png")
    segment, test = lookalike.load(own_run).segment, cases_in(own_run, "test")[0].path
    segment.train(learn_from=truths, structures="skin=1,spot=3" if layout == "values" else (), **LEARNS)
    assert segment.structures == ["skin", "spot"]
    scores = segment.evaluate(masks=truths)
    each = [scores["per_structure"][name]["dice"] for name in segment.structures]
    assert min(each) > 0.7 and scores["dice"] == pytest.approx(np.mean(each))
    assert "Masks of each structure" in (own_run / "report.html").read_text()
    for row, value in zip(segment.predict(test, tmp_path / "out"), (1, 3), strict=True):
        written = np.asarray(Image.open(row["mask"])) == (value if layout == "values" else 255)
        assert (written == segment.mask(test, row["structure"])).all() and written.sum() == row["pixels"]


@pytest.mark.usefixtures("undrawn_masks", "no_plots")
def test_a_run_without_labels_learns_from_three_masks(pictures, masks, quick, tmp_path):
    (data := tmp_path / "data").mkdir()
    for picture in pictures[:24:2]:
        shutil.copy(picture, data)
    run = lookalike.run(data, tmp_path / "run", backbone=quick["backbone"], image_size=quick["image_size"])
    segment, drawn = (
        lookalike.load(run.path).segment,
        copy_masks(cases_in(run.path, "train")[:3], masks, tmp_path / "drawn"),
    )
    assert segment.train(learn_from=drawn, steps=1, encoder="none", settings={"width": 2})["proxies"] == 9
    assert segment.evaluate(masks=masks)["images"] == 9


@pytest.mark.usefixtures("undrawn_masks")
def test_other_data_leak_if_they_share_a_group_with_a_learned_mask(own_run, masks, tmp_path, command):
    val, test = cases_in(own_run, "val"), cases_in(own_run, "test")
    sibling = next(case for case in val[1:] if case.group == val[0].group)
    (added := tmp_path / "added").mkdir()
    drawn = copy_masks([val[0], *cases_in(own_run, "train")[:4:2]], masks, tmp_path / "drawn")
    for name, noise in zip("ab", np.random.default_rng(0).integers(0, 256, (2, 72, 96, 3), np.uint8), strict=True):
        Image.fromarray(noise).save(added / f"{name}.png")
    shutil.copy(masks / f"{val[0].path.stem}_mask.png", drawn / "a.png")
    write_csv(tmp_path / "added.csv", [{"path": str(added / "a.png"), "group": "newcomer"}])
    assert command("index", own_run, tmp_path / "added.csv").code == 0
    assert (
        command("segment", "train", own_run, "--learn-from", drawn, *SHORT, "--json").json()["masks_learned_from"] == 4
    )

    # Neither the learned validation image nor the learned image of the gallery is among the other data.
    rows = [{"path": str(case.path), "group": case.group} for case in (sibling, *test[:4])]
    write_csv(tmp_path / "other.csv", [*rows, {"path": str(added / "b.png"), "group": "newcomer"}])
    truths = copy_masks([sibling, *test[:4]], masks, tmp_path / "truths")
    shutil.copy(drawn / "a.png", truths / "b.png")
    metrics = command("segment", "evaluate", own_run, tmp_path / "other.csv", "--masks", truths, "--json").json()
    assert (metrics["images"], metrics["leaked_queries"]) == (4, 2)


def test_validation_labels_set_the_peak_that_a_mask_needs(segmented_run, tmp_path):
    folder = RunFolder(segmented_run)
    segmenter = open_segmenter(folder, "cpu")
    trainer = prepare(folder, segmenter.description.settings, None, Cache(tmp_path), "cpu").trainer
    rows = np.arange(60)
    pictures = trainer.images.read_several(rows.tolist())
    before = segmenter.probabilities(pictures)
    order = np.argsort(before.max(axis=(1, 2)))
    assert before[order[15]].max() > segmenter.threshold

    def with_background(chosen):
        labels, settings = (
            np.where(np.isin(rows, chosen), "clear", "spot"),
            updated(trainer.settings, background_class="clear"),
        )
        changed = replace(trainer, labels=labels, settings=settings, held_out=rows)
        return changed.with_least_peak(segmenter).probabilities(pictures)

    after = with_background(order[:20])
    assert (after[order].max(axis=(1, 2)) > segmenter.threshold).tolist() == [False] * 19 + [True] * 41
    assert (after[order[20:]] == before[order[20:]]).all()
    # If the background class has the highest peaks, only a fifth of the other images may lose their masks.
    assert (with_background(order[40:])[order[8:]] == before[order[8:]]).all()


def test_empty_validation_masks_set_the_least_peak_and_not_the_threshold(segmented_run, tmp_path):
    folder = RunFolder(segmented_run)
    segmenter = open_segmenter(folder, "cpu")
    trainer = prepare(folder, segmenter.description.settings, None, Cache(tmp_path), "cpu").trainer
    values = segmenter.probabilities(trainer.images.read_several(list(range(60))))
    order, size = np.argsort(values.max(axis=(1, 2))).tolist(), trainer.size

    def with_empty(empty):
        drawn = [(values[row] > segmenter.threshold) & (row not in empty) for row in order]
        regions = [PackedRegions.at_size(Regions(size, {1: mask} if mask.any() else {}), size) for mask in drawn]
        return replace(trainer, true_masks=TrueMasks(order, order, regions, [1.0] * 60))

    # The U-Net outlines something in every empty image, which a higher threshold would hide.
    metrics = with_empty(order[:45])._validate(segmenter, 0)
    assert metrics["threshold"] == pytest.approx(segmenter.threshold, abs=0.021)
    assert metrics["score"] > 0.95
    # Five masks are empty by mistake, so no more than five other images may lose theirs.
    after = with_empty(order[-5:]).with_least_peak(segmenter).probabilities(trainer.images.read_several(order))
    assert (after.max(axis=(1, 2)) > segmenter.threshold).tolist() == [False] * 5 + [True] * 55


def test_an_untrained_unet_starts_at_the_structures_shares():
    (unet := UNet(None, 4, (16, 16), outputs=2)).start_from(torch.tensor([0.2, 0.0]))
    shares = unet(torch.full((1, 16, 16, 3), 128.0)).sigmoid().mean(dim=(0, 2, 3))
    assert shares.tolist() == pytest.approx([0.2, 0.01], rel=0.3)


def test_the_probe_is_a_logistic_regression(monkeypatch):
    monkeypatch.setattr(probe, "_ITERATIONS", 200)
    features = torch.randn(4, 5, 6, 3, generator=torch.Generator().manual_seed(0)) + 1
    targets = (features[..., 0] + features[..., 1] ** 2 > 2)[:, None].float()
    reference = LogisticRegression(C=1 / (2 * probe._DECAY * targets.numel()), tol=1e-8)
    reference.fit(features.flatten(0, 2).double(), targets.flatten())
    expected = [*reference.coef_[0], *reference.intercept_]
    assert probe._fit(features, targets)[:, 0].tolist() == pytest.approx(expected, abs=2e-3)


def test_a_probe_makes_better_masks_than_the_rough_ones_that_it_learns_from(own_run, masks, tmp_path):
    setup = prepare(RunFolder(own_run), SegmentSettings(encoder="none"), masks, Cache(tmp_path), "cpu")
    trainer, true = setup.trainer, setup.trainer.true_masks
    shifts = np.random.default_rng(0).integers(-6, 7, (len(true), 2))
    rough = np.stack([np.roll(mask, shift, (1, 2)) for mask, shift in zip(true.stacked(), shifts, strict=True)])
    attention, rows = AttentionMaps(setup.network, trainer.settings, trainer.runtime), np.array(true.numbers)
    fitted = probe.fit_probe_to_attention(attention, trainer.images, rows, torch.tensor(rough), [], trainer.size)
    at = np.searchsorted(THRESHOLDS, fitted.threshold)
    before = true.dice_curves(rough.astype(float))[0].mean(axis=(0, 1))[at]
    assert dice_curve(fitted.source, true, trainer.images, trainer.labels)[at] > before + 0.05


def test_a_map_keeps_every_strong_piece_and_loses_the_weak_ones():
    maps = torch.tensor([[[1, 0.5, 0.1, 0.8, 0.1, 0.6, 0.5]]])
    assert probe._without_weak_pieces(maps)[0, 0].tolist() == pytest.approx([1, 0.5, 0.1, 0.8, 0.1, 0, 0])
