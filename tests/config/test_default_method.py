"""The default method: its emphasis and its rules."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import network_for, planned, summary
from PIL import Image
from scipy.special import expit, softmax

import lookalike
from lookalike.config import budget, effort, learners, plan
from lookalike.config.effort import Speeds
from lookalike.config.plan import resolve_model
from lookalike.config.request import make_request
from lookalike.data.labels import Findings
from lookalike.data.sampling import evenly_over_classes
from lookalike.errors import LookalikeError
from lookalike.networks.backbones.sources import Source, described, locate
from lookalike.networks.building import build_network, carry_weights
from lookalike.networks.detectors import Detectors
from lookalike.networks.devices import Runtime
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.saving import load_network
from lookalike.networks.stages import Emphasis
from lookalike.settings import updated
from lookalike.storage.run_folder import RunFolder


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
    assert np.abs(TorchEncoder(network).embed_files(pictures[:1])[0] - first).max() > 1e-3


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


def at_speed(monkeypatch, seconds_per_pixel):
    def measured(network, runtime):
        return Speeds(0, seconds_per_pixel * network.views.height * network.views.width, 0)

    monkeypatch.setattr(effort, "measure_speeds", measured)


@pytest.fixture
def small_vit(monkeypatch):
    """DINOv2-S by its shape alone. By default it takes as long as on two cores with bfloat16."""
    config = {"hidden_size": 384, "num_hidden_layers": 12, "num_attention_heads": 6, "patch_size": 14}
    source = Source(described("small", "dinov2", config | {"model_type": "dinov2"}, {}), None)
    monkeypatch.setattr(effort, "choose_backbone", lambda request: ("small", source))
    for module in (plan, learners):
        monkeypatch.setattr(module, "locate", lambda name, pretrained: locate(name, pretrained=False))

    def resolved(images, minutes, unseen=False, seconds_per_pixel=4e-7, side=300, **more):
        at_speed(monkeypatch, seconds_per_pixel)
        overrides = {"data": {"source": ".", "unseen_classes": unseen}, "budget": {"minutes": minutes}} | more
        data = summary(train=images - 10, side=side)
        return resolve_model(make_request(overrides), data, Runtime(torch.device("cpu"), "float32")).config

    return resolved


def test_more_time_buys_learners_and_pixels(small_vit):
    configs = [small_vit(10_000, minutes) for minutes in (2, 14, 30, 120)]
    assert [len(config.learners) for config in configs] == [0, 1, 2, 3]
    assert [config.views.image_size[0] for config in configs] == [112, 154, 154, 224]
    assert [config.views.max_turn for config in configs] == [0, 180, 180, 180]
    assert {config.embedding.dim for config in configs} == {256}


def test_a_slow_machine_adds_a_learner_only_if_the_passes_leave_time_to_train_it(small_vit):
    configs = [small_vit(images, 14, seconds_per_pixel=14e-7) for images in (20_000, 10_000, 800)]
    assert [len(config.learners) for config in configs] == [0, 1, 1]
    assert [config.views.image_size[0] for config in configs[1:]] == [126, 154]
    assert all(config.is_scored_from_features for config in configs)


def test_a_faster_machine_buys_what_more_time_would(small_vit):
    slow, fast = small_vit(10_000, 56, seconds_per_pixel=16e-7), small_vit(10_000, 14)
    assert (slow.learners, slow.views) == (fast.learners, fast.views)


def test_small_images_are_not_enlarged_for_the_sake_of_more_time(small_vit):
    assert small_vit(10_000, 600, side=100).views.image_size == (154, 154)


@pytest.mark.parametrize(
    "asked",
    [{"backbone": {"name": "x"}}, {"backbone": {"frozen": 3}}, {"head": {"name": "average"}}, {"learners": "none"}],
)
def test_a_network_that_the_user_chose_gets_no_learners(asked, small_vit):
    assert small_vit(1000, 60, **asked).learners == ()


def test_without_its_weights_the_second_learner_is_left_out(small_vit, monkeypatch, capsys):
    def offline(name, pretrained):
        raise LookalikeError("No connection.")

    monkeypatch.setattr(learners, "locate", offline)
    config, alone = small_vit(1000, 14), small_vit(1000, 14, learners="none")
    assert config.learners == () and (config.backbone, config.views) == (alone.backbone, alone.views)
    assert "no second learner" in capsys.readouterr().err


def test_for_one_network_more_time_buys_pixels_depth_and_live_views_up_to_the_whole_backbone(small_vit):
    configs = [small_vit(10_000, minutes, seconds_per_pixel=2e-6, learners="none") for minutes in (5, 14, 60, 1500)]
    assert [config.views.image_size[0] for config in configs] == [84, 126, 140, 224]
    assert [config.backbone.frozen for config in configs] == [7, 7, 5, 0]
    assert [config.budget.live_views for config in configs] == [False, False, True, True]
    assert [config.views.max_turn for config in configs] == [0, 0, 180, 180]
    assert [config.optimiser.layer_decay for config in configs] == [1, 1, 0.8, 0.8]


@pytest.mark.parametrize(("minutes", "frozen"), [(0.02, 2), (1000, 0)])
def test_a_convolutional_backbone_is_tuned_deeper_too(minutes, frozen, monkeypatch):
    source = locate("resnet18", pretrained=False)
    monkeypatch.setattr(effort, "choose_backbone", lambda request: ("resnet18", source))
    at_speed(monkeypatch, 1e-6)
    request = make_request({"data": {"source": "."}, "budget": {"minutes": minutes}, "learners": "none"})
    chosen = resolve_model(request, summary(), Runtime(torch.device("cpu"), "float32")).config.backbone
    assert (chosen.stage, chosen.frozen) == (3, frozen)


def test_what_is_asked_for_does_not_grow_and_new_classes_get_pixels(small_vit):
    asked = small_vit(10_000, 1200, backbone={"frozen": 6}, views={"image_size": 56, "max_turn": 0})
    assert (asked.backbone.frozen, asked.views.image_size, asked.views.max_turn) == (6, (56, 56), 0)
    unseen = small_vit(1000, 14, unseen=True)
    assert (unseen.views.image_size, unseen.backbone.frozen, unseen.objective["name"]) == ((224, 224), 11, "metric")


def test_a_warm_cache_is_planned_as_one(table, tiny_dinov2, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "measure_speeds", lambda *_, **__: Speeds(10, 0, 1e-6))
    options = {
        "backbone": str(tiny_dinov2),
        "image_size": 28,
        "steps": 2,
        "minutes": 5,
        "frozen": 1,
        "method": "single",
        "settings": {"budget.live_views": False},
    }
    warned = []
    for name in ("cold", "warm"):
        lookalike.train(table, tmp_path / name, cache_dir=tmp_path / "cache", **options)
        warned.append(any("minutes are too few" in one for one in RunFolder(tmp_path / name).read_manifest().warnings))
    assert warned == [True, False]


def test_flips_and_turns_follow_the_data(tiny_dinov2):
    overrides = {"budget": {"minutes": 60}, "backbone": {"name": str(tiny_dinov2)}}
    upright = replace(summary(), flips=(True, False))
    views = planned(overrides, upright).config.views
    assert (views.horizontal_flip, views.vertical_flip, views.max_turn) == (True, False, 10)
    assert planned(overrides | {"views": {"vertical_flip": True}}, upright).config.views.vertical_flip
    assert planned(overrides, replace(summary(), flips=(False, True))).config.views.max_turn == 10


@pytest.mark.parametrize(("length", "live"), [({"steps": 5}, True), ({"minutes": 60}, False)])
def test_turns_and_colour_come_with_the_live_views_that_were_asked_for(length, live, tiny_dinov2):
    config = planned({"budget": length | {"live_views": live}, "backbone": {"name": str(tiny_dinov2)}}).config
    assert (config.budget.live_views, config.views.max_turn > 0, config.views.colour_jitter > 0) == (live,) * 3


@pytest.mark.parametrize(("asked", "dim"), [({}, 640), ({"subspaces": 2}, 512), ({"appearance": 0}, 512)])
def test_new_classes_get_512_trained_dimensions(asked, dim):
    request = make_request({"data": {"source": ".", "unseen_classes": True}, "embedding": asked})
    assert request.embedding.dim == dim


@pytest.mark.parametrize(
    ("method", "validation_seconds", "rounds"),
    [("adsl", 1, 40), ("adsl", 2.4, 25), ("adsl", 10, 20), ("dcml", 10, 12), ("auto", 1, 8), ("auto", 10, 4)],
)
def test_a_slow_validation_gets_fewer_rounds(method, validation_seconds, rounds, tiny_dinov2, monkeypatch):
    speeds = Speeds(0.001, (validation_seconds - 0.2) / 1000, 0.002)
    monkeypatch.setattr(budget, "measure_speeds", lambda *_, **__: speeds)
    settings = {"data": {"source": "."}, "views": {"image_size": 28}, "backbone": {"name": str(tiny_dinov2)}}
    settings["backbone"]["frozen"] = 1
    settings |= {"method": method, "budget": {"minutes": 17, "live_views": False}}
    config = planned(settings, summary(train=7000, val=1000)).config
    assert config.budget.rounds == rounds


def test_a_settled_gate_pools_by_the_softmax_of_its_attention_times_its_detectors(tiny_dinov2):
    network = network_for({"views": {"image_size": 56}, "backbone": {"name": str(tiny_dinov2)}})
    head, pixels = network.trainable.head, torch.randint(256, (2, 56, 56, 3), generator=torch.manual_seed(0))
    head.gate[-2].weight.data *= 30
    head.detectors.weights.normal_(0, 0.2)
    features = network.trainable.features(frozen := network.frozen(pixels))
    attention, positions = (part.detach().numpy() for part in (head(features).attention.flatten(1), features.positions))
    patches = frozen[:, -16:].numpy()
    normalised = (patches - patches.mean(axis=2, keepdims=True)) / np.sqrt(patches.var(axis=2, keepdims=True) + 1e-5)
    logits = normalised @ head.detectors.weights.numpy()
    values = attention * expit(logits.max(axis=2)) ** 0.5
    spread = np.sqrt(values.var(axis=1, keepdims=True) + 1e-4)
    shares = softmax(1.5 * (values - values.mean(axis=1, keepdims=True)) / spread, axis=1)
    np.testing.assert_allclose(
        head(features).feature.detach(), 0.5 * np.einsum("bn,bnc->bc", shares, positions), atol=1e-5
    )
    torch.testing.assert_close(head.spread(features).sum(dim=1), head(features).raw, atol=1e-5, rtol=0)
    # Until the gate has settled, a training step pools by the attention itself.
    head.train()._begin_step(0, 0.1)
    np.testing.assert_allclose(head(features).feature.detach(), (attention[..., None] * positions).mean(1), atol=1e-5)


def test_a_gate_is_sharpened_only_for_classes_of_single_images_with_a_validation_split(tiny_dinov2):
    data = summary(), summary(val=0), replace(summary(), largest_case=8), replace(summary(), label_kind=Findings())
    heads = [planned({"backbone": {"name": str(tiny_dinov2)}}, kind).config.head for kind in data]
    assert [head["sharpness"] for head in heads] == [1.5, 0, 0, 0]
    assert [head["detectors"] for head in heads] == [len(data[0].classes), 0, 0, 0]


@pytest.mark.parametrize(("stored", "detectors"), [({"detectors": 9}, True), ({"detectors": 0}, False), ({}, False)])
def test_a_stored_gate_has_a_detector_for_each_class_or_none(stored, detectors, tiny_dinov2):
    asked = {"backbone": {"name": str(tiny_dinov2)}, "head": {"sharpness": 1.5} | stored}
    assert planned(asked, summary()).config.head["detectors"] == detectors * len(summary().classes)


def test_detectors_find_each_class_within_an_organ_that_the_attention_covers_evenly():
    torch.manual_seed(0)
    features, labels, places = torch.randn(180, 60, 16), torch.arange(180) % 3, torch.randint(18, (180,))
    for offset in range(3):
        features[range(180), places + offset, labels] += 4
    attention, detectors = (torch.arange(60) < 20) + 0.1 * torch.rand(180, 60), Detectors(16, 4)
    detectors.fit(features.clone(), attention, labels)
    assert torch.isin(detectors(features).argmax(dim=1) - places, torch.arange(3)).float().mean() > 0.9


def test_a_trained_gate_has_detectors_and_passes_the_rest_on_to_other_classes(finished_run):
    old = load_network(finished_run / "model")
    assert old.trainable.head.detectors.weights.any(dim=0).tolist() == [True] * 4
    description = old.description
    new = build_network(updated(description, head=description.head | {"detectors": 5}), None)
    carry_weights(old, new)
    torch.testing.assert_close(new.trainable.head.gate.state_dict(), old.trainable.head.gate.state_dict())
    assert not new.trainable.head.detectors.weights.any()


def test_the_sample_for_the_detectors_favours_rare_classes():
    labels = np.repeat([0, 1, 2], [100, 3, 40])
    rows = evenly_over_classes(23, np.arange(1, 143), labels)
    assert np.bincount(labels[np.unique(rows)]).tolist() == [10, 3, 10]


def test_the_gate_settles_while_the_blocks_go_on_learning(table, quick, pictures, tmp_path):
    def trained(steps):
        settings = {"head.settles_after": 3, "optimiser.course": "constant", "optimiser.warm_up": 0, "budget.rounds": 1}
        settings |= {"fall_back": False, "budget.extra_views": 0, "head.sharpness": 0}
        lookalike.train(table, tmp_path / str(steps), settings=settings, **quick | {"steps": steps})
        encoder = TorchEncoder(load_network(tmp_path / f"{steps}/model"))
        return encoder.output(encoder.frozen_features([Image.open(pictures[0]).convert("RGB")]))

    early, settled, later = map(trained, (1, 3, 9))
    torch.testing.assert_close(later.attention, settled.attention)
    assert not torch.allclose(early.attention, settled.attention)
    assert not torch.allclose(later.raw, settled.raw, atol=1e-3)
