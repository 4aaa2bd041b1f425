"""Compare labelling the 100 cases that lookalike suggests with labelling 100 random cases.

The simulated user begins with no labels, and answers ten suggestions at a time with the true labels. A logistic
regression is then fitted to the labelled cases, and scored by its balanced accuracy.

RUN supplies the split and the untrained backbone, which has seen no label. Its features are whitened as `lookalike
serve DATA` whitens them.

python benchmarks/suggestions.py RUN [--on val]
"""

import argparse

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import normalize

from lookalike.cache.run_data import open_run_data
from lookalike.config.settings import read_config
from lookalike.evaluation.run_evaluation import untrained_encoder
from lookalike.gallery.labelling import most_useful
from lookalike.inference.whitening import whitening_of
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder

LABELS, ROUND, CANDIDATES, WHITENED_ON = 100, 10, 3000, 2000


def whitened(encoded, rows):
    """With the settings for images that the backbone finds all alike, as it does medical ones."""
    content, looks = encoded.vectors @ whitening_of(encoded.vectors[rows], 0.75), encoded.appearances
    mean = normalize(content[rows].mean(axis=0, keepdims=True))
    looks = (looks - looks[rows].mean(axis=0)) @ whitening_of(looks[rows])[:, :128]
    return np.hstack([0.35**0.5 * normalize(content - content @ mean.T @ mean), 0.65**0.5 * normalize(looks)])


def suggested(vectors, truths):
    classes = [[] for _ in truths]
    for _ in range(LABELS // ROUND):
        for row in most_useful(vectors, classes, ROUND):
            classes[row] = [truths[row]]
    return np.flatnonzero([bool(own) for own in classes])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=RunFolder)
    parser.add_argument("--on", default="test")
    parser.add_argument("--draws", type=int, default=5)
    arguments = parser.parse_args()
    run, cache = arguments.run, Cache(None)
    encoder = untrained_encoder(run, read_config(run.config), "cpu")
    dataset, images = open_run_data(run, encoder.views, cache, arguments.on)
    encoded, truths = encoder.encode_rows(images, np.arange(len(dataset)), cache), dataset.labels()
    train, scored, results = dataset.rows("train"), dataset.rows(arguments.on), {"suggested": [], "random": []}
    for draw in range(arguments.draws):
        # Suggestions hold no chance of their own, so each draw is another sample of the gallery, in random order.
        pool = np.random.default_rng(draw).permutation(train)[: min(CANDIDATES, len(train) * 3 // 4)]
        vectors = whitened(encoded, pool[:WHITENED_ON])
        for name, rows in (("suggested", pool[suggested(vectors[pool], truths[pool])]), ("random", pool[:LABELS])):
            probe = LogisticRegression(class_weight="balanced", max_iter=300).fit(vectors[rows], truths[rows])
            accuracy = 100 * balanced_accuracy_score(truths[scored], probe.predict(vectors[scored]))
            results[name].append([accuracy, len(set(truths[rows]))])
    for name, (accuracies, classes) in ((name, np.transpose(own)) for name, own in results.items()):
        spread = f"{accuracies.mean():.1f} ± {accuracies.std(ddof=1):.1f} {accuracies.round(1)}"
        print(f"{name}: balanced accuracy {spread}, with {classes.mean():.1f} of {len(set(truths))} classes met")


if __name__ == "__main__":
    main()
