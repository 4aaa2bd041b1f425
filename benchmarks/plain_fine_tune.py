"""The opponent of the default model: an expert's plain fine-tune of ConvNeXt-Tiny, on the split and labels of a run.

The stem and the first stage stay frozen. The rest learns behind a BatchNorm and a linear layer that starts at zero,
with AdamW, a rate that falls for each stage down, a warm-up and a linear decay. Classes are drawn by the square root
of their size, which is undone in the logits afterwards. Findings are drawn evenly, and learned with binary
cross-entropy. Each batch is augmented as one tensor, and the images grow from 70% of their size in four stages.

With `--minutes`, the schedule follows the clock, so the training ends when the time is up. That time includes
loading the backbone and reading the images. Python's imports and the scoring come on top, which favours this script.

The scores are printed as JSON. Like those of `lookalike evaluate`, they leave out the images that leak, and
`with_leaks` has the scores of all images.

python benchmarks/plain_fine_tune.py runs/ham --minutes 15 --max-turn 180
python benchmarks/plain_fine_tune.py runs/knee --minutes 15 --min-crop-area 0.7
python benchmarks/plain_fine_tune.py runs/busi --steps 250 --on val
"""

import argparse
import json
import math
import sys
import time

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.metrics import balanced_accuracy_score, cohen_kappa_score, roc_auc_score
from torch import nn
from torch.nn import functional

from lookalike.cache.run_data import read_run_split
from lookalike.data.labels import UNKNOWN
from lookalike.data.leaks import leaked_queries
from lookalike.data.views import Views, ViewSettings
from lookalike.io.pictures import in_parallel, read_picture
from lookalike.networks.devices import choose_runtime
from lookalike.storage.run_folder import RunFolder

BACKBONE = "convnext_tiny.fb_in22k"
BATCH_SIZE = 32
RATE, RATE_FALL_PER_STAGE, WARM_UP, WEIGHT_DECAY = 4e-4, 0.6, 0.08, 0.05
LABEL_SMOOTHING, JITTER = 0.02, 0.15
GROWTH = 0.7, 0.8, 0.9, 1
STORED_SCALE = 1.25  # Images are kept larger than the network's input, so that crops stay sharp.


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=RunFolder, help="a run of classes, grades or findings")
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--minutes", type=float, help="the wall time for reading and training")
    length.add_argument("--steps", type=int)
    parser.add_argument("--on", choices=("test", "val"), default="test")
    parser.add_argument("--side", type=int, default=160, help="the longer side of the network's input")
    parser.add_argument("--max-turn", type=float, default=9, help="in degrees; 180 for images that have no upright")
    parser.add_argument("--min-crop-area", type=float, default=0.5)
    parser.add_argument("--drop-path", type=float, default=0, help="0.1 suits trainings of over 1,000 steps")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    return parser.parse_args()


class Classifier(nn.Module):
    def __init__(self, class_count, drop_path):
        super().__init__()
        self.backbone = timm.create_model(BACKBONE, pretrained=True, num_classes=0, drop_path_rate=drop_path)
        self.frozen = nn.Sequential(self.backbone.stem, self.backbone.stages[0]).requires_grad_(False)
        width = self.backbone.num_features
        self.head = nn.Sequential(nn.BatchNorm1d(width), nn.Linear(width, class_count))
        for parameter in self.head[1].parameters():
            nn.init.zeros_(parameter)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(self.backbone.pretrained_cfg[name]).view(3, 1, 1))

    def forward(self, images, in_bfloat16):
        """Return the logits of images (B, 3, H, W) with values from 0 to 1."""
        images = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        self.frozen.eval()
        with torch.autocast(images.device.type, torch.bfloat16, enabled=in_bfloat16):
            features = self.backbone(images)
        return self.head(features.float())

    def parameter_groups(self):
        """Return the optimiser's groups. Biases and norms have no weight decay."""
        stages = self.backbone.stages
        from_the_top = nn.ModuleList([self.head, self.backbone.head, stages[3]]), stages[2], stages[1]
        return [
            {
                "params": [parameter for parameter in part.parameters() if (parameter.ndim > 1) == decays],
                "peak_rate": RATE * RATE_FALL_PER_STAGE**depth,
                "weight_decay": WEIGHT_DECAY * decays,
            }
            for depth, part in enumerate(from_the_top)
            for decays in (True, False)
        ]


def rounded(size, scale, multiple):
    return tuple(max(32, round(side * scale / multiple) * multiple) for side in size)


def input_size(paths, side):
    """Return a height and a width with about the median aspect ratio of the images."""
    views = Views(ViewSettings(image_size=side))
    shapes = [read_picture(path, views).size for path in paths[:: 1 + len(paths) // 50]]
    aspect = np.median([width / height for width, height in shapes])
    return rounded((min(1, 1 / aspect), min(1, aspect)), side, 32)


def read_images(paths, size):
    """Return the images as one uint8 tensor (N, 3, H, W)."""
    views = Views(ViewSettings(image_size=size))

    def read(path):
        return np.asarray(read_picture(path, views).reduced.resize(size[::-1], Image.Resampling.BICUBIC))

    return torch.from_numpy(np.stack(list(in_parallel(read, paths)))).permute(0, 3, 1, 2)


def augmented(images, size, max_turn, min_crop_area):
    """Crop, flip, turn and resize a uint8 batch in one resampling, and change its brightness and contrast."""

    def uniform(low, high):
        return torch.empty(len(images), device=images.device).uniform_(low, high)

    side, stretch = uniform(min_crop_area, 1).sqrt(), (4 / 3) ** uniform(-0.5, 0.5)
    width, height = (side * stretch).clamp(max=1), (side / stretch).clamp(max=1)
    x, y = uniform(-1, 1) * (1 - width), uniform(-1, 1) * (1 - height)
    width = torch.where(uniform(0, 1) < 0.5, width, -width)
    angle, aspect = uniform(-1, 1) * math.radians(max_turn), images.shape[3] / images.shape[2]
    cos, sin = angle.cos(), angle.sin()
    matrices = torch.stack([width * cos, -height * sin / aspect, x, width * sin * aspect, height * cos, y], dim=1)
    grid = functional.affine_grid(matrices.view(-1, 2, 3), (len(images), 3, *size), align_corners=False)
    views = functional.grid_sample(images / 255, grid, padding_mode="reflection", align_corners=False)
    brightness, contrast = (uniform(1 - JITTER, 1 + JITTER).view(-1, 1, 1, 1) for _ in range(2))
    mean = views.mean(dim=(1, 2, 3), keepdim=True)
    return (((views - mean) * contrast + mean) * brightness).clamp(0, 1)


def loss_of(logits, truths):
    """Return the loss for class numbers (B,), or for findings (B, C), of which some may be unknown."""
    if truths.ndim == 1:
        return functional.cross_entropy(logits, truths, label_smoothing=LABEL_SMOOTHING)
    known = truths != UNKNOWN
    return functional.binary_cross_entropy_with_logits(logits[known], truths[known].float())


def train(model, images, truths, weights, size, in_bfloat16, arguments, deadline):
    """Train until the `deadline` or for the given steps, and return the number of steps."""
    optimiser = torch.optim.AdamW(model.parameter_groups(), fused=True)
    step, start, told = 0, time.perf_counter(), 0

    def share_done():
        if arguments.steps:
            return (step + 0.5) / arguments.steps
        return (time.perf_counter() - start) / max(deadline - start, 1e-9)

    while (progress := share_done()) < 1:
        for group in optimiser.param_groups:
            group["lr"] = group["peak_rate"] * min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))
        rows = torch.multinomial(weights, BATCH_SIZE, replacement=len(weights) < BATCH_SIZE)
        grown = rounded(size, GROWTH[int(progress * len(GROWTH))], 16)
        batch = augmented(images[rows].to(arguments.device), grown, arguments.max_turn, arguments.min_crop_area)
        loss = loss_of(model(batch, in_bfloat16), truths[rows].to(arguments.device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
        step += 1
        if int(10 * progress) > told:
            told = int(10 * progress)
            print(f"{progress:.0%}: step {step} at {grown[0]}×{grown[1]}, loss {loss.item():.3f}", file=sys.stderr)
    return step


@torch.inference_mode()
def logits_of(model, images, in_bfloat16, device):
    model.eval()
    return torch.cat([model(batch.to(device) / 255, in_bfloat16).cpu() for batch in images.split(BATCH_SIZE)])


def macro_auroc(probabilities, indicators):
    """Return the mean AUROC over the classes that have both positive and negative images."""
    areas = [
        roc_auc_score(has[has != UNKNOWN], scores[has != UNKNOWN])
        for scores, has in zip(probabilities.T, indicators.T, strict=True)
        if (has == 1).any() and (has == 0).any()
    ]
    return float(np.mean(areas)) if areas else None


def scores_of(probabilities, truths, kind):
    if not len(truths):
        return {"images": 0}
    class_count = probabilities.shape[1]
    scores = {"images": len(truths), "auroc": macro_auroc(probabilities, kind.indicators(truths, class_count))}
    if truths.ndim == 1:
        said = probabilities.argmax(axis=1)
        scores |= {"accuracy": np.mean(said == truths), "balanced_accuracy": balanced_accuracy_score(truths, said)}
        if kind.name == "grades":
            # As in lookalike, kappa is that of the rounded expected grade.
            grades = np.arange(class_count)
            expected = (probabilities @ grades).round().astype(int)
            for key, predicted in (("kappa", expected), ("kappa_of_likeliest_grade", said)):
                scores[key] = cohen_kappa_score(truths, predicted, labels=grades, weights="quadratic")
    return scores


def main():
    arguments, start = parse_arguments(), time.perf_counter()
    torch.manual_seed(arguments.seed)
    in_bfloat16 = choose_runtime(arguments.device).precision == "bfloat16"
    dataset = read_run_split(arguments.run)
    kind, classes = dataset.kind, dataset.classes("train")
    training, scored = dataset.rows("train"), dataset.rows(arguments.on)
    if not kind.predicts_classes or any(case.images for case in dataset.cases) or not len(scored):
        sys.exit(f"Give a run of single images with classes, grades or findings, which has a {arguments.on} split.")
    truths = dataset.numbered(classes).truths(len(classes)).astype(np.int64)
    training_paths, scored_paths = ([dataset.cases[row].path for row in rows] for rows in (training, scored))
    size, model = input_size(training_paths, arguments.side), Classifier(len(classes), arguments.drop_path)

    shares = torch.from_numpy((kind.indicators(truths[training], len(classes)) == 1).mean(axis=0)).float()
    if truths.ndim == 1:
        weights, correction = shares[truths[training]].rsqrt(), shares.log() / 2
    else:
        weights, correction = torch.ones(len(training)), 0
        model.head[1].bias.data = shares.logit(eps=1e-4)
    model.to(arguments.device, memory_format=torch.channels_last)

    images, targets = read_images(training_paths, rounded(size, STORED_SCALE, 1)), torch.from_numpy(truths[training])
    deadline = start + 60 * (arguments.minutes or 0)
    steps = train(model, images, targets, weights, size, in_bfloat16, arguments, deadline)
    if not steps:
        sys.exit("Reading the images took all the time. Give more --minutes.")
    trained = time.perf_counter()

    logits = logits_of(model, read_images(scored_paths, size), in_bfloat16, arguments.device) + correction
    probabilities, clean = kind.probabilities(logits.double().numpy()), ~leaked_queries(dataset, arguments.on)
    result = scores_of(probabilities[clean], truths[scored][clean], kind) | {
        "with_leaks": scores_of(probabilities, truths[scored], kind),
        "split": arguments.on,
        "steps": steps,
        "minutes": (trained - start) / 60,
        "minutes_with_scoring": (time.perf_counter() - start) / 60,
        "cpu_minutes": time.process_time() / 60,
        "threads": torch.get_num_threads(),
        "precision": "bfloat16" if in_bfloat16 else "float32",
        "image_size": size,
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
