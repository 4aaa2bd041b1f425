"""Compare a run that learned a number with ridge regression on frozen features, and with always answering the median.

The features are those of `plain_script.py`, at `--size` pixels. The ridge regression is fitted to the run's training
split, and its penalty is chosen on the run's validation split. All three are scored on the run's test split, and the
interval of the difference is from a paired bootstrap of the groups.

lookalike run chest/Data_Entry_2017_v2020.csv --target 'Patient Age' --group 'Patient ID' --steps 150 -o age
python benchmarks/ridge_baseline.py age --bfloat16
"""

import argparse

import numpy as np
import pandas
import torch
from plain_script import embed
from scipy.stats import bootstrap
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lookalike.cache.run_data import read_run_split
from lookalike.storage.run_folder import RunFolder

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("run", type=RunFolder)
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--bfloat16", action="store_true", help="Compute the features faster, on a CPU with that format.")
arguments = parser.parse_args()

dataset = read_run_split(arguments.run)
paths, values = [str(case.path) for case in dataset.cases], dataset.labels().astype(float)
train, val, test = (dataset.rows(split) for split in ("train", "val", "test"))
with torch.autocast("cpu", enabled=arguments.bfloat16):
    features = embed(paths, (arguments.size, arguments.size))
ridges = [
    make_pipeline(StandardScaler(), Ridge(penalty)).fit(features[train], values[train])
    for penalty in np.geomspace(1, 1e5, 21)
]
ridge = min(ridges, key=lambda model: np.abs(model.predict(features[val]) - values[val]).mean())
ours = pandas.read_csv(arguments.run.predictions, index_col="path").loc[[paths[row] for row in test]]
predictions = {
    "always the median": np.median(values[train]),
    "ridge on frozen features": ridge.predict(features[test]),
    "lookalike": ours.value.to_numpy(),
}
errors = {name: np.abs(predicted - values[test]) for name, predicted in predictions.items()}
groups = np.unique(dataset.groups()[test], return_inverse=True)[1]
print(f"Mean absolute error of {dataset.kind.column} on {len(test):,} test images of {groups.max() + 1:,} groups:")
for name, of_images in errors.items():
    print(f"  {name}: {of_images.mean():.2f}")

gains, sizes = np.bincount(groups, errors["ridge on frozen features"] - errors["lookalike"]), np.bincount(groups)
resampled = bootstrap((gains, sizes), lambda gain, size: gain.sum() / size.sum(), paired=True, vectorized=False, rng=0)
low, high = resampled.confidence_interval
print(f"lookalike's lead over ridge is {gains.sum() / sizes.sum():.2f} (95% interval {low:.2f} to {high:.2f}).")
covered = (ours.low <= values[test]) & (values[test] <= ours.high)
print(f"Its 90% intervals hold {covered.mean():.1%} of the values, and are {(ours.high - ours.low).mean():.1f} wide.")
