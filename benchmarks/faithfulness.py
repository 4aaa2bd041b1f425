"""Does hiding what a map points at lower the similarity more than hiding something else?

python benchmarks/faithfulness.py RUN
"""

import argparse
from dataclasses import replace

import numpy as np
import torch

import lookalike
from lookalike.data.images.pictures import read_picture
from lookalike.data.split_file import read_split
from lookalike.models.saving import open_encoder
from lookalike.storage.run_folder import RunFolder

HIDDEN_SHARE = 0.2


def grad_cam(network, pixels, target):
    """Of the similarity, on the feature map that the head pools."""
    trainable = network.trainable
    with torch.no_grad():
        features = trainable.features(network.frozen(pixels))
    positions = features.positions.clone().requires_grad_()
    (trainable.pool(replace(features, positions=positions)).joined(trainable.weights)[0] @ target).backward()
    return (positions[0] @ positions.grad[0].mean(dim=0)).relu().detach().reshape(features.shape).numpy()


def with_top_hidden(pixels, scores):
    """The cells with the highest scores take the image's mean colour."""
    hidden = np.zeros(scores.size, bool)
    hidden[np.argsort(-scores.ravel(), kind="stable")[: round(HIDDEN_SHARE * scores.size)]] = True
    mask = torch.from_numpy(hidden.reshape(scores.shape))[None, None].float()
    mask = torch.nn.functional.interpolate(mask, pixels.shape[:2], mode="nearest-exact")[0, 0, :, :, None].bool()
    return torch.where(mask, pixels.float().mean(dim=(0, 1)).byte(), pixels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--pairs", type=int, default=200)
    arguments = parser.parse_args()
    model, network, rng = (
        lookalike.load(arguments.run),
        open_encoder(arguments.run, "cpu").network,
        np.random.default_rng(0),
    )
    test = [sample for sample in read_split(RunFolder(arguments.run).split).samples if sample.split == "test"]

    drops = []
    for index in rng.permutation(len(test))[: arguments.pairs]:
        query = test[index].path
        match = model.search(query, 1)[0]["path"]
        why, target = model.explain(query, match), torch.from_numpy(model.embed([match])[0])
        pixels = torch.tensor(network.views.evaluation_view(read_picture(query, network.views).reduced))
        ours = why.map_a.sum(axis=0)
        cells, last = np.indices(ours.shape).transpose(1, 2, 0), np.array(ours.shape) - 1
        scores = {
            "the map's top fifth": ours,
            "Grad-CAM's top fifth": grad_cam(network, pixels[None], target),
            "a centred region": -np.linalg.norm(cells - last / 2, axis=2),
            "a random region": -np.linalg.norm(cells - rng.uniform(0, last), axis=2),
            "random cells": rng.random(ours.shape),
        }
        with torch.no_grad():
            output = network(torch.stack([with_top_hidden(pixels, one) for one in scores.values()]))
        drops.append(why.similarity - (output.joined(network.trainable.weights) @ target).numpy())

    drops = np.array(drops)
    print(f"{len(drops)} test images, each with its nearest gallery case. ± gives 95% intervals.")
    for name, own in zip(scores, drops.T, strict=True):
        lead = drops[:, 0] - own
        fall, gap = (f"{one.mean():.3f} ± {1.96 * one.std(ddof=1) / len(one) ** 0.5:.3f}" for one in (own, lead))
        print(
            f"Hiding {name}: the similarity falls by {fall}. The map's lead is {gap}, ahead in {(lead > 0).mean():.0%}."
        )


if __name__ == "__main__":
    main()
