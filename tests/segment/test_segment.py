"""The `segment` commands, end to end."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import ExifTags, Image
from safetensors.torch import save_file

import lookalike
from lookalike.config.recipes import METHODS
from lookalike.config.segmenter import SegmentSettings
from lookalike.data.split_file import read_split
from lookalike.io import mask_folders
from lookalike.networks.devices import Runtime
from lookalike.networks.saving import open_encoder
from lookalike.report import drawing
from lookalike.segment.maps import AttentionMaps
from lookalike.segment.segmenter import open_segmenter
from lookalike.segment.trainer import SegmenterTrainer
from lookalike.storage.run_folder import RunFolder

SHORT = ("--steps", 4, "--encoder", "none", "--set", "width=4")


def names_in(run, split):
    return {sample.path.stem for sample in read_split(run / "split.csv").cases if sample.split == split}


@pytest.fixture
def blank_plots(monkeypatch):
    """Drawing takes longer than a short training. The page shows a plot if its file is there."""

    def publish(plot, stem):
        if not stem.name.startswith("masks-"):  # The plots of a comparison are drawn as usual.
            return drawing.publish(plot, stem)
        stem.parent.mkdir(exist_ok=True)
        Image.new("L", (1, 1)).save(stem.with_suffix(".png"))
        return ""

    monkeypatch.setattr("lookalike.report.masks.examples_plot", lambda examples, names: None)
    monkeypatch.setattr("lookalike.report.masks.publish", publish)


@pytest.fixture
def resnet_folder(tmp_path):
    """Random weights in timm's format."""
    (folder := tmp_path / "resnet").mkdir()
    (folder / "config.json").write_text('{"architecture": "resnet10t"}')
    save_file(timm.create_model("resnet10t").state_dict(), folder / "model.safetensors")
    return folder


@pytest.fixture
def opened_masks(monkeypatch):
    names, read = set(), mask_folders.read_regions
    monkeypatch.setattr(
        mask_folders, "read_regions", lambda file: names.add(file.stem.removesuffix("_mask")) or read(file)
    )
    return names


@pytest.mark.usefixtures("blank_plots")
def test_learning_reads_only_validation_masks_and_counts_them(own_run, masks, opened_masks, command):
    record = command("segment", "train", own_run, "--masks", masks, *SHORT, "--json").json()
    assert opened_masks == names_in(own_run, "val")
    assert (record["masks_seen"], record["chosen_by"]) == (len(opened_masks), "masks")
    stored = json.loads((own_run / "segmenter/segmenter.json").read_text())["record"]
    assert stored["threshold"] == pytest.approx((np.argmax(stored["curve"]) + 1) / 50)


@pytest.mark.usefixtures("blank_plots")
def test_it_learns_with_no_masks_and_repeats_itself(own_run, opened_masks, command):
    record = command("segment", "train", own_run, *SHORT, "--json").json()
    assert (record["masks_seen"], record["proxies"], opened_masks) == (0, len(names_in(own_run, "train")), set())
    assert (record["chosen_by"], record["cross_validation"]) == ("attention", None)
    assert "have not been scored" in (own_run / "report.html").read_text()
    weights = (own_run / "segmenter/weights.safetensors").read_bytes()
    command("segment", "train", own_run, *SHORT).refused("--overwrite")
    command("segment", "train", own_run, *SHORT, "--overwrite", "--masks", own_run / "figures").refused(
        "no usable mask"
    )
    command("segment", "train", own_run, *SHORT, "--overwrite", "--minutes", 1e-6).refused("Raise --minutes")
    assert (own_run / "segmenter/weights.safetensors").read_bytes() == weights
    for seed, same in ((1, False), (0, True)):
        assert command("segment", "train", own_run, *SHORT, "--overwrite", "--seed", seed).code == 0
        assert ((own_run / "segmenter/weights.safetensors").read_bytes() == weights) == same


def test_the_u_net_learns_what_the_maps_show(segmented_run, table, masks):
    metrics = lookalike.load(segmented_run).segment.evaluate(table, masks=masks, on="test")
    assert metrics["dice"] > 0.85 > 0.6 > metrics["simple"]["ellipse"]["dice"]


@pytest.mark.parametrize("method", [name for name in METHODS if name != "adsl"])
@pytest.mark.usefixtures("blank_plots")
def test_every_method_gives_maps(method, table, pictures, quick, tmp_path):
    segment = lookalike.train(table, tmp_path, method=method, **quick | {"steps": 2}).segment
    assert segment.train(steps=1, encoder="none", settings={"width": 2})["proxies"] == len(names_in(tmp_path, "train"))
    assert np.isfinite(segment.probability(pictures[0])).all()
    assert "Masks drawn at random" in (tmp_path / "report.html").read_text()


def test_maps_follow_a_mirrored_image_and_the_evidence(finished_run, pictures):
    network, image = open_encoder(finished_run, "cpu").network, Image.open(pictures[0]).resize((56, 42))

    def map_of(image, evidence=None, **settings):
        source = AttentionMaps(network, SegmentSettings(**settings), Runtime(network.device, "float32"), evidence)
        return source([image], [""])[0].numpy()

    mirrored = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    assert map_of(mirrored, spread=False) == pytest.approx(map_of(image, spread=False)[:, ::-1], abs=1e-3)
    assert map_of(image).any() and not map_of(image, torch.tensor([0.0] * 32 + [-1])).any()


def test_the_papers_recipe(own_run, command):
    flags = "--recipe", "paper", "--steps", 1, "--image-size", 32, "--json"
    record = command("segment", "train", own_run, *flags).json()
    stored = json.loads((own_run / "segmenter/segmenter.json").read_text())
    assert (record["chosen_by"], record["output_threshold"], stored["encoder"]) == ("otsu", 0.5, None)
    assert [stored["settings"][key] for key in ("width", "batch", "spread", "scale_maps")] == [32, 16, False, False]


@pytest.mark.usefixtures("blank_plots")
def test_a_background_class_and_an_encoder_that_is_not_needed_again(
    own_run, masks, pictures, resnet_folder, tmp_path, monkeypatch, command
):
    encoder = resnet_folder
    flags = "segment", "train", own_run, "--steps", 2, "--encoder", encoder
    command(*flags, "--background-class", "normal").refused("no class 'normal'", "plain")
    taught, learn = {}, SegmenterTrainer.from_targets

    def watched(self, rows, targets_of, *others):
        taught.update(zip(rows.tolist(), targets_of(np.arange(len(rows))).any(dim=(1, 2, 3)).tolist(), strict=True))
        return learn(self, rows, targets_of, *others)

    monkeypatch.setattr(SegmenterTrainer, "from_targets", watched)
    assert command(*flags, "--background-class", "Plain").code == 0
    samples = read_split(own_run / "split.csv").cases
    assert sorted(taught) == [row for row, one in enumerate(samples) if one.split == "train"]
    assert not any(own for row, own in taught.items() if samples[row].label == "plain")
    # The tiny model may find no evidence in an image.
    assert np.mean([own for row, own in taught.items() if samples[row].label != "plain"]) > 0.9
    assert open_segmenter(RunFolder(own_run), None).map_weights["evidence"].shape == (33,)
    shutil.rmtree(encoder)
    moved = own_run.rename(tmp_path / "moved")
    assert str(tmp_path) not in (moved / "segmenter/segmenter.json").read_text()
    assert lookalike.load(moved).segment.mask(pictures[0]).shape == (72, 96)
    assert command("segment", "evaluate", moved, "--masks", masks).code == 0


def test_masks_have_their_images_size_orientation_and_folders(segmented_run, pictures, tmp_path, command):
    (data := tmp_path / "data/deep").mkdir(parents=True)
    upright, exif = Image.open(pictures[0]).resize((301, 170)), Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, "a patient's name"
    upright.save(data.parent / "upright.png")
    upright.transpose(Image.Transpose.ROTATE_90).save(data / "turned.v2.png", exif=exif)
    (data / "broken.jpg").write_bytes(b"no image")
    out, flags = tmp_path / "out", ("--overlays", "--probabilities", "--json")
    result = command("segment", "predict", segmented_run, data.parent, "-o", out, *flags)
    assert [row["mask"] for row in result.json()] == [str(out / "deep/turned.v2.png"), str(out / "upright.png")]
    assert "broken.jpg" in result.err
    segment = lookalike.load(segmented_run).segment
    mask, probability = segment.mask(data.parent / "upright.png"), segment.probability(data.parent / "upright.png")
    assert mask.shape == (170, 301) and 0 < mask.mean() < 1
    for stem in ("upright", "deep/turned.v2"):
        assert (np.asarray(Image.open(out / f"{stem}.png")) != 255 * mask).mean() < 1e-3
        assert np.abs(np.asarray(Image.open(out / f"{stem}_probability.png")) - 255 * probability).max() < 0.6
        overlay = Image.open(out / f"{stem}_overlay.png")
        assert ((np.asarray(overlay) != np.asarray(upright)).any(axis=2) != mask).mean() < 1e-3
        assert not overlay.getexif()


def test_predict_never_writes_over_or_among_the_images(segmented_run, pictures, tmp_path, command):
    (data := tmp_path / "data").mkdir()
    image, predict = shutil.copy(pictures[0], data / "a.png"), ("segment", "predict", segmented_run)
    (tmp_path / "link").symlink_to(data)
    (table := tmp_path / "table.csv").write_text("path\ndata/a.png\n")
    shutil.copy(image, (tmp_path / "truth").mkdir() or tmp_path / "truth/a_mask.png")
    command(*predict, data, "-o", tmp_path / "truth", "--overwrite").refused("true masks", "a_mask.png")
    for given, out in (
        (data, data),
        (data, data / "masks"),
        (table, data / "masks"),
        (image, data),
        (data, tmp_path / "link"),
    ):
        command(*predict, given, "-o", out, "--overwrite").refused("among the images")
    assert [path.read_bytes() for path in data.iterdir()] == [pictures[0].read_bytes()]
    assert command(*predict, image, "-o", tmp_path / "out").code == 0
    command(*predict, data, "-o", tmp_path / "out").refused("a.png", "--overwrite")
    Image.open(image).save(data / "A.jpg")
    command(*predict, data, "-o", tmp_path / "new").refused("A.jpg", "the same mask file")


@pytest.mark.usefixtures("blank_plots")
def test_evaluate_scores_what_predict_writes_and_no_unusable_mask(
    segmented_run, table, masks, tmp_path, command, monkeypatch
):
    monkeypatch.setattr("lookalike.report.page.report_plots", lambda *_: {})
    run, masks = shutil.copytree(segmented_run, tmp_path / "run"), shutil.copytree(masks, tmp_path / "masks")
    missing, misshapen, empty, *others = sorted(names_in(run, "test"))
    (masks / f"{missing}_mask.png").unlink()
    Image.new("L", (72, 96)).save(masks / f"{misshapen}_mask.png")
    Image.new("L", (96, 72)).save(masks / f"{empty}_mask.png")
    lookalike.load(run).segment.predict(table, tmp_path / "out")
    dices = []
    for name in (empty, *others):
        found, truth = (
            np.asarray(Image.open(f)) > 0 for f in (tmp_path / f"out/{name}.png", masks / f"{name}_mask.png")
        )
        dices.append(2 * (found & truth).sum() / (found.sum() + truth.sum()) if (found | truth).any() else 1)

    result = command("segment", "evaluate", run, "--masks", masks, "--json")
    metrics = result.json()
    assert (metrics["dice"], metrics["images"]) == (pytest.approx(np.mean(dices), abs=1e-3), len(dices))
    assert metrics["with_object"]["dice"] == pytest.approx(np.mean(dices[1:]), abs=1e-3)
    assert sum(own["dice"] * own["images"] for own in metrics["per_class"].values()) == pytest.approx(sum(dices), 1e-3)
    assert len(metrics["unusable_masks"]) == 2 and missing in result.err and "72×96" in result.err
    other = command("segment", "evaluate", run, table, "--masks", masks, "--on", "test", "--json").json()
    assert other["dice"] == metrics["dice"]
    whole = command("segment", "evaluate", run, table.parent / "images", "--masks", masks, "--json").json()
    assert (whole["trained_images_left_out"], whole["per_class"]) == (len(names_in(run, "train")), {})

    for renew in (("segment", "evaluate", run, "--masks", masks, "--on", "val"), ("evaluate", run)):
        assert command(*renew).code == 0
        page = (run / "report.html").read_text()
        for text in (">Search</h2>", "Masks of the test images", "The worst masks", "maps by threshold"):
            assert page.count(text) == 1


def test_a_missing_damaged_or_outdated_segmenter(segmented_run, table, quick_flags, pictures, tmp_path, command):
    run = shutil.copytree(segmented_run, tmp_path / "run")
    predict, file = ("segment", "predict", run, pictures[0], "-o", tmp_path / "out"), run / "segmenter/segmenter.json"
    stored = json.loads(file.read_text())
    for change, word in (({"format_version": 99}, "Upgrade"), ({"record": None}, "damaged")):
        file.write_text(json.dumps(stored | change))
        command(*predict).refused(word)
    assert command("train", table, "-o", run, "--overwrite", *quick_flags).code == 0
    command(*predict).refused("segment train")


@pytest.mark.usefixtures("blank_plots")
def test_table_six(segmented_run, masks, resnet_folder, tmp_path, opened_masks, command):
    run = shutil.copytree(segmented_run, tmp_path / "run")
    stored = (run / "segmenter/weights.safetensors").read_bytes()
    flags = *SHORT, "--set", "scale_maps=false", "--classifiers", f"{resnet_folder},nonesuch", "--json"
    compare = "segment", "compare", run, "--masks", masks, *flags
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lookalike.report.masks.sources_plot", lambda rows, examples: None)
        patch.setattr("lookalike.report.masks.publish", lambda plot, stem: "")
        first = command(*compare, "--sources", "attention,grad-cam,arl,edam,adsl,a-grouping").json()
    assert opened_masks == names_in(run, "val") | names_in(run, "test")
    assert list(first["failed"]) == ["Attention, nonesuch", "Grad-CAM, nonesuch"]

    again = command(*compare)
    assert again.err.count("is already done") == 6 and names_in(run, "train") <= opened_masks
    rows = {row["name"].partition(",")[0]: row for row in again.json()["rows"]}
    learned = ["Attention", "Grad-CAM", "ARL", "EDAM", "ADSL", "A-grouping"]
    assert [name for name in rows if "raw" in rows[name]] == ["All foreground", "Centred ellipse", "Otsu", *learned]
    assert [name for name in rows if "refined" in rows[name]][:-1] == [*learned, "True masks (upper bound)"]
    assert len({rows[name]["raw"]["dice"] for name in learned}) == 6
    assert rows["A-grouping"]["curve"][24] > 0  # Its attention is scaled whatever the recipe, and so reaches 0.5.
    own = command("segment", "evaluate", run, "--masks", masks, "--json").json()
    assert rows["The run's segmenter"]["refined"]["dice"] == pytest.approx(own["dice"], abs=0.02)
    assert (run / "segmenter/weights.safetensors").read_bytes() == stored
    assert "EDAM" in (run / "mask-comparison/comparison.html").read_text()
    command(*compare, "--seed", 1).refused("--overwrite")
    command(*compare, "-o", run / "figures", "--overwrite").refused("not a comparison")
