"""Every command, on images with several findings and on images with a grade."""

import shutil
import sys

import numpy as np
import pandas
import pytest
from helpers import serving, weights
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from sklearn.metrics import cohen_kappa_score, roc_auc_score

import lookalike
from lookalike.api.opening import ensure_graph
from lookalike.cli import main
from lookalike.config.recipes import ALL_METHODS
from lookalike.errors import LookalikeError

COLOURS = {"Blue": (20, 20, 250), "Green": (20, 250, 20), "Red": (250, 20, 20)}
GRADES = ["none", "mild", "moderate", "severe"]


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """A finding is a square of its colour, and the grade is the brightness."""
    folder, rng, rows = tmp_path_factory.mktemp("findings"), np.random.default_rng(0), []
    for row in range(200):
        grade, has = rng.integers(4), rng.random(3) < 0.4
        pixels = rng.normal(70 + 35 * grade, 25, (42, 56, 3)).clip(0, 255)
        cells = [divmod(int(cell), 4) for cell in rng.permutation(12)[:3]]
        for colour, (top, left), is_there in zip(COLOURS.values(), cells, has, strict=True):
            if is_there:
                pixels[14 * top : 14 * top + 14, 14 * left : 14 * left + 14] = colour
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{row}.png")
        names = rng.permutation(np.array(list(COLOURS))[has])
        marks = {name: -1 if rng.random() < 0.1 else int(one) for name, one in zip(COLOURS, has, strict=True)}
        rows.append(
            {"path": f"{row}.png", "group": row // 2, "found": "|".join(names) or "No Finding", "grade": GRADES[grade]}
            | marks
            | {"site": "ab"[row // 2 % 2], "red_cell": 4 * cells[2][0] + cells[2][1]}
        )
    pandas.DataFrame(rows).to_csv(folder / "cases.csv", index=False)
    return folder / "cases.csv"


@pytest.fixture(scope="module")
def runs(cases, quick_flags, tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("runs"), [*quick_flags[:4], "--steps", "80", "--set", "fall_back=false"]
    for name, labels in (("findings", ["found"]), ("grades", ["grade", "--grades", ",".join(GRADES)])):
        main(["run", str(cases), "-o", str(folder / name), *flags, "--label", *labels])
    return folder


@pytest.fixture(scope="module")
def red_alone(cases):
    """Images whose only finding is red, with the cell that it fills."""
    table = pandas.read_csv(cases).query("found == 'Red'")
    return [(cases.parent / path, cell) for path, cell in zip(table.path, table.red_cell, strict=True)]


def test_a_run_learns_each_finding(runs, cases, command):
    model = lookalike.load(runs / "findings")
    metrics, answers = model.metrics, pandas.read_csv(model.path / "predictions.csv")
    assert model.classes == list(COLOURS) and metrics["label_kind"] == "findings"
    areas = [roc_auc_score(answers.label.str.contains(name), answers[f"p_{name}"]) for name in COLOURS]
    assert metrics["auroc"] == pytest.approx(np.mean(areas)) and metrics["auroc"] > 0.9
    assert metrics["ndcg_at_10"] > metrics["protocols"]["against_each_other"]["untrained"]["ndcg_at_10"]
    for page in ("report.html", "model-card.md"):
        assert "nDCG@10" in (text := (model.path / page).read_text(encoding="utf-8")) and "each finding" in text
    rows = [row for row in command("predict", model.path, cases, "--json").json() if not row["unfamiliar"]]
    assert all(
        row["predicted"] == ("|".join(n for n in COLOURS if row[f"p_{n}"] > 0.5) or "No Finding") for row in rows
    )
    assert max(sum(row[f"p_{name}"] for name in COLOURS) for row in rows) > 2


def test_a_run_learns_the_order_of_grades(runs, cases, command):
    model = lookalike.load(runs / "grades")
    answers = pandas.read_csv(model.path / "predictions.csv", keep_default_na=False, na_values=[""])
    said, true = answers.grade.fillna(1.5).round(), answers.label.map(GRADES.index)
    assert model.classes == GRADES and model.metrics["kappa"] > 0.8
    assert model.metrics["kappa"] == pytest.approx(cohen_kappa_score(true, said, weights="quadratic"))
    assert "kappa" in (model.path / "report.html").read_text(encoding="utf-8")
    answer = model.predict([cases.parent / f"{row}.png" for row in range(30)])
    np.testing.assert_allclose(
        answer.grade[~answer.unfamiliar], answer.probabilities[~answer.unfamiliar] @ np.arange(4)
    )
    assert all(np.ptp(list(map(GRADES.index, own))) == len(own) - 1 for own in answer.differential)
    found = model.search(cases.parent / "0.png", 200, where="label>=moderate")
    assert {row["label"] for row in found} == {"moderate", "severe"}
    command("search", model.path, cases.parent / "0.png", "--finding", "mild").refused("learned no findings")


def test_search_filters_and_ranks_by_one_finding(runs, cases, command, tmp_path):
    model, table = lookalike.load(runs / "findings"), pandas.read_csv(cases)
    queries = [cases.parent / path for path in table.path[table.found.str.count("Red|Blue") == 2][:12]]
    assert {row["label"] for row in model.search(queries[0], 200, where="label=red")} == {
        "Red",
        "Blue|Red",
        "Green|Red",
        "Blue|Green|Red",
    }

    def share(name, **options):
        return np.mean([name in row["label"] for row in model.search(queries, exclude_own_group=True, **options)])

    assert share("Red", finding="Red") > 0.8 and share("Blue", finding="Red") < share("Blue") - 0.1
    rows = model.search(queries[0], 2, each_class=True, out=tmp_path / "each.png")
    assert rows and all(row["found_for"] in row["label"] for row in rows)
    command("search", model.path, queries[0], "--finding", "Pink").refused("Blue, Green, Red")


def test_an_explanation_finds_a_findings_evidence(runs, red_alone, command, tmp_path):
    model = lookalike.load(runs / "findings")
    found = [model.explain(path, red_alone[0][0]).findings["Red"]["map_a"].argmax() == cell for path, cell in red_alone]
    assert np.mean(found) > 0.8
    why = command("explain", model.path, red_alone[0][0], red_alone[1][0], "-o", tmp_path / "w.png", "--json").json()
    assert next(iter(why["findings"])) == "Red" and (tmp_path / "w.png").exists()


def test_a_findings_fine_map_peaks_on_it_and_explains_its_log_odds(runs, red_alone):
    model = lookalike.load(runs / "findings")
    found = [(model.evidence(path, classes="red"), cell) for path, cell in red_alone[:12]]
    peaks = [np.unravel_index(evidence.maps.argmax(), (9, 12)) for evidence, _ in found]
    on_it = [(row // 3, column // 3) == divmod(cell, 4) for (row, column), (_, cell) in zip(peaks, found, strict=True)]
    assert np.mean(on_it) > 0.8
    evidence = next(evidence for evidence, _ in found if not evidence.unfamiliar)
    assert 1 / (1 + np.exp(-evidence.maps.sum() - evidence.whole)) == pytest.approx(evidence.probabilities, abs=1e-5)
    assert "Evidence for each finding" in (model.path / "report.html").read_text(encoding="utf-8")


def test_masks_are_of_the_chosen_finding(runs, cases, red_alone, command, tmp_path, undrawn_plots):
    run, masks = shutil.copytree(runs / "findings", tmp_path / "run"), tmp_path / "masks"
    command("segment", "train", run).refused("--finding", "Blue, Green, Red")
    masks.mkdir()
    for path in cases.parent.glob("*.png"):
        Image.fromarray((np.array(Image.open(path)) == COLOURS["Red"]).all(axis=2)).save(masks / path.name)
    segment = lookalike.load(run).segment
    segment.train(finding="red", steps=60, encoder="none", settings={"width": 4, "rate": 0.02})
    each = segment.evaluate(masks=masks)["per_class"]
    assert set(each) == {"Red", "no Red"} and each["Red"]["dice"] > 0.5


@pytest.mark.parametrize(("kind", "metric"), [("findings", "auroc"), ("grades", "kappa")])
def test_subgroups_and_other_data(runs, cases, kind, metric, tmp_path, undrawn_plots):
    table = pandas.read_csv(cases).drop(columns="Blue")
    table["found"] = table.found.str.lower().str.replace("blue", "purple")
    found = lookalike.evaluate(runs / kind, table, images=cases.parent, by="site", out=tmp_path / "report")
    assert found[metric] > 0.8 and "ndcg_at_10" in found["change_from_test"]
    assert {metric, "ndcg_at_10"} <= set(found["subgroups"]["site"]["values"]["a"]["gaps"])
    if kind == "findings":
        assert list(found["unknown_classes"]) == ["purple"]
        assert "specificity" in found["answers_per_class"]["Blue"]
        marked = lookalike.evaluate(runs / kind, table, images=cases.parent, label="Red,Green")
        assert "specificity" not in marked["answers_per_class"]["Blue"]


def test_indexed_labels_take_the_models_kind(runs, cases, tmp_path):
    findings, grades = (
        lookalike.load(shutil.copytree(runs / kind, tmp_path / kind)) for kind in ("findings", "grades")
    )
    findings.index(cases, label="Red,Green")
    assert findings.search(cases.parent / "0.png", where="label!=Blue") == []
    with pytest.raises(LookalikeError, match="none of the grades"):
        grades.index(cases, label="site")


@pytest.mark.parametrize(
    ("kind", "column", "true", "wrong"),
    [("findings", "found", "Red", "No Finding"), ("grades", "grade", "none", "severe")],
)
def test_the_audit_finds_a_changed_label(runs, cases, kind, column, true, wrong, tmp_path):
    model = lookalike.load(shutil.copytree(runs / kind, tmp_path / "run"))
    changed = pandas.read_csv(cases).query(f"{column} == '{true}'")[:1].assign(**{column: wrong})
    model.index(changed, images=cases.parent, include_held_out=True)
    first = lookalike.audit(model)[0]
    assert (first["path"], first["label"]) == (str(cases.parent / changed.path.iloc[0]), wrong)
    assert first["suggested"] == true


def test_inspect_and_score(runs, cases, command, tmp_path):
    facts, table = lookalike.inspect(cases, label="found"), pandas.read_csv(cases)
    assert facts["classes"] == {name: table.found.str.contains(name).sum() for name in (*COLOURS, "No Finding")}
    command("embed", runs / "findings", cases, "-o", tmp_path / "e.npz")
    found = command("score", tmp_path / "e.npz", cases, "--label", "found", "--json").json()
    expected = lookalike.score(np.load(tmp_path / "e.npz")["embeddings"], table.found, table.group)
    assert found["label_kind"] == "findings" and found["ndcg_at_10"] == expected["ndcg_at_10"]


@pytest.mark.parametrize(
    "labels", [{"label": "Red,Green,Blue"}, {"label": "grade", "grades": GRADES}], ids=["findings", "grades"]
)
class TestEachKind:
    @pytest.mark.parametrize("method", [name for name in ALL_METHODS if name != "demo"])
    def test_every_method_trains(self, cases, quick, labels, method, tmp_path):
        model = lookalike.train(cases, tmp_path / "run", method=method, **labels, **quick | {"steps": 4})
        assert all(tensor.isfinite().all() for tensor in weights(model.path).values())
        assert np.isfinite(model.predict(cases.parent / "0.png").probabilities).all()

    def test_a_loss_of_plain_classes_is_refused(self, cases, quick, labels, tmp_path):
        with pytest.raises(LookalikeError, match="only whether two classes are equal"):
            lookalike.train(cases, tmp_path / "run", loss="multi-similarity", **labels, **quick)

    def test_its_config_repeats_a_refit(self, cases, quick, labels, tmp_path):
        first = lookalike.train(cases, tmp_path / "a", refit=True, **labels, **quick | {"steps": 4}).path
        second = weights(lookalike.train(out=tmp_path / "b", config=first / "config.toml").path)
        assert all(tensor.equal(second[name]) for name, tensor in weights(first).items())

    def test_few_labels_get_folds(self, cases, quick, labels, tmp_path, undrawn_plots):
        table = pandas.read_csv(cases).astype(object)[:90]
        table.loc[30:, [*COLOURS, "grade"]] = None
        model = lookalike.run(table, tmp_path / "run", images=cases.parent, **labels, **quick | {"steps": 2})
        assert model.metrics["split"] == "folds" and {"auroc", "ndcg_at_10"} <= set(model.metrics)

    def test_a_comparison_ranks_by_ndcg(self, cases, quick, labels, tmp_path):
        found = lookalike.compare(cases, tmp_path / "c", methods="single", seeds=1, **labels, **quick | {"steps": 2})
        assert found["judged"] == ["ndcg_at_10", *["kappa"] * ("grades" in labels), "auroc"]
        assert "nDCG@10" in (tmp_path / "c/comparison.html").read_text(encoding="utf-8")


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_filters_ranks_and_explains_by_a_finding(runs, red_alone, new_graphs):
    ensure_graph(runs / "findings")  # Otherwise the server would import PyTorch to trace it.
    command = [sys.executable, "-m", "lookalike", "serve", runs / "findings", "--port", "0"]
    with serving(command) as address, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(address)
        labels = page.locator("#columns details[title=label] label")
        expect(labels).to_have_text(["Blue", "Green", "No Finding", "Red"], timeout=30_000)
        page.set_input_files("#file", red_alone[0][0])
        page.select_option("#finding", "Red")
        page.click("summary:text-is('label')")
        with page.expect_response(lambda response: "Green" in response.url):
            labels.nth(1).click()
        page.keyboard.press("Escape")
        expect(page.locator("#neighbours b").first).to_contain_text("Green, Red")
        page.locator("#neighbours .open").first.click()
        page.select_option("#shown", "finding:Red")
        expect(page.locator("#pointed")).to_contain_text("Yellow speaks for Red")
