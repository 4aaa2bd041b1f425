"""Copy the true masks of a few random training images with an object, to stand for what a user would draw.

python benchmarks/draw_masks.py runs/busi busi drawn --count 10 --seed 0
"""

import argparse
import shutil
from pathlib import Path

import numpy as np

from lookalike.data.split_file import read_split
from lookalike.io.mask_folders import Masks
from lookalike.io.masks import read_regions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "masks", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--count", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    cases = read_split(arguments.run / "split.csv").cases
    masks, copied = Masks(arguments.masks, [case.path for case in cases]), 0
    arguments.out.mkdir()
    for row in np.random.default_rng(arguments.seed).permutation(len(cases)):
        if copied < arguments.count and cases[row].split == "train" and masks.has_mask(cases[row].path):
            files = [file for _, file in masks.files_of(cases[row].path)]
            if any(read_regions(file).marked for file in files):
                copied += 1
                for file in files:
                    shutil.copy(file, arguments.out)
    print(f"Copied the masks of {copied} images.")


if __name__ == "__main__":
    main()
