"""Measure whether an explanation's map points at the pixels that the similarity depends on.

Each test image is paired with its nearest gallery case. For each subspace, the fifth of the query where the map is
highest is painted in the image's mean colour, and the fall in that subspace's cosine is recorded. The same is done
for the fifth that Grad-CAM chooses, for a centred region and for a random region.

Every position of the network has seen the whole image, so part of a hidden region's evidence survives in its
neighbours.

python benchmarks/faithfulness.py RUN [--pairs 100]
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import normalize

import lookalike
from lookalike.data.split_file import read_split
from lookalike.io.pictures import read_picture
from lookalike.networks.saving import open_encoder
from lookalike.storage.run_folder import RunFolder

HIDDEN_SHARE = 0.2
CHOICES = "the map's top fifth", "Grad-CAM's top fifth", "a centred region", "a random region"


def grad_cams(network, pixels, targets):
    """Of each subspace's similarity, on the feature map that it pools."""
    with torch.no_grad():
        features, middle = network.features(network.frozen(pixels))
    positions = features.positions.clone().requires_grad_()
    output = network.trainable.pool(replace(features, positions=positions))
    pooled = [(positions, vector) for vector in output.subspaces]
    if network.appearance:
        middle = middle.clone().requires_grad_()
        pooled.append((middle, normalize(network.appearance(middle, output.attention))))
    for (source, vector), target in zip(pooled, targets, strict=True):
        (gradient,) = torch.autograd.grad(vector[0] @ target, source, retain_graph=True)
        yield (source[0] @ gradient[0].mean(dim=0)).relu().detach().reshape(features.shape).numpy()


def with_top_hidden(pixels, scores):
    """The cells with the highest scores take the image's mean colour."""
    hidden = np.zeros(scores.size, bool)
    hidden[np.argsort(-scores.ravel(), kind="stable")[: round(HIDDEN_SHARE * scores.size)]] = True
    mask = torch.from_numpy(hidden.reshape(scores.shape))[None, None].float()
    mask = torch.nn.functional.interpolate(mask, pixels.shape[:2], mode="nearest-exact")[0, 0, :, :, None].bool()
    return torch.where(mask, pixels.float().mean(dim=(0, 1)).byte(), pixels)


def falls(model, network, query, match, rng):
    """(K, choices): by how much each subspace's own cosine falls."""
    why, subspaces = model.explain(query, match), network.subspaces
    targets = [normalize(part, dim=0) for part in torch.from_numpy(model.embed(match)[0]).split(subspaces.sizes)]
    pixels = torch.tensor(network.views.evaluation_view(read_picture(Path(query), network.views).reduced))
    cells, last = np.indices(why.map_a.shape[1:]).transpose(1, 2, 0), np.array(why.map_a.shape[1:]) - 1
    regions = [-np.linalg.norm(cells - centre, axis=2) for centre in (last / 2, rng.uniform(0, last))]
    scores, count = [*why.map_a, *grad_cams(network, pixels[None], targets), *regions], len(targets)
    with torch.no_grad():
        hidden = network(torch.stack([with_top_hidden(pixels, one) for one in scores])).subspaces
    after = np.array([(hidden[own] @ targets[own]).numpy()[[own, count + own, -2, -1]] for own in range(count)])
    return (why.subspaces / subspaces.weights)[:, None] - after


def with_interval(values):
    return f"{values.mean():.3f} ± {1.96 * values.std(ddof=1) / len(values) ** 0.5:.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--pairs", type=int, default=150)
    arguments = parser.parse_args()
    model, network = lookalike.load(arguments.run), open_encoder(arguments.run, "cpu").network
    test = [sample.path for sample in read_split(RunFolder(arguments.run).split).cases if sample.split == "test"]
    rng = np.random.default_rng(0)
    pairs = model.search([test[index] for index in rng.permutation(len(test))[: arguments.pairs]], 1)
    drops = np.array([falls(model, network, pair["query"], pair["path"], rng) for pair in pairs])

    print(f"{len(drops)} test images, each with its nearest gallery case. ± gives 95% intervals.")
    for subspace, own in zip(model.subspace_names, drops.transpose(1, 2, 0), strict=True):
        for choice, fall in zip(CHOICES, own, strict=True):
            print(
                f"{subspace}, hiding {choice}: the similarity falls by {with_interval(fall)}. "
                f"The map's lead is {with_interval(own[0] - fall)}, ahead in {(own[0] > fall).mean():.0%}."
            )


if __name__ == "__main__":
    main()
