"""Compare lookalike with a plain script, first with no labels and then with a few for each class.

RUN should be made with `--method untrained`. It supplies the image size and the split. Without labels, both
embeddings are scored on the test split, where duplicates may find each other.

Each draw then labels a few random training images of each class. lookalike trains on those and on 2,000 unlabelled
images, which takes about 11 minutes, and an image that it declines to predict counts as wrong. The plain script fits
a logistic regression to the labelled images, with and without standardising its features.

python benchmarks/few_labels.py RUN --labels 10 --draws 3
"""

import argparse
import tempfile
from pathlib import Path

import pandas
import plain_script
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import lookalike


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--labels", type=int, default=10, help="For each class.")
    parser.add_argument("--draws", type=int, default=0)
    parser.add_argument("--unlabelled", type=int, default=2000, help="Further training images, for each draw.")
    parser.add_argument("--on", default="test")
    arguments = parser.parse_args()
    model, cases = lookalike.load(arguments.run), pandas.read_csv(arguments.run / "split.csv", dtype=str)
    train, test = (cases[cases["split"] == split] for split in ("train", arguments.on))
    size = model.module.image_size
    tokens = plain_script.embed(test["path"].tolist(), size)
    for name, vectors in (("lookalike", model.embed(test["path"])), ("the script", tokens)):
        metrics = lookalike.score(vectors, test["label"], test["group"])
        print(name, {key: round(100 * value, 1) for key, value in metrics.items() if key.endswith("recall_at_1")})

    for draw in range(arguments.draws):
        labelled = train.groupby("label").sample(arguments.labels, random_state=draw)
        others = train.drop(labelled.index).sample(frac=1, random_state=draw)[: arguments.unlabelled].assign(label="")
        with tempfile.TemporaryDirectory() as out:
            data = pandas.concat([labelled, others])[["path", "label", "group"]]
            few = lookalike.train(data, Path(out) / "run", image_size=size)
            answers = {"lookalike": [name or "" for name in few.predict(test["path"]).predicted]}
        own = plain_script.embed(labelled["path"].tolist(), size)
        for name, steps in (("logistic regression", []), ("the same, standardised", [StandardScaler()])):
            probe = make_pipeline(*steps, LogisticRegression(max_iter=2000)).fit(own, labelled["label"])
            answers[name] = probe.predict(tokens)
        scores = {name: round(100 * balanced_accuracy_score(test["label"], own), 1) for name, own in answers.items()}
        print(f"Draw {draw}, balanced accuracy: {scores}")


if __name__ == "__main__":
    main()
