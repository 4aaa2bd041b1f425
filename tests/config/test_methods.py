import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
from helpers import touch

import lookalike
from lookalike.config.recipes import METHODS
from lookalike.config.request import make_request, overrides_of
from lookalike.config.rules import choose_schedule_options
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.heads import HEADS
from lookalike.settings import flatten
from lookalike.training.fitting import Fitting

CONFIGS = Path(__file__).parents[2] / "configs"

CASES = {f"method {method}": {"method": method} for method in METHODS}
CASES |= {f"head {head}": {"method": "single", "head.name": head, "embedding.subspaces": 3} for head in HEADS}
CASES |= {
    f"loss {loss}": {"method": "single", "objective.loss.name": loss}
    for loss in ("contrastive", "triplet", "binomial", "ArcFaceLoss")
}
CASES |= {
    "queries with DiVA's tasks": {"method": "a-grouping", "objective.name": "diva"},
    "DiVA with queries": {"method": "diva", "head.name": "query"},
    "queries with ADSL's schedule": {"method": "a-grouping", "schedule.name": "dynamic"},
    "DiVA, a subset with NCE": {
        "method": "diva",
        "objective.tasks": ["discriminative", "nce"],
        "objective.decorrelation": 0,
    },
    "DiVA with triplets": {"method": "diva", "objective.loss.name": "triplet"},
    "DiVA, an ensemble": {"method": "diva", "objective.tasks": ["discriminative"] * 4},
    "DiVA, separately trained": {"method": "diva", "head.name": "separate", "objective.decorrelation": 0},
    "unseen classes": {"method": "adsl", "data.unseen_classes": True},
    "bfloat16": {"method": "diva", "head.name": "gate", "hardware.precision": "bfloat16"},
    "bfloat16 queries": {"method": "a-grouping", "hardware.precision": "bfloat16"},
}


@pytest.fixture
def trained_networks(monkeypatch):
    """The networks as training left them, before they were saved."""
    networks, fit = [], Fitting.fit

    def recording(self, *arguments):
        start = {name: parameter.detach().clone() for name, parameter in self.network.trainable.named_parameters()}
        result = fit(self, *arguments)
        networks.append((result[0], start))
        return result

    monkeypatch.setattr(Fitting, "fit", recording)
    return networks


@pytest.mark.parametrize("case", CASES)
def test_it_trains_saves_loads_and_embeds(case, table, quick, tmp_path, trained_networks):
    settings = CASES[case] | {"optimiser.weight_decay": 0, "batch.classes": 4, "budget.rounds": 2}
    lookalike.train(table, tmp_path, settings=settings, **quick | {"steps": 4})
    ((network, start),) = trained_networks
    assert [name for name, parameter in network.trainable.named_parameters() if parameter.equal(start[name])] == []
    paths = sorted((table.parent / "images").iterdir())[:5]
    vectors = lookalike.load(tmp_path / "model").embed(paths)
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(vectors, TorchEncoder(network).embed_files(paths), atol=1e-6)
    assert lookalike.load(tmp_path).explain(*paths[1:3]).similarity == pytest.approx(vectors[1] @ vectors[2], abs=1e-4)


@pytest.mark.parametrize(
    ("method", "backbone"),
    [
        *((method, "resnet10t") for method in METHODS),
        ("a-grouping", "googlenet"),
        ("diva", "inception-bn"),
    ],
)
def test_the_paper_recipe_trains_from_random_weights(method, backbone, table, tmp_path):
    small = {"batch.classes": 3, "batch.per_class": 2, "objective.queue_batches": 2 if method == "diva" else None}
    options = {"recipe": "paper", "backbone": backbone, "pretrained": False, "image_size": 32, "steps": 2}
    model = lookalike.train(table, tmp_path, method=method, settings=small, **options)
    expected = {"dcml": [22, 22, 21, 21, 21, 21], "a-grouping": [170] * 3, "diva": [128] * 4}
    assert model.subspace_sizes == expected.get(method, [128])
    config = tomllib.loads((tmp_path / "config.toml").read_text())
    assert (config["backbone"]["frozen"], config["optimiser"]["backbone_rate"]) == (0, 1e-5)


def test_a_grouping_learns_a_boundary_for_each_group_and_class(table, quick, tmp_path):
    from lookalike.training.checkpoint import read_checkpoint

    lookalike.train(table, tmp_path, method="a-grouping", recipe="paper", **quick)
    state = read_checkpoint(tmp_path / "checkpoint.safetensors")["trainer"]["objective"]
    boundaries = [value for group in range(3) for value in state[f"losses.{group}.loss.boundaries"].tolist()]
    assert len(boundaries) == 12
    assert all(abs(boundary - 1.2) > 1e-4 for boundary in boundaries)
    assert boundaries[:4] != boundaries[4:8]


def test_divas_weights_are_chosen_on_validation_and_stored(table, quick, tmp_path):
    model = lookalike.train(table, tmp_path, method="diva", settings={"objective.auxiliary_scales": [2]}, **quick)
    assert json.loads((tmp_path / "model/model.json").read_text())["subspaces"]["weights"] == pytest.approx(
        np.array([1, 4, 4, 4]) / 13
    )
    parts = model.embed([table.parent / "images/case000a.png"]).reshape(4, 8)
    np.testing.assert_allclose((parts**2).sum(axis=1), np.array([1, 4, 4, 4]) / 13, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"method": "diva", "schedule.name": "dynamic"}, "one at a time"),
        ({"method": "adsl", "head.name": "mask"}, "cannot be split"),
        ({"method": "adsl", "objective.loss.name": "ArcFaceLoss"}, "as wide as a subspace"),
        ({"method": "adsl", "objective.diversity": 0.1}, "equal size"),
        ({"method": "diva", "batch.per_class": 2}, "three images"),
        ({"method": "diva", "embedding.subspaces": 2}, "needs 4 subspaces"),
        ({"method": "single", "backbone.copies": 2}, "backbone.copies. Set it to 1"),
    ],
)
def test_a_mixture_that_cannot_work_is_refused(settings, reason, table, quick, tmp_path):
    with pytest.raises(lookalike.LookalikeError, match=reason):
        lookalike.train(table, tmp_path / "run", settings=settings, **quick)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("file", sorted(CONFIGS.glob("*.toml")), ids=lambda file: file.stem)
def test_the_papers_configs_are_valid(file):
    config = make_request(overrides_of({"data": {"source": "."}}, file))
    assert config.recipe == "paper"
    assert file.stem.startswith(config.method)


@pytest.mark.parametrize("method", ["a-grouping", "diva", "dcml"])
def test_the_paper_recipe_recognises_the_papers_data_sets(method, tmp_path):
    markers = {"cars196": ["cars_annos.mat"], "sop": ["Ebay_train.txt"], "cub200": ["images.txt"]}
    files = [file for name in markers if (file := CONFIGS / f"{method}-{name}.toml").exists()]
    assert files
    for file in files:
        name, unknown = file.stem.rpartition("-")[2], {"source": str(tmp_path / "other"), "unseen_classes": True}
        touch(tmp_path / name, *markers[name], "image_class_labels.txt")
        (tmp_path / name / "classes.txt").write_text("1 001.Black_footed_Albatross")
        recognised = make_request({"method": method, "recipe": "paper", "data": {"source": str(tmp_path / name)}})
        stated = make_request(overrides_of({"data": unknown}, file))
        found, expected = (flatten(config.table()) | {"data.source": ""} for config in (recognised, stated))
        assert found.pop("optimiser.drop_at") == pytest.approx(expected.pop("optimiser.drop_at"), rel=1e-3)
        assert found == expected


@pytest.mark.parametrize(
    ("given", "miner"),
    [
        ({}, {"name": "nearest"}),
        ({"loss": {"margin": 0.1}}, {"name": "nearest"}),
        ({"miner": {"name": "random"}}, {"name": "random"}),
        ({"loss": {"name": "supcon"}}, None),
    ],
)
def test_adsls_miner_goes_with_its_loss(given, miner):
    assert make_request({"recipe": "paper", "data": {"source": "."}, "objective": given}).objective["miner"] == miner


def test_only_todays_default_recipe_undoes_splits(tmp_path):
    found = []
    for line in ("", 'recipe = "paper"', "format_version = 2"):
        (tmp_path / "config.toml").write_text(f'{line}\nmethod = "adsl"\nschedule.name = "dynamic"\ndata.source = "."')
        request = make_request(overrides_of({}, tmp_path / "config.toml"))
        found.append(choose_schedule_options(request, 20).recovery_rounds)
    assert found == [4, 0, 0]


def test_an_old_config_of_the_paper_recipe_keeps_its_triplets(tmp_path):
    text = 'method = "diva"\nrecipe = "paper"\nobjective.name = "diva"\ndata.source = "."\n'
    found = []
    for version in ("format_version = 2\n", ""):
        (tmp_path / "config.toml").write_text(version + text)
        objective = make_request(overrides_of({}, tmp_path / "config.toml")).objective
        found.append([objective[key] for key in ("shared_triplets", "intra_triplets", "dance_weights")])
    assert found == [["three-classes", "three-images", "sum-to-1"], ["shuffled-labels", "with-repeats", "over-batch"]]
