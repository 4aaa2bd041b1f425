"""How soon the default recipe reaches the validation MAP@R that plain pytorch-metric-learning reaches in 15 minutes."""

import os
import subprocess
import sys
import time

from measuring import apart, report

_BACKBONE, _SIZE, _CHECKS = "facebook/dinov2-small", (98, 126), 5
_OUR_MINUTES = (0.5, 1, 1.5, 2, 3, 4, 5, 7.5, 10, 15)


def pml_curve(table, minutes):
    """pytorch-metric-learning's clock stops while it is validated."""
    from pml import ClassToken, PmlTraining

    import lookalike
    from lookalike.data.reading import read_dataset
    from lookalike.data.settings import DataSettings
    from lookalike.networks.devices import choose_runtime

    samples = read_dataset(DataSettings(source=str(table), label="dx", group="lesion_id")).cases
    train, val = ([sample for sample in samples if sample.split == split] for split in ("train", "val"))
    pml, curve = PmlTraining(ClassToken(_BACKBONE), train, _SIZE, 32, 8, choose_runtime()), []
    for check in range(1, _CHECKS + 1):
        pml.train_for(60 * minutes / _CHECKS)
        metrics = lookalike.score(pml.embed(val), [one.label for one in val], [one.group for one in val])
        curve.append(metrics["map_at_r"])
        scores = {name: round(100 * metrics[name], 1) for name in ("map_at_r", "recall_at_1", "nmi")}
        print(f"  pml after {minutes * check / _CHECKS:g} min: {scores}", flush=True)
    return curve


def our_seconds(table, goal, work, cold):
    """The whole `train` command, with the smallest of a few budgets that reaches the goal."""
    from lookalike.storage.run_folder import RunFolder

    for minutes in _OUR_MINUTES:
        if not cold:
            _train(table, minutes, work / "filling", work / "warm")
        seconds = _train(table, minutes, work / "run", work / (f"cold-{time.monotonic_ns()}" if cold else "warm"))
        kept = [past for past in RunFolder(work / "run").read_manifest().history if past.kept][-1]
        reached = kept.metrics["map_at_r"]
        print(f"  --minutes {minutes:g}: MAP@R {100 * reached:.1f} in {seconds:.0f} s", flush=True)
        if reached >= goal:
            return seconds
    return float("inf")


def _train(table, minutes, out, cache):
    started = time.monotonic()
    flags = ["--label", "dx", "--group", "lesion_id", "--minutes", str(minutes), "-o", out, "--overwrite"]
    command = [sys.executable, "-m", "lookalike", "train", table, *flags]
    subprocess.run(command, env=os.environ | {"LOOKALIKE_CACHE": str(cache)}, check=True, capture_output=True)
    return time.monotonic() - started


def measure(options, work):
    table = options.data / "ham10000/metadata.csv"
    goal = options.pml_map or max(apart(pml_curve, table, 15).value)
    for cache in ("cold", "warm"):
        seconds = our_seconds(table, goal, work, cache == "cold")
        report(
            f"to MAP@R {100 * goal:.1f} from a {cache} cache, times sooner than pytorch-metric-learning",
            [15 * 60 / seconds],
        )
