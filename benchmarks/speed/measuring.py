"""Running each contestant in a fresh process, in turns, and printing the spread."""

import multiprocessing
import resource
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Measured:
    value: Any
    gigabytes: float


def apart(function, *arguments):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        return process.submit(_measured, function, *arguments).result()


def _measured(function, *arguments):
    return Measured(function(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)


def in_turns(contestants, repeats):
    """`contestants` maps a name to a function and its arguments. Turns share any drift of the machine among all."""
    results = {name: [] for name in contestants}
    for _ in range(repeats):
        for name, call in contestants.items():
            results[name].append(apart(*call))
    return results


def report(title, values):
    spread = f" ({min(values):.4g} to {max(values):.4g}, n = {len(values)})" if len(values) > 1 else ""
    print(f"{title}: {statistics.median(values):.4g}{spread}", flush=True)


def ratios(first, second):
    return [one.value / other.value for one, other in zip(first, second, strict=True)]
