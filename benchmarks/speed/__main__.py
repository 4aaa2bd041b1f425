"""Measure lookalike's speed beside an alternative, such as pytorch-metric-learning or eager PyTorch.

The two take turns, each in a fresh process, so that a change in the machine's load affects both. The range over the
turns is printed with each result.

python benchmarks/speed [PART ...]
"""

import argparse
import importlib
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # Some parts use the scripts beside this folder.

PARTS = (
    *("training", "scoring", "overhead", "quality"),
    *("starting", "embedding", "searching", "reports", "sharing", "commands", "galleries", "routes"),
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all, which takes about two hours")
parser.add_argument("--data", type=Path, default=os.environ.get("LOOKALIKE_DATA"), help="holds ham10000 and busi")
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--run", type=Path, help="a run to use in place of a briefly trained one")
parser.add_argument("--cache", type=Path, help="the cache of `--run`, which saves embedding its images again")
parser.add_argument("--most-images", type=int, default=5000, help="a lower number makes a quick trial")
parser.add_argument("--images", type=int, nargs="+", default=(100, 1000), help="for `commands`, the sizes of the data")
parser.add_argument("--before", type=Path, help="for `reports`, the src folder of an earlier release")
parser.add_argument(
    "--pml-map", type=float, help="for `quality`, pytorch-metric-learning's MAP@R if it is known already"
)
options = parser.parse_args()
parts = options.parts or PARTS
if set(parts) - set(PARTS):
    parser.error(f"The parts are {', '.join(PARTS)}.")
if options.data is None and set(parts) - {"training", "scoring"}:
    parser.error("Only `training` and `scoring` work without --data.")
if os.environ.get("OMP_NUM_THREADS"):
    print(f"OMP_NUM_THREADS limits every part to {os.environ['OMP_NUM_THREADS']} of the machine's cores.")

for part in parts:
    module = importlib.import_module(part)
    print(f"\n{part}: {module.__doc__}", flush=True)
    with tempfile.TemporaryDirectory() as work:
        os.environ["LOOKALIKE_CACHE"] = str(options.cache or Path(work) / "cache")
        # A process inherits its parent's peak memory, so no part may raise that of this process.
        process = multiprocessing.get_context("fork").Process(target=module.measure, args=(options, Path(work)))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(process.exitcode)
