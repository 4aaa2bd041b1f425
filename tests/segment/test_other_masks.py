"""ADSL's table VI as published: the sources learn on one data set, and another has the masks."""

import shutil

import torch
from PIL import Image
from torch import nn

from lookalike.config.settings import read_config
from lookalike.data.leaks import leaked_rows
from lookalike.data.split_file import read_split
from lookalike.data.synthetic import generate
from lookalike.networks.backbones.sources import locate
from lookalike.papers.mask_baselines import GradCam
from lookalike.papers.mask_comparison import with_other_masks
from lookalike.segment.trainer import SegmenterTrainer
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.spreadsheet import write_csv

SHORT = ("--steps", 2, "--encoder", "none", "--set", "width=2")


def test_other_data_choose_the_threshold_and_are_scored(finished_run, tmp_path, command, monkeypatch):
    other = generate(tmp_path / "other", cases=10, seed=1).parent
    training = [one for one in read_split(finished_run / "split.csv").cases if one.split == "train"]
    shutil.copy(training[0].path, other / "images/copy.png")
    Image.open(training[1].path).save(other / "images/near.jpg", quality=95)
    learned_from, from_targets = [], SegmenterTrainer.from_targets

    def watched(self, rows, *more):
        learned_from.append({self.images.digests[row] for row in rows})
        return from_targets(self, rows, *more)

    monkeypatch.setattr(SegmenterTrainer, "from_targets", watched)
    monkeypatch.setattr("lookalike.papers.mask_comparison.locate", lambda name, _: locate(name, False))
    monkeypatch.setattr("lookalike.report.masks.publish", lambda plot, stem: "")
    compare = ("segment", "compare", finished_run, other / "images", "--masks", other / "masks", "-o", tmp_path / "out")
    sources = ("--sources", "grad-cam,edam,supervised", "--classifiers", "test_resnet")
    outcome = command(*compare, *sources, *SHORT, "--json")
    result, own = outcome.json(), {one.digest for one in training}
    assert "Leaving out 1 image that" in outcome.err and "Leaving out 1 near copy" in outcome.err
    assert (result["failed"], result["other_data"], result["unusable_masks"]) == ({}, True, 0)
    assert learned_from[0] == learned_from[1] == own and not learned_from[2] & own
    # The other files are named as the run's, so some of them have the group of a training image.
    assert len(learned_from[2]) + result["masks_seen"] + result["images"] + result["leaked_queries"] == 20
    assert "another data set" in (tmp_path / "out/comparison.md").read_text()
    (tmp_path / "seen").mkdir()
    shutil.copy(training[0].path, tmp_path / "seen")
    command(*compare[:3], tmp_path / "seen", *compare[4:], *SHORT).refused("has none for a val split")


def test_other_data_take_the_runs_spelling_and_a_shared_patient_is_a_leak(finished_run, tmp_path):
    run, samples = RunFolder(finished_run), read_split(finished_run / "split.csv").cases
    new = [one for one in samples if one.split != "train"]
    rows = [
        {"path": str(one.path), "label": one.label.upper(), "group": one.group, "split": "val"}
        | ({"split": "test"} if one.split == "test" else {})
        for one in new
    ]
    rows[0] |= {"label": "unheard of", "group": "alone", "split": "train"}
    rows[1] |= {"group": next(one.group for one in samples if one.split == "train")}
    write_csv(tmp_path / "other.csv", rows)
    mixed = with_other_masks(run, read_config(run.config), tmp_path / "other.csv", {}, Cache(None))
    labels = {one.path: one.label for one in mixed.cases if one.split != "train"}
    assert labels == {one.path: one.label for one in new} | {new[0].path: ""}
    assert new[1].path in [mixed.cases[row].path for row in leaked_rows(mixed, new[1].split)]


def test_scoring_the_runs_validation_images_is_told(finished_run, tmp_path):
    run, samples = RunFolder(finished_run), read_split(finished_run / "split.csv").cases

    def told(splits):
        rows = [{"path": str(one.path), "label": one.label, "split": splits[one.split]} for one in samples]
        write_csv(tmp_path / "other.csv", rows)
        mixed = with_other_masks(run, read_config(run.config), tmp_path / "other.csv", {}, Cache(None))
        return [text.split()[0] for text in mixed.warnings if "chose the model" in text]

    assert told({"train": "train", "val": "val", "test": "test"}) == []
    assert told({"train": "train", "val": "test", "test": "val"}) == [str(sum(one.split == "val" for one in samples))]


def test_an_image_without_a_class_gets_the_likeliest():
    baseline = GradCam(nn.Identity(), 3, 3)
    baseline.logits.load_state_dict({"weight": torch.eye(3), "bias": torch.zeros(3)})
    assert baseline.predict(torch.eye(3)[[2, 0], :, None, None].expand(-1, -1, 2, 2)).tolist() == [2, 0]
