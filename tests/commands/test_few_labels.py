"""Runs with no labels or few, from an earlier model, and from a model's folder alone."""

import csv
import shutil

import numpy as np
import pytest
import torch
from helpers import scene, weights, write_dicom
from pydicom.uid import SegmentationStorage

import lookalike
from lookalike.data.split_file import read_split
from lookalike.training.trainer import Trainer


@pytest.fixture(scope="module")
def cases(table):
    with table.open() as file:
        return [row | {"path": table.parent / row["path"]} for row in csv.DictReader(file)]


def write_table(path, rows, columns=("path", "label", "group")):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


def with_labels(cases, count):
    """One image each of so many groups of every class."""
    kept = {}
    for row in cases[::2]:
        kept.setdefault(row["label"], []).append(row["path"])
    chosen = {path for paths in kept.values() for path in paths[:count]}
    return [row | {"label": row["label"] if row["path"] in chosen else ""} for row in cases]


def test_a_folder_without_labels_gives_a_whole_run(command, pictures, quick_flags, tmp_path, request):
    run, folder = tmp_path / "run", pictures[0].parent
    outcome = command("run", folder, "-o", run, *quick_flags)
    assert outcome.code == 0, outcome.err
    assert "nothing is trained" in outcome.err
    model = lookalike.load(run)
    assert model.subspace_names == ["content", "appearance"]
    rows = model.search(pictures[0], 200)
    assert len(rows) == len(pictures)
    assert (rows[0]["path"], rows[0]["vote"]) == (str(pictures[0]), None)
    why = model.explain(pictures[0], rows[1]["path"])
    assert why.map_a.sum() + why.whole_a == pytest.approx(rows[1]["similarity"], abs=1e-4)
    assert model.search(pictures[0], 5, box=(0, 0, 0.5, 0.5)) != rows[:5]
    assert model.search(scene(0), 1)[0]["unfamiliar"]
    assert len(model.cluster(folder, 3)) == len(pictures)
    assert "120 images from 60 groups, with no labels" in (run / "report.html").read_text()
    assert {"map.png", "clusters.png", "neighbours.png"} <= {path.name for path in (run / "figures").iterdir()}
    command("predict", run, pictures[0]).refused("no classes")
    command("segment", "train", run).refused("trained on labels")
    request.getfixturevalue("undrawn_plots")
    assert command("run", "-o", run, "--resume").code == 0
    assert command("remove", run, "--case", pictures[0]).code == 0
    assert command("evaluate", run, "--no-report", "--json").json()["queries"] == len(pictures) - 1


@pytest.mark.usefixtures("undrawn_plots")
class TestWithoutPlots:
    def test_groups_score_a_run_without_labels(self, cases, quick, tmp_path):
        model = lookalike.run(write_table(tmp_path / "t.csv", cases, ("path", "group")), tmp_path / "run", **quick)
        vectors, groups = model.embed([row["path"] for row in cases]), np.array([row["group"] for row in cases])
        nearest = (vectors @ vectors.T - 9 * np.eye(len(cases))).argmax(axis=1)
        assert model.metrics["same_group_recall_at_1"] == pytest.approx((groups[nearest] == groups).mean())
        assert abs(np.median(vectors @ vectors.T)) < 0.2

    def test_labels_that_were_not_named_are_not_ignored(self, command, cases, quick_flags, tmp_path):
        table = write_table(tmp_path / "t.csv", [row | {"dx": row["label"]} for row in cases], ("path", "dx"))
        command("run", table, "-o", tmp_path / "run", *quick_flags).refused("--label", "--method untrained")

    def test_the_untrained_method_reads_no_label_but_is_scored(self, cases, table, quick, tmp_path):
        model = lookalike.run(table, tmp_path / "a", method="untrained", **quick)
        assert 0 < model.metrics["auroc"] <= 1
        split = {one.path: one.split for one in read_split(model.path / "split.csv").cases}
        blind = write_table(
            tmp_path / "t.csv", [row | {"split": split[row["path"]]} for row in cases], ("path", "split")
        )
        lookalike.train(blind, tmp_path / "b", method="untrained", **quick)
        torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"))

    @pytest.mark.parametrize(("count", "method"), [(2, "auto"), (3, "adsl"), (2, "untrained")])
    def test_a_few_labels_train_by_folds_and_all_images_are_indexed(
        self, command, cases, quick, tmp_path, monkeypatch, count, method
    ):
        seen, begin = [], Trainer.__init__
        monkeypatch.setattr(Trainer, "__init__", lambda *own: seen.append(own[5]) or begin(*own))
        rows = with_labels(cases, count)
        model = lookalike.run(write_table(tmp_path / "t.csv", rows), tmp_path / "run", method=method, **quick)
        assert (model.metrics["split"], model.metrics["folds"], model.metrics["queries"]) == ("folds", 5, 4 * count)
        if method != "untrained":
            *folds, last = seen
            assert sorted(row for fold in folds for row in fold.val) == last.train.tolist() == list(range(4 * count))
            assert not any(set(fold.train) & set(fold.val) for fold in folds)
        assert len(model.search(cases[0]["path"], 200)) == len(cases)
        # A tiny random backbone may not beat the trivial baseline, and the note that says so comes first.
        notes = [note for note in model.predict(cases[0]["path"]).notes if not note.startswith("Do not rely")]
        assert f"calibrated on {4 * count}" in notes[0]

        query = next(row["path"] for row in rows if not row["label"])
        (own,), labelled = model.search(query, 1), model.search(query, 1, where="label!=")
        assert (own["label"], own["vote"]) == (None, labelled[0]["label"])
        assert command("evaluate", model.path).code == 0

    def test_a_folder_called_unlabelled_is_no_class_and_a_segmentation_in_it_no_case(self, cases, quick, tmp_path):
        for row in with_labels(cases, 2)[:80]:
            (folder := tmp_path / "data" / (row["label"] or "Unlabeled")).mkdir(parents=True, exist_ok=True)
            shutil.copy(row["path"], folder)
        mask = np.eye(48, dtype=np.uint8)
        write_dicom(tmp_path / "data/Unlabeled/outline.dcm", mask, SOPClassUID=SegmentationStorage)
        model = lookalike.run(tmp_path / "data", tmp_path / "run", **quick)
        assert set(model.classes) <= {row["label"] for row in cases}
        assert len(model.search(cases[0]["path"], 200)) == 80

    def test_folders_that_name_patients_stay_out_of_the_model(self, command, cases, quick_flags, tmp_path):
        for number, row in enumerate(cases[:24]):
            (folder := tmp_path / "data" / f"MRN{number % 3}").mkdir(parents=True, exist_ok=True)
            shutil.copy(row["path"], folder)
        found = command("run", folder.parent, "-o", tmp_path / "run", "--no-folder-labels", "--json", *quick_flags)
        assert found.json()["queries"] == 24
        for name in ("model/model.json", "model-card.md"):
            assert "MRN" not in (tmp_path / "run" / name).read_text()

    def test_duplicates_alone_are_no_groups(self, cases, quick, tmp_path):
        rows = [*cases, *(row | {"path": shutil.copy(row["path"], tmp_path)} for row in cases[::2])]
        table = write_table(tmp_path / "t.csv", rows, ("path", "label"))
        assert "same_group_recall_at_1" not in lookalike.run(table, tmp_path / "run", group="none", **quick).metrics

    def test_a_run_with_folds_learns_masks_and_is_no_fair_start(self, command, cases, quick, masks, tmp_path):
        table = write_table(tmp_path / "t.csv", with_labels(cases, 3))
        first = lookalike.train(table, tmp_path / "a", settings={"fall_back": False}, **quick | {"steps": 2}).path
        segment = "segment", "train", first, "--steps", 1, "--encoder", "none", "--set", "width=2", "--threshold", 0.5
        command(*segment, "--masks", masks).refused("validation_folds=0")
        assert command(*segment).code == 0
        outcome = command("train", table, "--start-from", first, "--steps", 2, "-o", tmp_path / "b")
        assert "has learned 12 of the images that are held out" in outcome.err

    def test_one_label_a_class_is_refused(self, command, cases, quick_flags, tmp_path):
        table = write_table(tmp_path / "t.csv", with_labels(cases, 1))
        command("run", table, "-o", tmp_path / "run", *quick_flags).refused("only one image")

    def test_training_goes_on_from_a_model_with_other_classes(self, command, cases, quick, tmp_path):
        backbone = shutil.copytree(quick["backbone"], tmp_path / "backbone")
        options = quick | {"backbone": backbone, "settings": {"fall_back": False}}
        first = lookalike.train(write_table(tmp_path / "a.csv", cases[:90]), tmp_path / "first", **options)
        shutil.rmtree(backbone)
        renamed = [row | {"label": row["label"].replace(first.classes[0], "new")} for row in cases]
        table, paths = write_table(tmp_path / "b.csv", renamed), [row["path"] for row in cases[:5]]
        still = {"objective.emphasis": 1, "optimiser.rate": 1e-9}
        second = lookalike.run(table, tmp_path / "second", start_from=first.path, steps=2, settings=still)
        assert "new" in second.classes
        for key, before in weights(first.path).items():
            if not any(part in key for part in ("emphasis", "appearance", "detectors")):
                torch.testing.assert_close(weights(second.path)[key], before)
        np.testing.assert_allclose(
            lookalike.load(second.path / "untrained").embed(paths), first.embed(paths), atol=1e-6
        )
        splits = [{one.path: one.split for one in read_split(run.path / "split.csv").cases} for run in (first, second)]
        assert splits[0].items() <= splits[1].items()
        assert str(tmp_path) not in (second.path / "report.html").read_text()

        start = ("train", table, "--steps", 2, "--start-from", first.path)
        assert command(*start, "-o", tmp_path / "third", "--method", "diva", "--frozen", 0).code == 0
        command(*start, "-o", first.path, "--overwrite").refused("would be lost")
        command(*start, "-o", tmp_path / "x", "--backbone", "resnet18").refused("--backbone")
        command(*start, "-o", tmp_path / "x", "--image-size", 84).refused("image size")


def test_a_colleague_needs_only_the_models_folder(command, finished_run, cases, table, pictures, tmp_path):
    model, run = shutil.copytree(finished_run / "model", tmp_path / "model"), tmp_path / "theirs"
    own = write_table(tmp_path / "own.csv", cases[:40])
    command("index", model, own).refused("-o")
    assert len(command("index", model, own, "-o", run, "--json").json()["added"]) == 40
    rows = command("search", run, pictures[0], "-k", 200, "--json").json()
    assert {row["path"] for row in rows} == {str(row["path"]) for row in cases[:40]}
    expected = command("predict", finished_run, pictures[0], "--json").json()
    for source in (model, run):
        assert command("predict", source, pictures[0], "--json").json() == expected
        found = command("evaluate", source, table, "--json").json()
        vectors = lookalike.load(source).embed([row["path"] for row in cases])
        score = lookalike.score(vectors, [row["label"] for row in cases], [row["group"] for row in cases])
        assert found["map_at_r"] == pytest.approx(score["map_at_r"], abs=1e-3)
        command("evaluate", source).refused("DATA")
    command("index", model, own, "-o", run).refused("--overwrite")
    assert len(command("index", run, table, "--json").json()["added"]) == len(cases) - 40
    assert sorted(path.name for path in model.iterdir()) == sorted(path.name for path in (run / "model").iterdir())
