"""Test each paper's central claim with that paper's own recipe, at a size that a CPU can train.

Every method uses `--recipe paper` on ResNet-18, with live augmentation and every weight tuned. As in those recipes,
BatchNorm's statistics are frozen, and on ham10000 the last stage is left out. The TOML files in this folder list what
differs from the recipes.

Pilot runs with a fifth of the steps choose each method's learning rate on validation. They move in steps of half a
decade until both neighbouring rates are worse. The methods are then compared on the test split, over two seeds. The
same command continues an interrupted trial.

python benchmarks/trial [DATA_SET ...] -o FOLDER --data FOLDER
"""

import argparse
import json
import os
import statistics
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

import lookalike
from lookalike.training.trainer import validation_score

RATES, FIRST_RATE = [1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3], 1e-4
SEEDS, PILOTS_IN_A_RUN, FEWEST_LEARNERS = 2, 5, 3


@dataclass(frozen=True)
class Trial:
    name: str
    source: Path
    reading: dict
    image_size: str
    steps: int
    rounds: int
    backbone: str = "resnet18"

    @property
    def variants(self):
        return Path(__file__).with_name(f"{self.name}.toml")

    def arguments(self, divisor=1, **settings):
        return self.reading | {
            "recipe": "paper",
            "backbone": self.backbone,
            "image_size": self.image_size,
            "steps": max(2, self.steps // divisor),
            "settings": settings | {"budget.rounds": max(2, self.rounds // divisor)},
        }

    def pilot(self, method, rate, out):
        """The validation score at the end of a short run; of two rounds, since one is noisy."""
        run, settings = out / "pilots" / f"{method}-{rate:g}", self.methods()[method]
        if not (run / "model").exists():
            arguments = self.arguments(PILOTS_IN_A_RUN, **settings)
            lookalike.train(self.source, run, learning_rate=rate, overwrite=True, **arguments)
        history = json.loads((run / "lookalike-run.json").read_text(encoding="utf-8"))["history"]
        return statistics.mean(validation_score(past["metrics"]) for past in history[-2:])

    def best_rate(self, method, out):
        """Climbs until the rates on both sides are worse."""
        scores, best = {}, FIRST_RATE
        while untried := [rate for rate in around(best) if rate not in scores]:
            scores |= {rate: self.pilot(method, rate, out) for rate in untried}
            best = max(scores, key=scores.get)
        print(f"{method}: " + ", ".join(f"{100 * scores[rate]:.1f} at {rate:g}" for rate in sorted(scores)), flush=True)
        return best

    def methods(self):
        return tomllib.loads(self.variants.read_text(encoding="utf-8"))

    def compare(self, rates, out, seeds=SEEDS):
        vary = {f"{method}:learning_rate": [rate] for method, rate in rates.items()}
        return lookalike.compare(self.source, out, variants=self.variants, vary=vary, seeds=seeds, **self.arguments())

    def run(self, out):
        result = self.compare({method: self.best_rate(method, out) for method in self.methods()}, out / "test")
        print((out / "test" / "comparison.md").read_text(encoding="utf-8"))
        for row in result["rows"]:
            if row["family"] == "adsl" and min(learners := row["values"]["subspaces"]) < FEWEST_LEARNERS:
                print(f"ADSL ended with {learners} learners, so it did not always split twice. Raise --steps.")


def around(rate):
    return RATES[max(0, RATES.index(rate) - 1) : RATES.index(rate) + 2]


TRIALS = {
    trial.name: trial
    for trial in (
        # Many short rounds, so that ADSL can reach several plateaus.
        Trial("ham10000", Path("ham10000/metadata.csv"), {"label": "dx", "group": "lesion_id"}, "64x80", 2800, 40),
        Trial("birds", Path("birds"), {"unseen_classes": True}, "96", 300, 20),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(TRIALS)}; by default both")
    parser.add_argument("--out", "-o", type=Path, required=True)
    parser.add_argument("--data", type=Path, default=os.environ.get("LOOKALIKE_DATA"), help="holds ham10000 and birds")
    parser.add_argument("--backbone")
    parser.add_argument("--steps", type=int, help="of one run; by default 5 to 8 minutes on one core with bfloat16")
    parser.add_argument("--image-size")
    options = parser.parse_args()
    if options.data is None or set(options.names) - set(TRIALS):
        parser.error(f"Give --data, and any of {', '.join(TRIALS)}.")
    given = {key: getattr(options, key) for key in ("backbone", "steps", "image_size") if getattr(options, key)}
    for name in options.names or TRIALS:
        replace(TRIALS[name], source=options.data / TRIALS[name].source, **given).run(options.out / name)
