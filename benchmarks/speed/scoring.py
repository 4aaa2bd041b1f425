"""The time and memory of computing exact retrieval metrics for generated embeddings."""

import time

import numpy as np
from measuring import apart, in_turns, ratios, report

_HAM10000_CLASSES = np.array([6705, 1113, 1099, 514, 327, 142, 115])


def _embeddings(labels, dim, noise):
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((labels.max() + 1, dim), np.float32)[labels]
    vectors += noise * rng.standard_normal(vectors.shape, np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True), labels


def _few_classes():
    shares = _HAM10000_CLASSES / _HAM10000_CLASSES.sum()
    return _embeddings(np.random.default_rng(0).choice(7, 20_000, p=shares), 128, 3)


def _many_classes():
    """Stanford Online Products' test split has at least two images in each class."""
    others = np.random.default_rng(0).integers(11_316, size=60_502 - 2 * 11_316)
    return _embeddings(np.concatenate([np.arange(11_316).repeat(2), others]), 512, 2.2)


def ours(make):
    import lookalike

    embeddings, score, started = make(), lookalike.score, time.perf_counter()
    metrics = score(*embeddings)
    seconds = time.perf_counter() - started
    print(f"  ours: MAP@R {metrics['map_at_r']:.5f}", flush=True)
    return seconds


def theirs(make):
    import torch
    from pytorch_metric_learning.distances import CosineSimilarity
    from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
    from pytorch_metric_learning.utils.inference import CustomKNN

    name, search = "mean_average_precision_at_r", CustomKNN(CosineSimilarity())
    calculator = AccuracyCalculator((name,), k="max_bin_count", knn_func=search, device=torch.device("cpu"))
    embeddings, started = make(), time.perf_counter()
    metrics = calculator.get_accuracy(*embeddings)
    seconds = time.perf_counter() - started
    print(f"  pytorch-metric-learning: MAP@R {metrics[name]:.5f}", flush=True)
    return seconds


def measure(options, work):
    results = in_turns(
        {"lookalike": (ours, _few_classes), "pytorch-metric-learning": (theirs, _few_classes)}, options.repeats
    )
    for name, own in results.items():
        report(f"20,000 × 128, {name}, seconds", [one.value for one in own])
        report(f"20,000 × 128, {name}, GB", [one.gigabytes for one in own])
    report("times as fast as pytorch-metric-learning", ratios(results["pytorch-metric-learning"], results["lookalike"]))
    large = apart(ours, _many_classes)
    print(f"60,502 × 512 in 11,316 classes: {large.value:.0f} s, {large.gigabytes:.2f} GB", flush=True)
