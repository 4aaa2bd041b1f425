"""Indexes, searches, predicts and explains with a network written in NumPy. `test_without_torch.py` runs this file."""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.cache.images import images_of
from lookalike.data.cases import CaseFiles
from lookalike.data.dataset import Case, Dataset
from lookalike.data.split_file import write_split
from lookalike.data.views import ViewSettings
from lookalike.evaluation.run_predictor import RunPredictor, fit_predictor
from lookalike.explain import explain_match
from lookalike.gallery.indexing import index_dataset
from lookalike.gallery.search import Searcher, SearchOptions
from lookalike.inference.backend import ImageOutputs
from lookalike.inference.description import Architecture, BackboneSettings, Description, Subspaces
from lookalike.inference.encoder import Encoder
from lookalike.io.pictures import read_picture
from lookalike.storage.cache import Cache
from lookalike.storage.manifest import Manifest
from lookalike.storage.run_folder import RunFolder

COLOURS = {"blue": (40, 40, 200), "red": (200, 40, 40)}


class ColourBackend:
    """Each of 4 × 4 positions gives a projection of its mean colour, and the gate prefers images with much red."""

    identity, precision, batch_size = "colours", "float32", 2
    subspaces = Subspaces([4, 2], [0.75, 0.25])
    description = Description(
        architecture=Architecture(name="colours", family="colours", arguments={}),
        backbone=BackboneSettings(),
        views=ViewSettings(image_size=(32, 32)),
        head=None,
        first_sizes=[4, 2],
        classes=list(COLOURS),
        method="auto",
    )

    def __init__(self):
        self.calls_with_positions = 0

    def run(self, pixels, positions=False, as_searched=True):
        self.calls_with_positions += positions
        cells = pixels.reshape(-1, 4, 8, 4, 8, 3).mean(axis=(2, 4), dtype=np.float32) / 255 - 0.5
        vectors = cells @ np.random.default_rng(0).standard_normal((3, 6), np.float32)
        unplaced, colours = np.full((len(pixels), 6), 0.1, np.float32), cells.mean(axis=(1, 2))
        placed = (vectors, unplaced) if positions else ()
        return ImageOutputs(vectors.sum(axis=(1, 2)) + unplaced, colours, 3 * colours[:, 0], *placed)


def write_image(path, colour, rng, noise=30):
    cells = (colour + rng.normal(0, noise, (4, 4, 3))).clip(0, 255).astype(np.uint8)
    Image.fromarray(cells).resize((32, 32), Image.Resampling.NEAREST).save(path)
    return path


def main(folder):
    rng, run, cache = np.random.default_rng(0), RunFolder(folder / "run"), Cache(folder / "cache")
    encoder = Encoder(backend := ColourBackend())
    samples = [
        Case(write_image(folder / f"{name}{n}.png", colour, rng), name, split="train" if n < 12 else "val")
        for name, colour in COLOURS.items()
        for n in range(18)
    ]
    dataset = Dataset(list(samples))
    (images := images_of(samples, encoder.views, cache)).keep_readable(dataset)
    run.model.mkdir(parents=True)
    run.write_manifest(Manifest(asked={}))
    write_split(run.split, dataset)
    fit_predictor(encoder, list(COLOURS), dataset, images, False, cache).write(run.predictor, encoder.identity)
    index_dataset(run, encoder, Dataset(samples), folder / "images.csv", False, False, None, folder / "cache")

    searcher = Searcher(run, encoder, predictor := RunPredictor(run, encoder))
    query = write_image(folder / "query.png", COLOURS["red"], rng, noise=5)
    found = searcher.search(read_picture(query, encoder.views), SearchOptions(k=5)).neighbours
    predicted = predictor.answer(encoder.encode_all([query]), 0.9).predicted[0]
    calls_with_positions = backend.calls_with_positions
    why = explain_match(encoder, query, Path(found[0][0].path), encoder.subspaces.weights).explanation

    members = [samples[0].path, samples[1].path, samples[-1].path]
    case = CaseFiles(folder / "case", tuple(members))
    why_case = explain_match(encoder, query, case, encoder.subspaces.weights).explanation
    outputs = encoder.run([Image.open(path) for path in members])
    raw = np.exp(outputs.gate_scores) @ outputs.embeddings
    by_hand = [*(0.75**0.5 * raw[:4] / np.linalg.norm(raw[:4])), *(0.5 * raw[4:] / np.linalg.norm(raw[4:]))]
    return {
        "labels": [case.label for case, _ in found],
        "predicted": predicted,
        "calls_with_positions": calls_with_positions,
        "similarity": found[0][1],
        "sums": [why.similarity, why.subspaces.sum(), why.map_a.sum() + why.whole_a, why.map_b.sum() + why.whole_b],
        "map_shapes": [why.map_b.shape, why_case.map_b.shape],
        "case_similarity": encoder.embed_files([query])[0] @ by_hand,
        "case_sums": [why_case.similarity, why_case.parts_b.sum(), why_case.map_b.sum() + why_case.whole_b],
        "imported_torch": "torch" in sys.modules,
    }


if __name__ == "__main__":
    print(json.dumps(main(Path(sys.argv[1])), default=float))
