"""Images per second in training ResNet-50 at 224 pixels with nothing frozen. It downloads nothing."""

import csv
import os
import time

from measuring import in_turns, ratios, report
from PIL import Image

_SIZE, _CLASSES_IN_A_BATCH, _PER_CLASS = (224, 224), 4, 8
_BATCH = _CLASSES_IN_A_BATCH * _PER_CLASS


def _runtime():
    from lookalike.networks.devices import choose_runtime

    return choose_runtime()


def _steps():
    """To warm up, and to measure."""
    return (60, 150) if _runtime().is_cuda else (2, 2)


def _images_per_second(step):
    for count in _steps():
        started = time.perf_counter()
        [step() for _ in range(count)][-1].item()
    return count * _BATCH / (time.perf_counter() - started)


def _resnet():
    import timm

    return timm.create_model("resnet50", num_classes=0)


def ours(table, out):
    import lookalike
    from lookalike.storage.run_folder import RunFolder

    settings = {
        "backbone.freeze_batch_norm": False,
        "batch.classes": _CLASSES_IN_A_BATCH,
        "batch.per_class": _PER_CLASS,
        "budget.round_steps": list(_steps()),
    }
    options = {"backbone": "resnet50", "pretrained": False, "stage": 0, "loss": "supcon", "overwrite": True}
    lookalike.train(table, out, method="single", recipe="paper", settings=settings, **options)
    last = RunFolder(out).read_manifest().history[-1]
    return last.steps * _BATCH / last.step_seconds


def theirs(table, tuned):
    from pml import PmlTraining

    from lookalike.data.reading import read_dataset
    from lookalike.data.settings import DataSettings

    samples, workers = read_dataset(DataSettings(source=str(table))).cases, min(8, os.cpu_count())
    return _images_per_second(
        PmlTraining(_resnet(), samples, _SIZE, _BATCH, _PER_CLASS, _runtime(), tuned, workers).step
    )


def bare():
    """Forward and backward alone, on one batch, with our precision, layout and reuse of memory."""
    import torch

    from lookalike.training.fitting import reusing_memory

    runtime, layout = _runtime(), {"memory_format": torch.channels_last}
    model, pixels = _resnet().to(runtime.device, **layout), torch.rand(_BATCH, 3, *_SIZE).to(runtime.device, **layout)

    def step():
        model.zero_grad()
        with runtime.autocast():
            total = model(pixels).sum()
        total.backward()
        return total.detach()

    with reusing_memory():
        return _images_per_second(step)


def _photographs(folder):
    """Generated scenes as JPEG files of HAM10000's own size."""
    from lookalike.data.synthetic import generate

    rows = list(csv.DictReader(generate(folder, cases=60).open(encoding="utf-8")))
    for number, row in enumerate(rows):
        Image.open(folder / row["path"]).resize((600, 450)).save(folder / f"{number}.jpg", quality=90)
    lines = (f"{number}.jpg,{row['label']},{row['group']}\n" for number, row in enumerate(rows))
    (folder / "photographs.csv").write_text("".join(["path,label,group\n", *lines]), encoding="utf-8")
    return folder / "photographs.csv"


def measure(options, work):
    table = _photographs(work / "images")
    contestants = {
        "lookalike": (ours, table, work / "run"),
        "plain pytorch-metric-learning": (theirs, table, False),
        "pytorch-metric-learning with bf16 and channels-last": (theirs, table, True),
        "the bare model": (bare,),
    }
    results = in_turns(contestants, options.repeats)
    for name, own in results.items():
        report(f"{name}, images/s", [one.value for one in own])
    for name in list(results)[1:]:
        report(f"lookalike against {name}", ratios(results["lookalike"], results[name]))
