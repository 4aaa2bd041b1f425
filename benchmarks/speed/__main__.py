"""Measure lookalike's speed, mostly against pytorch-metric-learning on the same work.

The two take turns, each in a fresh process, so that a change in the machine's load affects both. The range over the
turns is printed with each result.

python benchmarks/speed [PART ...]
"""

import argparse
import importlib
import os
import tempfile
from pathlib import Path

PARTS = ("training", "scoring", "commands", "frozen", "overhead", "quality")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all, which takes about an hour")
parser.add_argument("--data", type=Path, default=os.environ.get("LOOKALIKE_DATA"), help="holds ham10000 and busi")
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--run", type=Path, help="for `commands`, a run to use in place of a briefly trained one")
parser.add_argument(
    "--pml-map", type=float, help="for `quality`, pytorch-metric-learning's MAP@R if it is known already"
)
options = parser.parse_args()
parts = options.parts or PARTS
if set(parts) - set(PARTS):
    parser.error(f"The parts are {', '.join(PARTS)}.")
if options.data is None and set(parts) - {"training", "scoring"}:
    parser.error("Only `training` and `scoring` work without --data.")

for part in parts:
    module = importlib.import_module(part)
    print(f"\n{part}: {module.__doc__}", flush=True)
    with tempfile.TemporaryDirectory() as work:
        os.environ["LOOKALIKE_CACHE"] = str(Path(work) / "cache")
        module.measure(options, Path(work))
