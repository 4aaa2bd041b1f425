"""Store a tiny example of every format: `python tests/stored/make.py NAME`, whenever a format gets a new version.

Earlier examples are never made again or changed. They stand for what users have on their disks.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import Dinov2Config, Dinov2Model

import lookalike
from lookalike.cli import main
from lookalike.data.synthetic import generate
from lookalike.gallery.labelling import Labelling
from lookalike.segment.accepted import RunMasks, run_lengths
from lookalike.storage.versions import FORMAT_VERSIONS
from lookalike.training import checkpoint

_DERIVED = ("*.html", "*.pdf", "*.tex", "figures", "masks", "*.lock", "published", "cache")


def command(text):
    main(text.split())


def make_runs():
    generate(Path("cases"), cases=20)
    for path in Path("cases").rglob("*.png"):
        Image.open(path).resize((28, 28), Image.Resampling.NEAREST).save(path)
    torch.manual_seed(0)
    shape = Dinov2Config(hidden_size=8, num_hidden_layers=3, num_attention_heads=2, image_size=28, patch_size=7)
    Dinov2Model(shape).save_pretrained("published")
    command("fetch published -o backbone")
    write = checkpoint.write_checkpoint

    def write_and_copy(path, state):
        write(path, state)
        if path.parent.name == "diva" and len(state["trainer"]["history"]) == 2:
            shutil.copytree(path.parent, "interrupted")

    checkpoint.write_checkpoint = write_and_copy
    tiny = "cases/cases.csv --backbone backbone --image-size 28 --dim 8 --steps 8 --device cpu"
    tiny += " --set backbone.neck=8 --set budget.rounds=4 --set hardware.precision=float32"
    command(f"run {tiny} -o auto --set fall_back=false")
    command(f"train {tiny} -o joined --learners backbone --set fall_back=false")
    command(f"train {tiny} -o diva --method diva --head query --set objective.queue_batches=1")
    command(f"compare {tiny} -o comparison --methods adsl --seeds 1")
    masks = "auto --masks cases/masks"
    command(f"segment train {masks} --steps 20 --encoder none --set width=2")
    command(f"segment evaluate {masks}")
    command(f"segment compare {masks} --sources supervised --steps 2 --encoder none --set width=2")
    searcher = lookalike.load("auto")._searcher
    labelling = Labelling(searcher.run, searcher.gallery, searcher.encoder.description)
    for case, label in zip(searcher.gallery.cases(), ("edited", "undone"), strict=False):
        labelling.label([case.id], label)
    labelling.undo()
    masks = RunMasks(searcher.run, "cpu")
    masks.accept(searcher.gallery.cases()[0].digest, 0, run_lengths(np.tri(28, dtype=bool)[None]), ())
    command("export auto -o model.onnx")


def expectations():
    images, model = sorted(Path("cases/images").iterdir())[::10], lookalike.load("auto")
    runs = sorted(str(path.parent.parent) for path in Path().glob("**/model/model.json"))
    return {
        "formats": FORMAT_VERSIONS,
        "root": str(Path.cwd()),
        "images": list(map(str, images)),
        "embeddings": {run: lookalike.load(run).embed(images).tolist() for run in runs},
        "similarities": [row["similarity"] for row in model.search(images[0], 5)],
        "probability": model.segment.probability(images[0])[::4, ::4].tolist(),
    }


if __name__ == "__main__":
    target = Path(__file__).absolute().with_name(sys.argv[1])
    with tempfile.TemporaryDirectory(prefix="stored-") as work:
        os.chdir(work)
        os.environ["LOOKALIKE_CACHE"] = str(Path("cache").absolute())  # A run records the folder of its cache.
        make_runs()
        Path("expected.json").write_text(json.dumps(expectations()))
        shutil.copytree(work, target, ignore=shutil.ignore_patterns(*_DERIVED))
