"""Measure what each step between the raw attention and a proxy mask adds to the Dice.

The maps are scored on the validation images that have an object, each kind of map at its best threshold. RUN must
have a trained segmenter.

python benchmarks/map_steps.py RUN MASKS
"""

import argparse
from pathlib import Path

from lookalike.config.segmenter import SegmentSettings
from lookalike.segment.job import prepare
from lookalike.segment.maps import AttentionMaps
from lookalike.segment.proxies import dice_curve
from lookalike.segment.segmenter import EVIDENCE, open_segmenter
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
    trainer = setup.trainer
    true_masks = trainer.true_masks.with_object()
    sources = {name: AttentionMaps(setup.network, settings, trainer.runtime) for name, settings in STEPS.items()}
    if (evidence := open_segmenter(arguments.run, None).map_weights.get(EVIDENCE)) is not None:
        sources["with the background class"] = AttentionMaps(setup.network, STEPS["spread"], trainer.runtime, evidence)
    print(f"{len(true_masks)} validation images with an object")
    for name, source in sources.items():
        print(f"{name}: {100 * dice_curve(source, true_masks, trainer.images, trainer.labels).max():.1f}")


if __name__ == "__main__":
    main()
