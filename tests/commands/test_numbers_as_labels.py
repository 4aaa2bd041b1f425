"""Every command, on images whose label is a number."""

import shutil

import numpy as np
import pandas
import pytest
from PIL import Image
from sklearn.metrics import mean_absolute_error

import lookalike
from lookalike.api.opening import open_encoder
from lookalike.cli import main
from lookalike.evaluation import precision
from lookalike.inference.runtime import has_bfloat16


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """The age is the brightness, except that the first image is labelled wrongly."""
    folder, rng = tmp_path_factory.mktemp("ages"), np.random.default_rng(0)
    ages = np.r_[20, 20, np.repeat(rng.uniform(20, 80, 119).round(1), 2)]
    for row, age in enumerate(ages):
        pixels = rng.normal((40 + 2 * age, 120, 200 - 2 * age), 25, (42, 56, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{row}.png")
    ages[0], rows = 79, np.arange(240)
    table = {
        "path": [f"{row}.png" for row in rows],
        "age": ages,
        "group": rows // 2,
        "site": np.array(["a", "b"])[rows // 2 % 2],
    }
    splits = np.array(["train", "train", "train", "val", "test"])[rows // 2 % 5]
    pandas.DataFrame(table | {"split": splits}).to_csv(folder / "cases.csv", index=False)
    return folder / "cases.csv"


@pytest.fixture(scope="module")
def model(cases, quick_flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "age"
    main(["run", str(cases), "-o", str(out), "--target", "age", *quick_flags, "--set", "fall_back=false"])
    return lookalike.load(out)


@pytest.mark.skipif(not has_bfloat16(), reason="this CPU has no bfloat16")
def test_the_trial_of_bfloat16_compares_the_predicted_numbers(model, tmp_path, new_graphs, monkeypatch):
    monkeypatch.setattr(precision, "_FEWEST_BYTES_OF_WEIGHTS", 0)
    backend = open_encoder(shutil.copytree(model.path, tmp_path / "run"), "cpu").backend
    assert 0 < backend.stored.facts["bfloat16"]["prediction_change"] < 0.5


def test_a_run_reports_the_errors_of_its_predictions(model, cases):
    metrics, rows, table = model.metrics, pandas.read_csv(model.path / "predictions.csv"), pandas.read_csv(cases)
    median = table.age[table.split == "train"].median()
    assert metrics["mean_error"] == pytest.approx(mean_absolute_error(rows.label, rows.value))
    assert metrics["mean_error_of_median"] == pytest.approx((rows.label - median).abs().mean())
    assert metrics["interval_coverage"] == pytest.approx(rows.label.between(rows.low, rows.high).mean())
    assert metrics["error_reduction"] > 0.5 and metrics["ndcg_at_10"] > metrics["chance_ndcg_at_10"]
    for page in ("report.html", "model-card.md"):
        text = (model.path / page).read_text(encoding="utf-8")
        assert "The predicted age is off by" in text and "each range of true values" in text
        assert "differential" not in text and "AUROC" not in text


def test_predict_gives_a_value_and_its_interval(model, cases, tmp_path, command):
    expected = pandas.read_csv(model.path / "predictions.csv")
    answer, wider = (model.predict(list(expected.path), level=level) for level in (0.9, 0.95))
    np.testing.assert_allclose(answer.value, expected.value, atol=0.5)
    assert (wider.low <= answer.low).all() and (answer.low < answer.value).all() and (answer.value < answer.high).all()
    command("predict", model.path / "model", cases.parent / "2.png", "-o", tmp_path / "ages.csv")
    assert list(pandas.read_csv(tmp_path / "ages.csv")) == ["path", "value", "low", "high", "unfamiliar"]
    assert " to " in command("predict", model.path, cases.parent / "2.png").out


def test_a_value_has_no_map_of_evidence(model, cases, command):
    command("explain", model.path, next(cases.parent.rglob("*.png"))).refused("predicts a number", "two images")


def test_search_filters_and_audits_by_value(model, cases, command):
    assert all(float(row["label"]) >= 60 for row in model.search(cases.parent / "2.png", 20, where="label>=60"))
    lowest = model.search(cases.parent / "2.png", 20, where=f"label={model.classes[0]}")
    assert max(float(row["label"]) for row in lowest) < float(model.classes[0].removeprefix("under "))
    command("search", model.path, cases.parent / "2.png", "--each-class").refused("no classes")
    doubts = command("audit", model.path, "--json").json()
    assert doubts[0]["path"].endswith("/0.png") and float(doubts[0]["suggested"]) < 40
    assert sum(row["suggested"] != row["label"] for row in doubts) == sum(row["score"] > 0.9 for row in doubts) < 5


def test_other_data_are_scored_by_subgroup(model, cases, tmp_path, command, no_plots):
    """At one site of the other clinic, all ages are recorded 30 too high."""
    table = pandas.read_csv(cases).query("split == 'test'")
    table = table.assign(age=(table.age + 30 * (table.site == "b")).astype(str).str.replace(".", ","))
    table.iloc[0, table.columns.get_loc("age")] = "NA"
    table.to_csv(tmp_path / "other.csv", index=False)
    arguments = ["evaluate", model.path, tmp_path / "other.csv", "--images", cases.parent, "--by", "site"]
    metrics = command(*arguments, "-o", tmp_path / "report", "--json").json()
    assert metrics["queries"] + metrics["queries_left_out"] == len(table) - 1
    assert metrics["change_from_test"]["mean_error"]["verdict"] == "higher"
    assert metrics["subgroups"]["site"]["values"]["b"]["mean_signed_error"] == pytest.approx(-30, abs=3)
    page = (tmp_path / "report/report.html").read_text(encoding="utf-8")
    assert "Where site is b, the model does worse" in page and "Where site is a, the model does worse" not in page


def test_few_labels_are_cross_validated_and_runs_are_compared(model, cases, quick, tmp_path, command, no_plots):
    table = pandas.read_csv(cases)
    table.loc[60:, "age"] = None
    few = lookalike.run(
        table.drop(columns="split"),
        tmp_path / "few",
        target="age",
        images=cases.parent,
        method="untrained",
        backbone=quick["backbone"],
        image_size=quick["image_size"],
    )
    assert few.metrics["split"] == "folds" and few.metrics["error_reduction"] > 0.3
    other = lookalike.train(cases, tmp_path / "other", start_from=model.path, steps=2)
    result = lookalike.compare([model.path, other.path])
    errors = [row["values"]["mean_error"][0] for row in result["rows"]]
    assert result["judged"][0] == "mean_error" and errors[0] == pytest.approx(model.metrics["mean_error"])
    assert result["rows"][int(np.argmin(errors))]["rank"] == 1


def test_many_numbers_under_label_are_refused(cases, quick_flags, tmp_path, command):
    command("run", cases, "-o", tmp_path / "run", "--label", "age", *quick_flags).refused(
        "--target age", "--no-numbers"
    )
    assert "--target age" in command("inspect", cases, "--label", "age", "-o", tmp_path / "page.html").err
    command("run", cases, "-o", tmp_path / "run", "--target", "site").refused("must be numbers", "--label")
    command("run", cases, "-o", tmp_path / "run", "--target", "age", "--label", "site").refused("--target")
    command("run", cases, "-o", tmp_path / "run", "--target", "height").refused("--target")
