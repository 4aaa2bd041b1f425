"""Each paper's central claim on its own terms: `python benchmarks/trial [DATA_SET ...] -o FOLDER`.

Every method tries each rate on validation with seed 0. Only its best rate gets the second seed and the test split.
The same command continues an interrupted trial.
"""

import argparse
import json
import os
from pathlib import Path

import lookalike
from lookalike.training.validation import validation_score

TRIALS = {
    # Many short rounds, so that ADSL can reach several plateaus.
    "ham10000": (
        "ham10000/metadata.csv",
        {"label": "dx", "group": "lesion_id", "image_size": "64x80", "steps": 2800, "settings": {"budget.rounds": 40}},
    ),
    "birds": ("birds", {"unseen_classes": True, "image_size": "96", "steps": 400}),
}
_SEEDS, _FEWEST_LEARNERS = 2, 3


def best_rates(on_validation):
    rows = {}
    for row in on_validation["rows"]:
        if row["varied"]:
            score = validation_score({name: values[0] for name, values in row["values"].items()})
            rows.setdefault(row["family"], {})[row["varied"]["learning_rate"]] = score
    return {family: max(scores, key=scores.get) for family, scores in rows.items()}


def doubts(chosen, rates, on_test):
    """Why the trial may not have been fair."""
    for family, rate in chosen.items():
        if rate in (min(rates), max(rates)):
            yield f"{family} did best at {rate:g}, an end of the range. Add a rate beyond it to --rates."
    for row in on_test["rows"]:
        if row["family"] == "adsl" and min(learners := row["values"]["subspaces"]) < _FEWEST_LEARNERS:
            yield f"ADSL ended with {learners} learners, so it did not always split twice. Raise --steps."


def run_trial(name, options):
    (source, settings), out = TRIALS[name], options.out / name
    shared = settings | {key: getattr(options, key) for key in ("steps", "image_size") if getattr(options, key)}
    shared |= {"recipe": "paper", "backbone": options.backbone, "variants": Path(__file__).with_name(f"{name}.toml")}
    data = options.data / source
    on_validation = lookalike.compare(data, out, seeds=1, on="val", vary={"learning_rate": options.rates}, **shared)
    (out / "rates.json").write_text(json.dumps(on_validation, indent=1), encoding="utf-8")
    for failure in on_validation["failures"]:
        print(f"{failure['name']} failed, so that rate cannot be chosen. {failure['reason']}")
    chosen = best_rates(on_validation)
    vary = {f"{family}:learning_rate": [rate] for family, rate in chosen.items()}
    on_test = lookalike.compare(data, out, seeds=_SEEDS, vary=vary, **shared)
    print((out / "comparison.md").read_text(encoding="utf-8"), *doubts(chosen, options.rates, on_test), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(TRIALS)}; by default both")
    parser.add_argument("--out", "-o", type=Path, required=True)
    parser.add_argument("--data", type=Path, default=os.environ.get("LOOKALIKE_DATA"), help="holds ham10000 and birds")
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-5, 2e-4, 1e-3])
    parser.add_argument("--steps", type=int, help="of a cell; by default about 20 minutes on two cores")
    parser.add_argument("--image-size")
    options = parser.parse_args()
    if options.data is None or set(options.names) - set(TRIALS):
        parser.error(f"Give --data, and any of {', '.join(TRIALS)}.")
    for name in options.names or TRIALS:
        run_trial(name, options)
