"""The default method: its emphasis, its rules, and its falling back."""

import math

import numpy as np
import pytest
import torch
from helpers import network_for, planned, summary

import lookalike
from lookalike.models.emphasis import Emphasis
from lookalike.models.encoder import Encoder
from lookalike.models.saving import load_network
from lookalike.planning.request import make_request
from lookalike.planning.rules import budget, image_size
from lookalike.planning.speed import Speeds
from lookalike.storage.run_folder import RunFolder
from lookalike.training import fallback


def test_the_emphasis_in_a_worked_case():
    emphasis = Emphasis(2, 3)
    state = {"directions": torch.eye(3)[:2], "strength": torch.tensor(2.0), "sharpness": torch.tensor(3 * math.log(3))}
    emphasis.load_state_dict(state)
    # The cosines are 2/3 and 1/3, so the odds are 3 to 1, and the two axes grow by 2 · 3/4 and 2 · 1/4.
    parts = torch.tensor([[[2.0, 0, 1], [0, 1, 1]]])
    torch.testing.assert_close(emphasis(parts, parts.sum(dim=1)), torch.tensor([[[5.0, 0, 1], [0, 1.5, 1]]]))


def test_the_emphasis_is_stored_acts_and_is_explained_exactly(finished_run, pictures):
    network, model = load_network(finished_run / "model"), lookalike.load(finished_run)
    assert network.trainable.emphasis.directions.norm(dim=1).tolist() == pytest.approx([1] * 4)
    first, second = model.embed(pictures[::60])
    why = model.explain(*pictures[::60])
    assert [why.map_a.sum(), why.map_b.sum()] == pytest.approx([first @ second] * 2, abs=1e-4)
    network.trainable.emphasis = None
    assert np.abs(Encoder(network).embed_files(pictures[:1])[0] - first).max() > 1e-3


def with_scores(monkeypatch, trained, untrained):
    scores = iter([trained, untrained])
    monkeypatch.setattr(fallback, "validation_score", lambda metrics: next(scores))


@pytest.mark.usefixtures("undrawn_plots")
def test_a_backbone_that_training_did_not_beat_is_kept(table, quick_flags, pictures, tmp_path, monkeypatch, command):
    with_scores(monkeypatch, 0.5, 0.5)
    outcome = command("run", table, "-o", tmp_path, "--on", "val", "--json", *quick_flags)
    metrics, model = outcome.json(), lookalike.load(tmp_path)
    for text in (outcome.err, *((tmp_path / name).read_text() for name in ("report.html", "model-card.md"))):
        assert "did not beat the untrained backbone" in text
    untrained = Encoder(load_network(tmp_path / "untrained")).embed_files(pictures[:2])
    np.testing.assert_allclose(model.embed(pictures[:2]), untrained, atol=1e-5)
    assert RunFolder(tmp_path).read_facts()["untrained"]["map_at_r"] == pytest.approx(metrics["map_at_r"], abs=0.05)
    why = model.explain(*pictures[:2])
    assert why.map_a.sum() + why.whole_a == pytest.approx(untrained[0] @ untrained[1], abs=1e-4)
    assert why.map_a.std() > 0
    model.segment.train(steps=2, encoder="none", settings={"width": 2})


@pytest.mark.parametrize("method", ["auto", "adsl"])
def test_a_better_training_is_kept_and_a_named_method_always(method, table, quick, tmp_path, monkeypatch):
    with_scores(monkeypatch, *((0.6, 0.5) if method == "auto" else (0.1, 0.9)))
    assert f"{method} on" in repr(lookalike.train(table, tmp_path, method=method, **quick))


def test_which_method_is_the_default(table):
    overrides = {"data": {"source": str(table)}}
    assert [make_request(overrides | more).method for more in ({}, {"recipe": "paper"})] == ["auto", "adsl"]


def test_another_objective_keeps_the_recipes_loss():
    config = make_request({"data": {"source": "."}, "objective": {"name": "metric"}, "schedule": {"name": "dynamic"}})
    assert config.objective["loss"]["name"] == "supcon"


def test_an_option_of_adsl_names_that_method(table, tmp_path, command):
    command("train", table, "-o", tmp_path, "--no-splitting").refused("--method adsl")


@pytest.mark.parametrize(("classes", "dim"), [(7, 128), (33, 256), (5000, 512)])
def test_the_embedding_grows_with_the_classes(classes, dim, tiny_dinov2):
    overrides = {"views": {"image_size": 28}, "backbone": {"name": str(tiny_dinov2)}}
    assert network_for(overrides, map(str, range(classes))).trainable.sizes == [dim]


@pytest.mark.parametrize(
    ("images", "minutes", "unseen", "side"),
    [(1000, 14, False, 140), (18_000, 14, False, 112), (20_000, 60, False, 140), (1000, 14, True, 224)],
)
def test_the_image_size_follows_the_data_and_the_time(images, minutes, unseen, side, tiny_dinov2, monkeypatch):
    def speeds(network, runtime):
        return Speeds(0.035 * network.views.height * network.views.width / 140**2, 0, 0)

    monkeypatch.setattr(image_size, "measure_speeds", speeds)
    data = {"source": ".", "unseen_classes": unseen}
    overrides = {"data": data, "budget": {"minutes": minutes}, "backbone": {"name": str(tiny_dinov2)}}
    config = planned(overrides, summary(train=images - 10)).config
    assert config.views.image_size == (side, side)
    assert config.objective["name"] == ("metric" if unseen else "proxy")


@pytest.mark.parametrize(
    ("method", "validation_seconds", "rounds"), [("adsl", 1, 40), ("adsl", 2.4, 25), ("adsl", 10, 12), ("auto", 10, 8)]
)
def test_a_slow_validation_gets_fewer_rounds(method, validation_seconds, rounds, tiny_dinov2, monkeypatch):
    speeds = Speeds(0.001, (validation_seconds - 0.2) / 1000, 0.002)
    monkeypatch.setattr(budget, "measure_speeds", lambda *_, **__: speeds)
    settings = {"data": {"source": "."}, "views": {"image_size": 28}, "backbone": {"name": str(tiny_dinov2)}}
    config = planned(settings | {"method": method, "budget": {"minutes": 17}}, summary(train=7000, val=1000)).config
    assert config.budget.rounds == rounds
