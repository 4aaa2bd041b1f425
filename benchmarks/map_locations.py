"""Measure whether a run's maps point at the lesion, on images that have a true mask with an object in it.

Each image is matched with the nearest training image of another group, and the map of that match is scored as a whole
and for each subspace. So is the evidence map of the image's true class, or the sum of the maps of its findings.

A map is enlarged bilinearly to the size of its mask. `peak_on_mask` is how often its highest value lies on the mask,
and `positive_on_mask` is the mean share of its positive part that does. `low` and `high` are the 95% interval of the
first. A random map would score `mask_share` on both, and `centre` scores a map that always peaks in the middle.

python benchmarks/map_locations.py runs/busi --masks busi
python benchmarks/map_locations.py runs/auto --masks ham10000/masks --on val --images 100
"""

import argparse
import json
from collections import defaultdict
from itertools import islice

import numpy as np
from scipy.stats import binomtest

import lookalike
from lookalike.api.opening import open_encoder
from lookalike.cache.run_data import open_run_data
from lookalike.io.mask_folders import Masks
from lookalike.io.masks import UnusableMask, at_size, read_mask
from lookalike.storage.run_folder import RunFolder, cache_of

WHOLE_IMAGE = 0, 0, 1, 1
CENTRE = np.outer(np.hanning(15), np.hanning(15))


def with_objects(rows, paths, masks):
    """Yield each row whose image has a mask that is not empty, together with that mask."""
    for row in rows:
        try:
            mask = np.any([read_mask(file) for _, file in masks.files_of(paths[row])], axis=0)
        except UnusableMask:
            continue
        if mask.any():
            yield row, mask


def on_mask(values, box, mask):
    """Return whether the peak of a map over `box` lies on the mask, and the share of its positive part that does."""
    left, top, right, bottom = np.round(np.multiply(box, mask.shape[::-1] * 2)).astype(int)
    covered = mask[top:bottom, left:right]
    enlarged = at_size(values, covered.shape)
    positive = enlarged.clip(0)
    return covered.flat[enlarged.argmax()], positive[covered].sum() / max(positive.sum(), 1e-12)


def summary(scores):
    hits, shares = np.array(scores, float).T
    interval = binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
    values = {"peak_on_mask": hits.mean(), "low": interval.low, "high": interval.high}
    return {name: round(value, 3) for name, value in (values | {"positive_on_mask": shares.mean()}).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=RunFolder)
    parser.add_argument("--masks", required=True, help="the folder of the true masks")
    parser.add_argument("--on", choices=("test", "val"), default="test")
    parser.add_argument("--images", type=int, default=200, help="the most images to score, which are drawn at random")
    parser.add_argument("--no-evidence", action="store_true", help="score only the matches, which is much quicker")
    parser.add_argument("--device")
    arguments = parser.parse_args()

    encoder, cache = open_encoder(arguments.run.path, arguments.device), cache_of(arguments.run)
    model = lookalike.Model(encoder, arguments.run)
    dataset, images = open_run_data(arguments.run, encoder.views, cache, arguments.on)
    if dataset.has_cases:
        parser.error("Give a run of single images.")
    paths, shuffled = dataset.inputs(), np.random.default_rng(0).permutation(dataset.rows(arguments.on))
    masks = dict(islice(with_objects(shuffled, paths, Masks(arguments.masks, paths)), arguments.images))
    if not masks:
        parser.error(f"No image of the {arguments.on} split has a mask with an object in {arguments.masks}.")

    # The matches are found without a gallery, so that a run of `lookalike train` will do.
    rows, training, groups = np.array(sorted(masks)), dataset.rows("train"), dataset.groups()
    queries, gallery = (encoder.encode_rows(images, part, cache).vectors for part in (rows, training))
    matches = training[np.where(groups[rows, None] == groups[training], -np.inf, queries @ gallery.T).argmax(axis=1)]

    scores = defaultdict(list)
    for row, match in zip(rows, matches, strict=True):
        why = model.explain(paths[row], paths[match])
        maps = {"centre": (CENTRE, WHOLE_IMAGE), "match": (why.map_a.sum(axis=0), why.box_a)}
        maps |= {f"match, {name}": (part, why.box_a) for name, part in zip(why.subspace_names, why.map_a, strict=True)}
        classes = [name for name in dataset.kind.parts(dataset.cases[row].label) if name in model.classes]
        if classes and dataset.kind.predicts_classes and not arguments.no_evidence:
            evidence = model.evidence(paths[row], classes=classes)
            maps["evidence"] = maps[f"evidence, {'|'.join(classes)}"] = evidence.maps.sum(axis=0), evidence.box
        for name, (values, box) in maps.items():
            scores[name].append(on_mask(values, box, masks[row]))

    result = {"split": arguments.on, "mask_share": round(np.mean([mask.mean() for mask in masks.values()]), 3)}
    result |= {name: {"images": len(of_map)} | summary(of_map) for name, of_map in scores.items()}
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
