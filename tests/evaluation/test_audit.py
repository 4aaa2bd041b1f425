from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import lookalike
from lookalike.data.dataset import Case, Dataset
from lookalike.data.labels import Findings
from lookalike.data.labels.findings import as_text
from lookalike.evaluation.audit import _doubts, held_out_probabilities
from lookalike.metrics.probes import kernel_features
from lookalike.storage.spreadsheet import read_csv, write_csv


def test_changed_labels_rank_first_although_a_probe_could_learn_them_by_heart():
    rng = np.random.default_rng(0)
    truth, groups = np.repeat(rng.integers(3, size=100), 2), np.repeat(np.arange(100), 2)
    features = np.repeat(rng.normal(size=(100, 300)), 2, axis=0) + 0.5 * rng.normal(size=(3, 300))[truth]
    # Both images of a group are wrong, so that only leaving out the whole group shows it.
    labels = np.where(groups < 8, (truth + 1) % 3, truth)
    labels[groups == 8] = 3
    probabilities = held_out_probabilities(features, kernel_features(features), labels, groups)
    assert roc_auc_score(groups <= 8, -probabilities[np.arange(200), labels]) > 0.99
    assert np.array_equal(probabilities.argmax(axis=1)[groups <= 8], truth[groups <= 8])


def test_the_ranking_does_not_lean_towards_the_commonest_class():
    # All labels are right, and the two classes overlap alike. Plain probabilities doubt only the rare class.
    labels = (np.arange(1000) < 100).astype(int)
    features = np.random.default_rng(0).normal(size=(1000, 4)) + 0.7 * labels[:, None]
    dataset = Dataset([Case(Path(f"{row}.png"), "ab"[label]) for row, label in enumerate(labels)])
    doubts = _doubts(dataset, features)
    is_doubted = np.array([doubt.suggested != dataset.cases[doubt.row].label for doubt in doubts])
    assert is_doubted[labels == 1].mean() == pytest.approx(is_doubted[labels == 0].mean(), abs=0.1)
    assert 2 <= labels[np.argsort([-doubt.score for doubt in doubts])[:100]].sum() <= 25


def test_a_wrong_finding_stands_out_and_an_unknown_one_is_not_judged():
    rng = np.random.default_rng(0)
    indicators = rng.integers(2, size=(100, 2))
    features = np.repeat(2 * indicators - 1, 4, axis=1) + 0.3 * rng.normal(size=(100, 8))
    indicators[:20, 1], indicators[50, 1] = -1, 1 - indicators[50, 1]
    names = np.array(["a", "b"])
    labels = [as_text(names[row == 1].tolist(), names[row == -1].tolist()) for row in indicators]
    dataset = Dataset([Case(Path(f"{row}.png"), label) for row, label in enumerate(labels)], kind=Findings())
    doubts = _doubts(dataset, features)
    corrected = as_text(names[indicators[50] != [0, 1]].tolist(), [])
    assert [(doubt.row, doubt.suggested) for doubt in doubts if doubt.score > 0.5] == [(50, corrected)]

    # Where the second finding is unknown, the score is that of an audit of the first finding alone.
    cases = [Case(Path(f"{row}.png"), as_text(["a"] * has, [])) for row, has in enumerate(indicators[:, 0])]
    first_alone = {doubt.row: doubt.score for doubt in _doubts(Dataset(cases, kind=Findings()), features)}
    unknown = {doubt.row: doubt.score for doubt in doubts if doubt.row < 20}
    assert unknown and unknown == pytest.approx({row: first_alone[row] for row in unknown}, rel=1e-3)


def test_rare_findings_are_not_suggested_for_cases_with_the_right_label():
    rng, names = np.random.default_rng(0), np.array(list("abcdefgh"))
    has = rng.random((400, 8)) < [0.3, *[0.05] * 7]
    features = has * [6, *[1] * 7] + rng.normal(size=has.shape)
    has[omitted := np.flatnonzero(has[:, 0])[:4], 0] = False
    labels = [as_text(names[row].tolist(), []) for row in has]
    dataset = Dataset([Case(Path(f"{row}.png"), label) for row, label in enumerate(labels)], kind=Findings())
    doubts = sorted(_doubts(dataset, features), key=lambda doubt: -doubt.score)
    assert np.mean([doubt.suggested != labels[doubt.row] for doubt in doubts]) < 0.15
    assert {doubt.row for doubt in doubts[:4]} == set(omitted)


def test_an_audit_lists_a_mistyped_label_and_an_odd_image_with_their_neighbours(own_run, tmp_path, command):
    learned = [row for row in read_csv(own_run / "split.csv") if row["split"] == "train"]
    Image.fromarray(np.uint8(np.indices((96, 128, 3)).sum(axis=0) % 3 * 127)).save(tmp_path / "odd.png")
    rows = [{"path": learned[0]["path"], "label": "=<b>plian"}, {"path": str(tmp_path / "odd.png"), "label": ""}]
    write_csv(tmp_path / "more.csv", rows[1:])
    (tmp_path / "typo.csv").write_text(f"path,label\n{rows[0]['path']},{rows[0]['label']}\n")
    for name in ("more.csv", "typo.csv"):
        lookalike.load(own_run).index(tmp_path / name)

    found = command("audit", own_run, "--json").json()
    assert found == lookalike.audit(own_run)
    assert sorted(row["path"] for row in found) == sorted(row["path"] for row in learned)
    assert [row["score"] for row in found] == sorted((row["score"] for row in found), reverse=True)
    assert (found[0]["path"], found[0]["score"]) == (learned[0]["path"], pytest.approx(1))
    listed, groups = read_csv(own_run / "audit/labels.csv"), {row["path"]: row["group"] for row in learned}
    assert [row["path"] for row in listed] == [row["path"] for row in found]
    assert all(groups.get(row[f"neighbour_{n}"]) != row["group"] for row in listed for n in range(1, 6))
    assert ",'=<b>plian," in (own_run / "audit/labels.csv").read_text()
    assert read_csv(own_run / "audit/outliers.csv")[0]["path"] == str(tmp_path / "odd.png")
    page = (own_run / "audit/audit.html").read_text(encoding="utf-8")
    assert "Doubt score: over 99.9%" in page and '"row">=&lt;b&gt;plian</th><td>1</td><td>1</td><td>100.0<' in page
    assert "1. Labelled =&lt;b&gt;plian, but looks like" in page and Path(listed[0]["neighbour_1"]).name in page

    assert "audit" in lookalike.load(own_run).remove(cases=[tmp_path / "odd.png"])["deleted"]
    assert not (own_run / "audit").exists()
