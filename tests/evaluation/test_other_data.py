"""External validation: `evaluate RUN DATA`."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

import lookalike
from lookalike.storage.spreadsheet import read_csv, write_csv

pytestmark = pytest.mark.usefixtures("undrawn_plots")


def rows_of(run, split):
    rows = read_csv(run / "split.csv")
    return [{key: row[key] for key in ("path", "label", "group")} for row in rows if row["split"] == split]


def table_of(rows, tmp_path):
    write_csv(tmp_path / "other.csv", rows)
    return tmp_path / "other.csv"


def test_the_runs_own_test_images_as_other_data_change_nothing(finished_run, tmp_path, command):
    rows, learned = rows_of(finished_run, "test"), rows_of(finished_run, "train")
    ImageOps.mirror(Image.open(learned[0]["path"])).resize((112, 84)).save(tmp_path / "copy.png")
    more = [learned[0] | {"path": str(tmp_path / "copy.png"), "group": "new"}, *learned[2:5]]
    data, out = table_of([row | {"label": row["label"].upper()} for row in rows + more], tmp_path), tmp_path / "out"
    before = {file: file.read_bytes() for file in finished_run.iterdir() if file.is_file()}
    other = command("evaluate", finished_run, data, "-o", out, "--json").json()
    own = json.loads((finished_run / "metrics.json").read_text())

    assert (other["trained_images_left_out"], other["near_copies_left_out"], other["queries"]) == (3, 1, len(rows))
    for name in ("recall_at_1", "accuracy", "auroc", "differential_size"):
        assert other[name] == pytest.approx(own[name])
    assert list(other["protocols"]) == ["against_each_other", "against_training"]
    searches = [one["protocols"]["against_training"]["model"]["map_at_r"] for one in (other, own)]
    assert searches[0] == pytest.approx(searches[1])
    change = other["change_from_test"]
    for gap in (change["balanced_accuracy"], change["recall_at_1"], change["sensitivity"]["PLAIN"]):
        assert (gap["value"], gap["verdict"]) == (pytest.approx(gap["against"]), "within noise")

    said, predicted = read_csv(out / "predictions.csv"), lookalike.load(finished_run).predict([r["path"] for r in rows])
    assert [row["path"] for row in said] == [row["path"] for row in rows]
    assert [row["differential"].lower().split("|") for row in said] == predicted.differential
    assert "Change from the run" in (out / "report.html").read_text(encoding="utf-8")
    assert json.loads((out / "metrics.json").read_text())["accuracy"] == other["accuracy"]
    assert before == {file: file.read_bytes() for file in before}
    command("evaluate", finished_run, data, "-o", out).refused("--overwrite")
    command("evaluate", finished_run, data, "-o", tmp_path, "--overwrite").refused("not a report")
    command("evaluate", finished_run, data, "-o", finished_run, "--overwrite").refused("is a run")
    command("evaluate", finished_run, tmp_path, "-o", tmp_path / "report").refused("among the images")


def test_scoring_the_runs_validation_images_is_told(finished_run, tmp_path):
    validated = rows_of(finished_run, "val")
    data = table_of(validated + rows_of(finished_run, "test"), tmp_path)
    told = f"{len(validated)} of these images are in the run's validation split"
    assert any(text.startswith(told) for text in lookalike.evaluate(finished_run, data)["warnings"])
    assert not any("chose the model" in text for text in lookalike.evaluate(finished_run, data, on="test")["warnings"])


def test_classes_that_either_side_lacks(finished_run, tmp_path, command):
    rows = [row | {"label": row["label"].replace("ringed", "halo")} for row in rows_of(finished_run, "test")]
    metrics = lookalike.evaluate(finished_run, table_of(rows, tmp_path), out=tmp_path / "out")
    assert metrics["unknown_classes"]["halo"]["images"] == sum(row["label"] == "halo" for row in rows)
    own = json.loads((finished_run / "metrics.json").read_text())["answers_per_class"]
    shared = np.mean([one["sensitivity"] for label, one in own.items() if label != "ringed"])
    assert metrics["change_from_test"]["balanced_accuracy"]["against"] == pytest.approx(shared)
    assert "auroc" not in metrics["change_from_test"]
    for file in ("report.html", "model-card.md", "metrics.json"):
        text = (tmp_path / "out" / file).read_text(encoding="utf-8")
        assert "does not know halo" in text and "have no ringed" in text

    one_class = table_of([row | {"group": ""} for row in rows if row["label"] == "plain"], tmp_path)
    outcome = command("evaluate", finished_run, one_class, "--group", "none", "-o", tmp_path / "out", "--overwrite")
    assert "Sensitivity" in outcome.out
    for file in ("report.html", "model-card.md"):
        assert "its own group" not in (tmp_path / "out" / file).read_text(encoding="utf-8")
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert (metrics["accuracy"], "recall_at_1" in metrics) == (own["plain"]["sensitivity"], False)


def test_a_gallery_that_has_grown_is_searched_too_but_never_for_the_query_itself(own_run, tmp_path):
    rows = rows_of(own_run, "test")
    model, data = lookalike.load(own_run), table_of(rows, tmp_path)
    model.index(data, include_held_out=True)
    found = lookalike.evaluate(model, data)["protocols"]["against_gallery"]["model"]
    nearest = model.search([row["path"] for row in rows], k=1, exclude_own_group=True)
    assert found["gallery"] == len(rows) + len(rows_of(own_run, "train"))
    assert found["recall_at_1"] == pytest.approx(
        np.mean([a["label"] == b["label"] for a, b in zip(rows, nearest, strict=True)])
    )


def test_without_its_images_a_run_still_has_its_gallery_and_a_model_its_answers(own_run, tmp_path):
    data, own = table_of(rows_of(own_run, "test"), tmp_path), lookalike.load(own_run).metrics
    write_csv(own_run / "split.csv", [row | {"path": row["path"] + "x"} for row in read_csv(own_run / "split.csv")])
    metrics = lookalike.evaluate(own_run, data, out=tmp_path / "a")
    expected = own["protocols"]["against_training"]["model"]["map_at_r"]
    assert metrics["protocols"]["against_gallery"]["model"]["map_at_r"] == pytest.approx(expected, abs=1e-4)
    assert any("can no longer be read" in warning for warning in metrics["warnings"])
    alone = lookalike.evaluate(shutil.copytree(own_run / "model", tmp_path / "model"), data, out=tmp_path / "b")
    assert alone["accuracy"] == own["accuracy"]
    assert "without the list of its training images" in (tmp_path / "b/report.html").read_text(encoding="utf-8")


def test_another_clinics_running_numbers_are_no_leak(finished_run, tmp_path, command):
    rows = []
    for number, (row, trained) in enumerate(
        zip(rows_of(finished_run, "test"), rows_of(finished_run, "train"), strict=False)
    ):
        rows.append(row | {"path": shutil.copy(row["path"], tmp_path / f"{number}.png"), "group": trained["group"]})
    data = table_of(rows, tmp_path)
    metrics = lookalike.evaluate(finished_run, data)
    assert (metrics["leaked_queries"], sum("--same-patients" in text for text in metrics["warnings"])) == (0, 1)
    assert command("evaluate", finished_run, data, "--same-patients", "--json").json()["leaked_queries"] == len(rows)
