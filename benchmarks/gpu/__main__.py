"""Run the measurements that need a GPU. They need no network.

One call works for `--minutes` at most. It exits with status 75 while work is left, and the same command then
continues.

python benchmarks/gpu -o FOLDER
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from pieces import PARTS, pieces_of
from table import write_table

from lookalike.storage.atomic import write_text

_MORE_TO_DO, _SECONDS_FOR_A_CHECKPOINT = 75, 30


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--out", "-o", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=9, help="for this call")
    parser.add_argument("--data", type=Path, default=os.environ.get("LOOKALIKE_DATA"), help="holds ham10000 and birds")
    parser.add_argument("--weights", type=Path, help="holds dinov2-small and resnet50.tv_in1k, from `lookalike fetch`")
    parser.add_argument("--epochs", type=int, help="for the papers' recipes, in place of the published number")
    parser.add_argument("--retry", action="store_true", help="try the pieces that failed again")
    parser.add_argument("--smoke", action="store_true", help="tiny networks and a few steps, also on a CPU")
    options = parser.parse_args()
    if set(options.parts) - set(PARTS):
        parser.error(f"The parts are {', '.join(PARTS)}.")
    if not (torch.cuda.is_available() or options.smoke):
        parser.error("PyTorch finds no GPU. To check this script without one, pass --smoke.")
    for name in ("out", "data", "weights"):
        setattr(options, name, getattr(options, name) and getattr(options, name).absolute())
    return options


def conditions_of(options):
    """Pieces that differ in these cannot share a table."""
    return {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU, with no GPU",
        "torch": torch.__version__,
        "data": "real" if options.data else "generated",
        "weights": "published" if options.weights else "random",
        "epochs": options.epochs,
        "smoke": options.smoke,
    }


def run_until(deadline, command, log, cache):
    """Its exit code, or None if it was stopped. A training then has written a checkpoint."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "LOOKALIKE_CACHE": str(cache)}
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment, start_new_session=True)
    try:
        return process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return None
    finally:
        for sent in (signal.SIGTERM, signal.SIGKILL):
            if process.poll() is None:
                os.killpg(process.pid, sent)
                try:
                    process.wait(_SECONDS_FOR_A_CHECKPOINT)
                except subprocess.TimeoutExpired:
                    continue


def main():
    options, started = parse_options(), time.monotonic()
    (logs := options.out / "logs").mkdir(parents=True, exist_ok=True)
    record, conditions = options.out / "record.json", conditions_of(options)
    state = json.loads(record.read_text()) if record.exists() else {"conditions": conditions, "pieces": {}}
    if state["conditions"] != conditions:
        sys.exit(f"{options.out} was begun with {state['conditions']}, and this is {conditions}. Choose another -o.")
    done = state["pieces"] = {name: own for name, own in state["pieces"].items() if own["ok"] or not options.retry}
    pieces = pieces_of(options)
    for number, piece in enumerate(one for one in pieces if one.name not in done):
        print(f"{piece.name} …", flush=True)
        log = logs / f"{piece.name}.log"
        code = run_until(started + 60 * options.minutes, piece.command, log, options.out / "cache")
        if code == 0:
            done[piece.name] = {"ok": True, "rows": piece.read(log.read_text())}
        elif code is not None or not (number or piece.resumes):
            why = "needs more than one call's --minutes" if code is None else f"failed with code {code}"
            done[piece.name] = {"ok": False, "rows": [[piece.name, f"**{why}**: see `logs/{log.name}`"]]}
        write_text(record, json.dumps(state, indent=1))
        if code is None:
            break
    left = [one.name for one in pieces if one.name not in done]
    print(write_table(options.out / "table.md", conditions, done, left))
    return _MORE_TO_DO if left else int(not all(own["ok"] for own in done.values()))


if __name__ == "__main__":
    sys.exit(main())
