from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import network_for
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

import lookalike
from lookalike.explain import Explanation, attribution_of, explain, pair_shares, raw_attributions
from lookalike.networks.encoder import TorchBackend, TorchEncoder
from lookalike.networks.heads import HEADS
from lookalike.report.pictures import explanation_plot


def network_of(backbone, head, seed=0, size=(42, 56), schedule="fixed", evaluation="whole", subspaces=3):
    overrides = {
        "data": {"source": "."},
        "method": "adsl" if schedule == "dynamic" else "auto",
        "seed": seed,
        "backbone": backbone,
        "head": {"name": head},
        "schedule": {"name": schedule},
    }
    return network_for(
        overrides
        | {"views": {"image_size": size, "evaluation": evaluation}, "embedding": {"dim": 20, "subspaces": subspaces}}
    )


@pytest.mark.parametrize("kind", ["convolutional", "transformer", "class token"])
@pytest.mark.parametrize(("head", "schedule"), [*((head, "fixed") for head in HEADS), ("query", "dynamic")])
@settings(max_examples=3, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), shape=st.tuples(st.integers(20, 90), st.integers(20, 90)))
def test_shares_and_maps_each_sum_to_the_similarity(kind, head, schedule, tiny_dinov2, seed, shape):
    backbone = {"name": str(tiny_dinov2), "class_token": kind == "class token" and head != "separate"}
    network = network_of(
        {"name": "test_resnet", "pretrained": False} if kind == "convolutional" else backbone,
        head,
        seed,
        schedule=schedule,
    )
    rng = np.random.default_rng(seed)
    for parameter in network.trainable.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    network.trainable.weights = rng.dirichlet([2, 2, 2]).tolist()
    images = [
        Image.fromarray(rng.integers(256, size=(5, 5, 3), dtype=np.uint8)).resize(size) for size in (shape, shape[::-1])
    ]
    first, second = TorchEncoder(network).encode_images(images).vectors
    a, b = (attribution_of(TorchEncoder(network), image) for image in images)
    why = explain(a, b)

    shares = [part.sum() for part in np.split(first * second, np.cumsum(network.trainable.sizes)[:-1])]
    np.testing.assert_allclose(why.subspaces, shares, atol=1e-4)
    for total in (why.similarity, why.map_a.sum() + why.whole_a, why.map_b.sum() + why.whole_b):
        assert total == pytest.approx(first @ second, abs=1e-4)
    if network.trainable.class_projection is None:
        assert why.whole_a == why.whole_b == 0
        np.testing.assert_allclose(why.map_a.sum(axis=(1, 2)), shares, atol=1e-4)
        np.testing.assert_allclose(pair_shares(a, b).sum(axis=0), why.map_b.sum(axis=0).ravel(), atol=1e-4)
    assert why.pairs == [] or why.pairs[0]["share"] == pytest.approx(pair_shares(a, b).max())


def test_a_class_token_that_only_reads_patches_is_placed_wholly_on_them(tiny_dinov2):
    network = network_of({"name": str(tiny_dinov2), "class_token": True}, "average")
    for name, parameter in network.trainable.named_parameters():
        parameter.data = 0 * parameter if name.endswith("bias") else torch.randn_like(parameter)
    tokens = torch.randn(1, 13, 32)

    def unplaced_share(inputs):
        outputs = TorchBackend(network).run_from_features(inputs, positions=True)
        (raw,) = raw_attributions(TorchEncoder(network), [Image.new("RGB", (56, 42))], outputs)
        return np.linalg.norm(raw.weighted(network.subspaces.weights).unplaced)

    assert unplaced_share(30 * tokens) > 0.1
    tokens[:, 0] = 0
    assert unplaced_share(tokens) < 1e-4


@pytest.mark.parametrize("evaluation", ["whole", "centre-crop"])
@pytest.mark.parametrize(
    ("shape", "corner"), [((300, 120), (0.9, 0.12)), ((100, 260), (0.12, 0.9)), ((150, 150), (0.1, 0.1))]
)
@pytest.mark.parametrize("kind", ["convolutional", "transformer"])
def test_the_map_lines_up_with_a_marker_near_a_corner(kind, shape, corner, evaluation, tiny_dinov2):
    backbone = (
        {"name": "test_resnet", "pretrained": False, "stage": 2}
        if kind == "convolutional"
        else {"name": str(tiny_dinov2)}
    )
    network = network_of(backbone, "average", size=(84, 112), evaluation=evaluation, subspaces=1)
    blank = Image.new("RGB", shape, (124, 116, 104))
    left, top, right, bottom = network.views.evaluation_box(*shape)
    x, y = left + corner[0] * (right - left), top + corner[1] * (bottom - top)
    marked = blank.copy()
    marked.paste(
        "white",
        tuple(
            round(side)
            for side in (
                x - (right - left) / 20,
                y - (bottom - top) / 20,
                x + (right - left) / 20,
                y + (bottom - top) / 20,
            )
        ),
    )

    # With what the blank image gives taken away, only the marker is left to match.
    attribution, plain = attribution_of(TorchEncoder(network), marked), attribution_of(TorchEncoder(network), blank)
    directions = [one.positions / np.linalg.norm(one.positions, axis=2, keepdims=True) for one in (attribution, plain)]
    marker = replace(attribution, positions=directions[0] - directions[1])
    why = explain(marker, marker)
    places = [np.reshape(why.pairs[0][side], (2, 2)).mean(axis=0) for side in "ab"]
    for shares, box in ((why.map_a[0], why.box_a), (why.map_b[0], why.box_b)):
        cell = np.array(np.unravel_index(shares.argmax(), shares.shape))
        places.append(box[:2] + ((cell + 0.5) / shares.shape)[::-1] * np.subtract(box[2:], box[:2]))
    assert (np.abs(np.array(places) * shape - (x, y)) < (0.13 * (right - left), 0.13 * (bottom - top))).all()


def test_the_picture_draws_the_map_where_it_lies():
    shares, frame = np.zeros((1, 3, 4)), (0, 0, 1, 1)
    shares[0, 0, 3] = 1
    figure = explanation_plot(
        Explanation(1, np.ones(1), shares, shares, 0, 0, frame, frame, []),
        [Image.new("RGB", (200, 80))] * 2,
        ["a", "b"],
    )
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    pixels, panel = np.asarray(canvas.buffer_rgba()).astype(int)[::-1], figure.axes[3].bbox
    for (x, y), is_red in {(0.9, 0.9): True, (0.1, 0.9): False, (0.9, 0.1): False}.items():
        red, green, *_ = pixels[round(panel.y0 + y * panel.height), round(panel.x0 + x * panel.width)]
        assert (red > green + 30) == is_red


def test_a_box_takes_each_cell_by_its_overlap(finished_run, pictures):
    attribution = attribution_of(lookalike.load(finished_run)._encoder, Image.open(pictures[0]))
    expected = attribution.positions[0, 2] / 2 + attribution.positions[0, 3]
    np.testing.assert_allclose(attribution.within((5 / 8, 0, 1, 1 / 3)).vector, expected, atol=1e-6)


def test_the_command_draws_and_prints_the_explanation(finished_run, pictures, tmp_path, command):
    why = command("explain", finished_run, pictures[0], pictures[50], "-o", tmp_path / "why.png", "--json").json()
    assert why["similarity"] == pytest.approx(
        np.dot(*lookalike.load(finished_run).embed([pictures[0], pictures[50]])), abs=1e-4
    )
    assert np.shape(why["map_a"]) == (2, 3, 4)
    assert len({tuple(pair["a"]) for pair in why["pairs"]}) == len(why["pairs"]) == 5
    assert Image.open(tmp_path / "why.png").width > 1000
    command("explain", finished_run, pictures[0], pictures[1], "-o", tmp_path / "why.png").refused("already exists")
    command("explain", finished_run, pictures[0], pictures[1], "-o", pictures[1], "--overwrite").refused(
        "one of the images"
    )
    command("explain", finished_run, pictures[0], tmp_path / "gone.png").refused("gone.png")
