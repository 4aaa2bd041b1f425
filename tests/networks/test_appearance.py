"""The appearance subspace, from its sums to the commands that weigh it."""

import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, network_for, planned, scene

import lookalike
from lookalike.cli import main
from lookalike.config.settings import read_settings_file
from lookalike.data.split_file import read_split
from lookalike.inference.description import AppearanceSettings
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.network import Appearance
from lookalike.storage.versions import read_json


@pytest.fixture(scope="module")
def run(table, quick_flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lookalike.report.page.report_plots", lambda *_: {})
        main(["run", str(table), "-o", str(out), "--set", "budget.baseline_gallery=40", *quick_flags])
    return out


def test_it_is_the_whitened_mean_under_the_attention():
    rng, appearance = np.random.default_rng(0), Appearance(AppearanceSettings(dim=3, share=0.5, channels=5))
    features = (3 + rng.normal(size=(20_000, 5)) * [1, 5, 2, 4, 3]).astype(np.float32)
    appearance.fit(features)
    whitened = appearance(torch.tensor(features)[:, None], None).numpy()
    np.testing.assert_allclose(np.abs(np.corrcoef(whitened.T, features.T)[:3, 3:]), np.eye(5)[[1, 3, 4]], atol=0.1)
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(3), atol=0.01)
    positions, attention = torch.tensor(features[None, :2]), torch.tensor([[[[0.6, 0.2]]]])
    expected = torch.tensor(0.75 * whitened[:1] + 0.25 * whitened[1:2])
    torch.testing.assert_close(appearance(positions, attention), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(appearance.spread(positions, attention).sum(dim=1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("share", [None, 0, 0.6, 1])
def test_embed_search_and_explain_agree_on_the_mixture(share, run, pictures, command):
    model, flags = lookalike.load(run), () if share is None else ("--appearance", share)
    assert (model.subspace_names, model.subspace_sizes) == (["diagnosis", "appearance"], [16, 16])
    best = command("search", run, pictures[0], "-k", 3, *flags, "--json").json()[-1]
    pair = [pictures[0], best["path"]]
    alone = [(a @ b) / np.linalg.norm(a) / np.linalg.norm(b) for a, b in np.hsplit(model.embed(pair), 2)]
    shares = np.array([0.75, 0.25] if share is None else [1 - share, share]) * alone
    first, second = model.embed(pair, appearance=share)
    why = command("explain", run, *pair, *flags, "--json").json()
    assert [first @ first, first @ second, best["similarity"]] == pytest.approx([1, *[sum(shares)] * 2], abs=1e-4)
    assert why["subspace_names"] == model.subspace_names
    np.testing.assert_allclose([why["subspaces"], np.sum(why["map_a"], axis=(1, 2))], [shares] * 2, atol=1e-4)


def test_weights_may_leave_out_appearance(run, pictures):
    def found(**options):
        return [row["similarity"] for row in lookalike.load(run).search(pictures[0], **options)]

    assert found(weights=[1]) == pytest.approx(found())
    assert found(weights=[1, 3]) == pytest.approx(found(appearance=0.75))


def test_shares_that_cannot_be_met_are_refused(run, finished_run, pictures, command):
    for share in ("1.5", "nan"):
        command("search", run, pictures[0], "--appearance", share).refused("from 0 to 1")
    command("search", run, pictures[0], "--appearance", 0.5, "--weights", "1,1").refused("only one")
    command("search", finished_run, pictures[0], "--appearance", 0.5).refused("no appearance subspace")


@pytest.mark.parametrize(
    ("embedding", "sizes", "share"),
    [({}, [128], 0.25), ({"dim": 512}, [384], 0.25), ({"dim": 3}, [3], 0), ({"subspaces": 2}, [64, 64], 0)],
)
def test_dim_stays_the_whole_size_and_subspaces_the_whole_count(embedding, sizes, share, tiny_dinov2):
    plan = planned({"backbone": {"name": str(tiny_dinov2)}, "embedding": embedding})
    assert (plan.network.first_sizes, plan.config.embedding.appearance) == (sizes, share)


def test_an_old_config_keeps_its_settings(tiny_dinov2):
    settings = read_settings_file(ROOT / "tests/stored/0.1/auto/config.toml")
    config = planned(settings | {"backbone": {"name": str(tiny_dinov2)}}).config
    assert (config.embedding.appearance, config.objective["emphasis"]) == (0, 3)
    assert config.optimiser.decay_norms_and_biases


def test_group_ids_have_no_part_in_it(run, quick, pictures, tmp_path):
    samples = read_split(run / "split.csv").cases
    (tmp_path / "plain.csv").write_text(
        "path,label,split\n" + "".join(f"{s.path},{s.label},{s.split}\n" for s in samples)
    )
    # One round, since groups do count in the validation that chooses among several.
    settings = {"budget.rounds": 1, "views.horizontal_flip": True, "views.vertical_flip": True}
    models = [
        lookalike.train(data, tmp_path / name, settings=settings, **quick)
        for name, data in (("plain", tmp_path / "plain.csv"), ("grouped", samples[0].path.parent.parent / "cases.csv"))
    ]
    np.testing.assert_allclose(*(model.embed(pictures[:3]) for model in models), atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"frozen": 0, "stage": 3},
        {"backbone": "test_resnet", "pretrained": False, "frozen": 2, "image_size": "48x80"},
        {"backbone": "test_resnet", "pretrained": False, "image_size": "48x80"},
    ],
)
def test_it_adds_up_on_other_backbones_and_depths(options, table, quick, pictures, tmp_path):
    model = lookalike.train(table, tmp_path, **quick | {"steps": 2} | options)
    first, second = model.embed(pictures[:2], appearance=1)
    assert model.explain(*pictures[:2], appearance=1).map_b[1].sum() == pytest.approx(first @ second, abs=1e-4)


def test_unfamiliar_images_are_told_by_the_channels_of_a_map_that_has_them_last():
    network = network_for(
        {
            "views": {"image_size": 64},
            "backbone": {"name": "swin_tiny_patch4_window7_224", "pretrained": False, "frozen": 2},
        }
    )
    network.add_appearance(Appearance(AppearanceSettings(dim=4, share=0.5, channels=192)))
    encoder = TorchEncoder(network)
    features = encoder.frozen_features([scene(0)])
    assert features.shape == (1, 8, 8, 192)
    np.testing.assert_allclose(encoder.encode_images([scene(0)]).appearances, features.mean(dim=(1, 2)), atol=1e-5)


def test_it_is_exported(run, tmp_path, command):
    shutil.copytree(run / "model", tmp_path / "model")
    assert command("export", tmp_path / "model", "-o", tmp_path / "model.onnx").code == 0


def test_the_metrics_name_the_subspaces_and_score_the_answers(run):
    metrics, model = read_json(run / "metrics.json", "metrics"), lookalike.load(run)
    assert [own["name"] for own in metrics["subspaces"]] == model.subspace_names
    test = [sample for sample in read_split(run / "split.csv").cases if sample.split == "test"]
    labels, paths = [sample.label for sample in test], [sample.path for sample in test]
    looks = lookalike.score(model.embed(paths, appearance=1), labels, [sample.group for sample in test])
    assert metrics["subspaces"][1]["same_group_recall_at_1"] == pytest.approx(looks["same_group_recall_at_1"])
    assert metrics["accuracy"] == pytest.approx(np.mean(np.array(model.predict(paths).predicted) == labels))


def test_a_baseline_on_part_of_the_gallery_says_so(run):
    systems = read_json(run / "metrics.json", "metrics")["protocols"]["against_training"]
    assert systems["untrained"]["gallery"] == systems["model_on_same_gallery"]["gallery"] == 40
    title = f"Untrained backbone, searching 40 of {systems['model']['gallery']} images"
    assert title in (run / "report.html").read_text()
