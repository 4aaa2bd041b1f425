"""What each step adds to the maps' Dice on the validation masks, at their best threshold.

python benchmarks/map_steps.py RUN MASKS
"""

import argparse
from pathlib import Path

from lookalike.commands.opening import open_segmenter
from lookalike.segment.attention import AttentionMaps
from lookalike.segment.proxies import ValidationMasks, dice_curve
from lookalike.segment.settings import SegmentSettings
from lookalike.segment.setup import prepare
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder

STEPS = {
    "the raw attention": SegmentSettings(scale_maps=False, flips=False, spread=False),
    "scaled, and averaged over flips": SegmentSettings(spread=False),
    "spread": SegmentSettings(),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=RunFolder)
    parser.add_argument("masks", type=Path)
    arguments = parser.parse_args()
    setup = prepare(arguments.run, SegmentSettings(encoder="none"), arguments.masks, Cache(), None)
    learner = setup.learner
    pairs = [pair for pair in zip(learner.known.rows, learner.known.truths, strict=True) if pair[1].any()]
    known = ValidationMasks(*map(list, zip(*pairs, strict=True)))
    sources = {name: AttentionMaps(setup.network, settings, learner.runtime) for name, settings in STEPS.items()}
    if (evidence := open_segmenter(arguments.run, None).evidence) is not None:
        sources["with the background class"] = AttentionMaps(setup.network, STEPS["spread"], learner.runtime, evidence)
    print(f"{len(pairs)} validation images with an object")
    for name, source in sources.items():
        print(f"{name}: {100 * dice_curve(source, known, learner.images, learner.labels).max():.1f}")


if __name__ == "__main__":
    main()
