"""Measure the test for a shifted set, and what a recalibration restores, on labelled images from another source.

The run needs an operating point. The test is made on random sets of groups, from the run's own test split and from the
table. Each recalibration takes a random sample of the table's groups, and is scored on the others.

python benchmarks/another_clinic.py RUN TABLE --label dx --group lesion_id --image-column image_id
"""

import argparse
from dataclasses import replace

import numpy as np

from lookalike.api.evaluation import read_other_data
from lookalike.cache.run_data import open_run_data
from lookalike.config.options import data_settings
from lookalike.evaluation.other_data import unseen_data
from lookalike.evaluation.run_predictor import RunPredictor, paired_with_truth
from lookalike.networks.saving import open_encoder
from lookalike.prediction.predictor import Examples
from lookalike.prediction.recalibration import recalibrated
from lookalike.storage.run_folder import RunFolder, cache_of

parser = argparse.ArgumentParser(description=__doc__)
for name in ("run", "table", "--label", "--group", "--image-column", "--images"):
    parser.add_argument(name)
arguments, rng = parser.parse_args(), np.random.default_rng(0)
run, encoder = RunFolder(arguments.run), open_encoder(arguments.run, None)
cache, classes, kind = cache_of(run), encoder.description.classes, encoder.description.label_kind
predictor = RunPredictor(run, encoder).completed()
config, given = read_other_data(run, encoder, data_settings(arguments.table, vars(arguments)))
other = unseen_data(run, config, encoder, given, None, cache)
own, own_images = open_run_data(run, encoder.views, cache)
sets = {
    "own test split": (own, own_images, own.rows("test")),
    "other data": (other.dataset, other.images, other.dataset.rows("other")[~other.leaked]),
}


def scored(model, encoded, dataset, rows):
    return paired_with_truth(model.answer(encoded, classes, 0.9, kind), dataset, rows)


def headlines(answers):
    metrics = answers.metrics()
    names = "accuracy", "calibration_error", "differential_coverage", "differential_size", "unfamiliar_share"
    return {name: metrics[name] for name in names} | {
        name: metrics["operating_point"][name] for name in ("sensitivity", "specificity")
    }


def sample_of(groups, count):
    return np.isin(groups, rng.choice(np.unique(groups), count, replace=False))


for name, (dataset, images, rows) in sets.items():
    encoded = encoder.encode_rows(images, rows, cache)
    answers = scored(predictor, encoded, dataset, rows)
    arrays = encoded.appearances, answers.true_classes == 1, answers.groups
    print(name, predictor.shift_of(*arrays), {key: round(value, 3) for key, value in headlines(answers).items()})
    for count in (10, 30, 100):
        samples = [sample_of(answers.groups, count) for _ in range(200)]
        alarms = [predictor.shift_of(*(array[chosen] for array in arrays)).get("differs", False) for chosen in samples]
        print(f"  sets of {count} groups: {np.mean(alarms):.1%} differ")

truths, point = dataset.numbered(classes).truths(len(classes))[rows], predictor.operating_point
for count in (30, 100):
    results = []
    for chosen in (sample_of(answers.groups, count) for _ in range(40)):
        after, _ = recalibrated(predictor, Examples(encoded[chosen], truths[chosen], answers.groups[chosen]), kind)
        if len(np.unique(answers.groups[chosen][np.isin(truths[chosen], point.positive)])) >= 3:
            after = replace(after, operating_point=point.chosen_on(after.held_out, point.positive, classes, kind))
            results.append(headlines(scored(after, encoded[~chosen], dataset, rows[~chosen])))
    means = {key: round(float(np.mean([result[key] for result in results])), 3) for key in results[0]}
    print(f"recalibrated to {count} groups, mean of {len(results)} samples:", means)
