"""Measure how often a run flags images as unfamiliar.

The script draws up to 600 images from the run's own test split, of which few should be flagged, and as many from each
folder of other images.

python benchmarks/unfamiliar.py RUN FOLDER...
"""

import argparse
from pathlib import Path

import numpy as np

from lookalike.data.split_file import read_split
from lookalike.io.files import find_images
from lookalike.networks.saving import open_encoder
from lookalike.prediction.familiarity import Familiarity
from lookalike.storage.run_folder import RunFolder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--images", type=int, default=600)
    arguments = parser.parse_args()
    run, encoder = RunFolder(arguments.run), open_encoder(arguments.run, None)
    familiarity = Familiarity.read(run.gallery)
    sets = {"test split": [sample.path for sample in read_split(run.split).cases if sample.split == "test"]}
    for name, paths in (sets | {folder.name: find_images(folder) for folder in arguments.folders}).items():
        chosen = [paths[index] for index in np.random.default_rng(0).permutation(len(paths))[: arguments.images]]
        appearances = [batch.appearances for batch in encoder.encode_files(chosen)]
        print(f"{name}: {familiarity.is_unfamiliar(np.concatenate(appearances)).mean():.1%} of {len(chosen)} flagged")


if __name__ == "__main__":
    main()
