"""Training is undone only when validation shows beyond noise that it did harm."""

import numpy as np
import pytest

import lookalike
from lookalike.data.synthetic import generate
from lookalike.metrics.retrieval import Embedded
from lookalike.metrics.scoring import summarise
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.saving import load_network
from lookalike.storage.run_folder import RunFolder
from lookalike.training import finishing
from lookalike.training.trainer import history_metrics, validation_score


def with_scores(monkeypatch, trained, untrained, noise=0.05):
    scores = iter([trained, untrained])
    monkeypatch.setattr(finishing, "validation_score", lambda metrics: next(scores))
    if noise:
        monkeypatch.setattr(finishing, "_noise", lambda first, second: noise)


def test_a_backbone_that_training_made_worse_is_kept(table, quick_flags, pictures, tmp_path, monkeypatch, command):
    with_scores(monkeypatch, 0.4, 0.5)
    plots = {}
    monkeypatch.setattr("lookalike.report.page.publish", lambda plot, stem: plots.update({stem.name: plot}) or "")
    outcome = command("run", table, "-o", tmp_path, "--on", "val", "--json", *quick_flags)
    assert [text.get_text() for text in plots["training"].legends[0].texts] == ["R@1", "Balanced R@1", "NMI"]
    model, plain = lookalike.load(tmp_path), outcome.json()["protocols"]["against_each_other"]["untrained"]
    for text in (outcome.err, *((tmp_path / name).read_text() for name in ("report.html", "model-card.md"))):
        assert "did not beat the untrained backbone" in text
    untrained = TorchEncoder(load_network(tmp_path / "untrained")).embed_files(pictures[:2])
    np.testing.assert_allclose(model.embed(pictures[:2], 0)[:, : untrained.shape[1]], untrained, atol=1e-5)
    assert RunFolder(tmp_path).read_manifest().untrained["map_at_r"] == pytest.approx(plain["map_at_r"], abs=0.05)
    why = model.explain(*pictures[:2], appearance=0)
    assert why.map_a.sum() + why.whole_a == pytest.approx(untrained[0] @ untrained[1], abs=1e-4)
    assert why.map_a.std() > 0
    model.segment.train(steps=2, encoder="none", settings={"width": 2})


@pytest.mark.parametrize(
    ("method", "trained", "said"),
    [
        ("auto", 0.6, "Training beat"),
        ("auto", 0.46, "Training may not have helped"),
        ("adsl", 0, ""),
    ],
)
def test_otherwise_the_training_is_kept(method, trained, said, table, quick, tmp_path, monkeypatch, capsys):
    with_scores(monkeypatch, trained, 0.5)
    assert f"{method} on" in repr(lookalike.train(table, tmp_path, method=method, **quick | {"steps": 2}))
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("trained", "noise", "said"), [(0.49, np.inf, "did not beat"), (0.51, 0.05, "not clearly beat")]
)
def test_for_unseen_classes_a_doubt_favours_the_backbone(trained, noise, said, quick, tmp_path, monkeypatch, capsys):
    with_scores(monkeypatch, trained, 0.5, noise)
    lookalike.train(
        generate(tmp_path / "cases", cases=30), tmp_path / "run", unseen_classes=True, **quick | {"steps": 2}
    )
    assert load_network(tmp_path / "run/model").description.method == "untrained"
    assert said in " ".join(capsys.readouterr().err.split())


def test_a_few_images_decide_nothing(quick, tmp_path, monkeypatch, capsys):
    with_scores(monkeypatch, 0, 1, noise=None)
    assert "auto on" in repr(
        lookalike.train(generate(tmp_path / "cases", cases=30), tmp_path / "run", **quick | {"steps": 2})
    )
    assert "Training may not have helped" in capsys.readouterr().err


def test_two_equally_good_systems_seldom_differ_beyond_the_noise():
    rng, labels, gaps = np.random.default_rng(0), np.arange(60) % 3, []
    for _ in range(40):
        vectors = np.eye(4)[labels] + 0.5 * rng.normal(size=(2, 60, 4))
        pair = [
            summarise(Embedded(own / np.linalg.norm(own, axis=1)[:, None], labels, np.arange(60))) for own in vectors
        ]
        gaps.append(validation_score(history_metrics(pair[0])) - validation_score(history_metrics(pair[1])))
    assert finishing._noise(*pair) == pytest.approx(1.96 * np.std(gaps), rel=0.4)
