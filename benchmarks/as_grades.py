"""Score a run that was trained on unordered classes as if those classes were grades.

This shows what `--grades` adds. The script prints nDCG@10, kappa and the mean error on the test split, to compare
with the report of a run that was told the order. On `knee`, knowing the order gained one point of nDCG@10, and the
gain in kappa was within noise.

python benchmarks/as_grades.py RUN 0,1,2,3,4
"""

import argparse
from dataclasses import replace

from lookalike.cache.run_data import open_run_data
from lookalike.config.options import DEFAULT_LEVEL
from lookalike.data.labels import Grades
from lookalike.evaluation.run_predictor import RunPredictor, paired_with_truth
from lookalike.metrics.retrieval import Embedded
from lookalike.metrics.scoring import summarise
from lookalike.networks.saving import open_encoder
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=RunFolder)
parser.add_argument("grades")
arguments = parser.parse_args()

encoder, cache = open_encoder(arguments.run.path, None), Cache()
dataset, images = open_run_data(arguments.run, encoder.views, cache, "test")
dataset, rows = replace(dataset, kind=Grades(tuple(arguments.grades.split(",")))), dataset.rows("test")
encoded = encoder.encode_rows(images, rows, cache)
answers = paired_with_truth(RunPredictor(arguments.run, encoder).answer(encoded, DEFAULT_LEVEL), dataset, rows)
means = summarise(Embedded.of(encoded.vectors, dataset.numbered()[rows], dataset.groups()[rows]), answers).means()
print(f"nDCG@10 {means['ndcg_at_10']:.1%}, kappa {means['kappa']:.1%}, mean error {means['mean_error']:.2f}.")
