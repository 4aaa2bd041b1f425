"""The headline leaves out leaked images, and the opening of each result says what is wrong with it."""

import json
import shutil

import numpy as np
import pytest

import lookalike
from lookalike.storage.spreadsheet import read_csv, write_csv

pytestmark = pytest.mark.usefixtures("undrawn_plots")
SEGMENTER = ["--steps", 1, "--encoder", "none", "--image-size", 32, "--set", "width=4"]


def leaky_table(table, folder, clean):
    """All but the last `clean` test images share their group with a training image."""
    rows = [
        row | {"path": str(table.parent / row["path"]), "split": ("train", "train", "val", "test")[n // 2 % 4]}
        for n, row in enumerate(read_csv(table))
    ]
    tested = [row for row in rows if row["split"] == "test"]
    for row, trained in zip(tested[: len(tested) - clean], (r for r in rows if r["split"] == "train"), strict=False):
        row["group"] = trained["group"]
    write_csv(folder / "leaky.csv", [row | {"sex": "fm"[n // 8 % 2]} for n, row in enumerate(rows)])
    return folder / "leaky.csv"


def test_every_metric_leaves_out_the_leaked_images(table, masks, quick_flags, tmp_path, command):
    data, run = leaky_table(table, tmp_path, clean=20), tmp_path / "run"
    assert command("train", data, "-o", run, *quick_flags).code == 0
    metrics = command("evaluate", run, "--by", "sex", "--json").json()
    said = read_csv(run / "predictions.csv")
    clean = [row for row in said if row["leaked"] == "False"]
    assert (metrics["leaked_queries"], len(clean), len(said)) == (10, 20, 30)
    for own, rows in ((metrics, clean), (metrics["with_leaks"], said)):
        assert own["accuracy"] == pytest.approx(np.mean([row["label"] == row["predicted"] for row in rows]))
        assert own["queries"] + own["queries_left_out"] == len(rows)
        assert own["protocols"]["against_training"]["model"]["queries"] == len(rows)
        for parts in (own["answers_per_class"], own["subgroups"]["sex"]["values"]):
            assert sum(one["images"] for one in parts.values()) == len(rows)
    assert "of the 20 test images that do not leak" in (run / "report.html").read_text(encoding="utf-8")

    model, tested = lookalike.load(run), [row["path"] for row in said]
    np.savez(tmp_path / "vectors.npz", paths=tested, embeddings=model.embed(tested))
    scored = command("score", tmp_path / "vectors.npz", data, "--json").json()
    other = command("evaluate", run, data, "--on", "test", "--json").json()
    for one in (scored, other):
        assert one["map_at_r"] == pytest.approx(metrics["map_at_r"], abs=0.01)
        assert (one["leaked_queries"], one["queries"]) == (10, metrics["queries"])
        assert one["with_leaks"]["queries"] == metrics["with_leaks"]["queries"]

    # After one step the masks are useless.
    assert "The masks are no better than" in command("segment", "train", run, "--masks", masks, *SEGMENTER).out
    for source in ([], [data, "--on", "test"]):
        found = command("segment", "evaluate", run, *source, "--masks", masks, "--json").json()
        assert (found["images"], found["simple"]["otsu"]["images"], found["with_leaks"]["images"]) == (20, 20, 30)
        assert found["warnings"][0].startswith("The masks are no better than")
    page = (run / "report.html").read_text(encoding="utf-8")
    assert page.index("The masks are no better than") < page.index('class="result"')
    compared = command("segment", "compare", run, "--masks", masks, "--sources", "supervised", *SEGMENTER, "--json")
    own = compared.json()["rows"][-1]["refined"]
    assert (own["dice"], own["with_leaks"]["dice"]) == pytest.approx((found["dice"], found["with_leaks"]["dice"]))
    assert "The run's segmenter” are no better than" in " ".join(compared.json()["warnings"])


@pytest.mark.parametrize("clean", [0, 1])
def test_a_split_that_leaks_throughout_gives_no_inflated_headline(clean, table, masks, quick_flags, tmp_path, command):
    data, run = leaky_table(table, tmp_path, clean), tmp_path / "run"
    outcome = command("run", data, "-o", run, *quick_flags)
    assert outcome.code == 0, outcome.err
    metrics = json.loads((run / "metrics.json").read_text())
    assert "recall_at_1" not in metrics and "recall_at_1" in metrics["with_leaks"]
    assert sum(one["images"] for one in metrics.get("answers_per_class", {}).values()) == clean
    assert sum(row["leaked"] == "False" for row in read_csv(run / "predictions.csv")) == clean
    for text in (outcome.out, *((run / name).read_text("utf-8") for name in ("report.html", "model-card.md"))):
        assert ("So few remain" if clean else "no honest metric") in text and "with no labels" not in text
    assert "Without labels" not in outcome.out
    assert command("evaluate", run, "--by", "sex").code == 0
    assert command("evaluate", run, data, "--on", "test", "-o", tmp_path / "other").code == 0
    command("compare", data, "-o", tmp_path / "comparison", *quick_flags).refused("too few others", "--split none")
    assert command("segment", "train", run, *SEGMENTER).code == 0
    assert command("segment", "evaluate", run, "--masks", masks).code == 0
    found = json.loads((run / "mask-metrics.json").read_text())
    assert (found["images"], "dice" in found, found["with_leaks"]["images"]) == (clean, bool(clean), 30)


def test_other_data_leak_through_the_group_of_a_validation_image(finished_run, tmp_path):
    own = read_csv(finished_run / "split.csv")
    rows = [{key: row[key] for key in ("path", "label", "group")} for row in own if row["split"] == "test"]
    rows[0]["group"] = next(row["group"] for row in own if row["split"] == "val")
    write_csv(tmp_path / "other.csv", rows)
    metrics = lookalike.evaluate(finished_run, tmp_path / "other.csv")
    assert metrics["leaked_queries"] == 1
    assert sum(one["images"] for one in metrics["answers_per_class"].values()) == len(rows) - 1


def test_a_useless_model_says_so_before_any_figure(finished_run, tmp_path, command):
    run = shutil.copytree(finished_run, tmp_path / "run")
    rows = [row for row in read_csv(run / "split.csv") if row["split"] != "train"]
    # The labels are dealt in turn, whatever the images show.
    labels = sorted({row["label"] for row in rows})
    write_csv(
        data := tmp_path / "dealt.csv", [{"path": row["path"], "label": labels[n % 4]} for n, row in enumerate(rows)]
    )
    outcome = command("evaluate", run, data, "-o", out := tmp_path / "out")
    warnings = json.loads((out / "metrics.json").read_text())["warnings"]
    page, card = ((out / name).read_text(encoding="utf-8") for name in ("report.html", "model-card.md"))
    for subject, warning in zip(("The predictions are", "The search is"), warnings, strict=False):
        words = f"{subject} no better than"
        assert warning.startswith(words) and words in outcome.out and words in outcome.err
        assert page.index(words) < page.index('class="result"') and card.index(words) < card.index("## Model")
